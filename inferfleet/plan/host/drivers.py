"""What a host's driver needs, to be the one that the fleet file names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.accelerators.listing import MIB
from inferfleet.accelerators.system import Package, System
from inferfleet.accelerators.vendor import Recipe, Source, Vendor
from inferfleet.errors import Problem, SettingError
from inferfleet.fleet import Accelerator
from inferfleet.fleet.schema.cards import gpu_of, is_instance
from inferfleet.fleet.versions import agree, is_release_of, parse_version
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import Survey
from inferfleet.probe import layout
from inferfleet.probe.devices.cards import table


@dataclass(frozen=True)
class Driver:
    vendor: Vendor
    accelerator: Accelerator
    host: Survey
    # Whether a service runs from an image on these cards.
    uses_image: bool = False
    # The host's skip_cards.
    skipped: Sequence[int] = ()

    @property
    def system(self) -> System:
        return self.host.system

    @property
    def wanted(self) -> str | None:
        return self.accelerator.driver and self.accelerator.driver.removeprefix("v")

    @property
    def listed(self) -> list[dict[str, str]]:
        """The cards that the vendor's tool shows."""
        output = self.host.machine["cards"]["output"]
        return table(output, "module_id") or table(output, "index")

    @property
    def loaded(self) -> str | None:
        """In a rented container, only the vendor's tool may be there to tell."""
        told = (row["driver_version"] for row in self.listed if "driver_version" in row)
        return self.vendor.loaded(self.system) or next(told, None)

    @property
    def packages(self) -> dict[str, Package]:
        """Those that are installed, and part of some version of this driver."""
        everything = self.system.packages.items()
        return {name: one for name, one in everything if self.vendor.owns(name, one.upstream)}

    @property
    def installed(self) -> str | None:
        """The version of the package that holds the kernel module."""
        names = (name for name in self.packages if "dkms" in name or name == self.vendor.name)
        return next((self.packages[name].upstream for name in names), None)

    @property
    def runs_its_packages(self) -> bool:
        return agree(self.installed or "", self.loaded or "")

    @property
    def running(self) -> str | None:
        """The loaded version, as a fleet file would name it. Only a package tells the build."""
        version = self.installed if self.runs_its_packages else self.loaded
        return version and version.partition(".el" if self.accelerator.kind == "gaudi" else "-")[0]

    @property
    def card_users(self) -> list[str]:
        return self.vendor.card_users(self.system) if self.vendor.card_users else []

    @property
    def can_be_managed(self) -> bool:
        return self.host.supervisor == "systemd"

    @cached_property
    def needs_install(self) -> bool:
        """Whether packages must change or modules be loaded, which no engine can run through."""
        if not self.wanted:
            return False
        if not (self.loaded and agree(self.wanted, self.loaded)):
            return True
        if self.installed and not is_release_of(self.installed, self.wanted):
            return True
        is_cut_short = not all(package.whole for package in self.packages.values())
        has_no_tool = "No such file" in self.host.machine["cards"]["output"]
        is_stale = bool(self.installed) and not self.runs_its_packages
        return is_cut_short or has_no_tool or is_stale

    @property
    def source(self) -> Source:
        mirror = self.accelerator.repository
        return self.vendor.source(self.system, mirror.url.rstrip("/") if mirror else None)

    @cached_property
    def recipe(self) -> Recipe:
        engine = self.system.chosen_engine if self.uses_image else None
        return self.vendor.recipe(self.system, self.wanted or "", self.host.machine, engine)

    @property
    def is_adoptable(self) -> bool:
        """It came from packages that we can add to. One from a .run file is left as it is."""
        try:
            return bool(self.wanted and self.can_be_managed and self.installed and self.source)
        except SettingError:
            return False

    @property
    def missing_additions(self) -> list[str]:
        # Ubuntu's own archive has them under longer names.
        wanted, installed = self.recipe.additions, self.packages
        lacks = [name for name in wanted if not any(one.startswith(name) for one in installed)]
        return lacks + self.missing_tools

    @property
    def missing_tools(self) -> list[str]:
        return [name for name in self.recipe.tools if name not in self.system.packages]

    @property
    def huge_pages(self) -> int:
        """Never fewer than the site has set."""
        had = parse_version(self.system.output("huge pages"))
        return self.recipe.huge_pages and max([self.recipe.huge_pages, *had])

    @property
    def files(self) -> dict[str, str]:
        recipe, pages = self.recipe, self.huge_pages
        lines = {
            layout.MODULES_FILE: recipe.load,
            layout.BLACKLIST_FILE: [f"blacklist {module}" for module in recipe.blacklist],
            layout.SYSCTL_FILE: [f"vm.nr_hugepages = {pages}"] if pages else [],
        }
        texts = {path: "".join(f"{line}\n" for line in some) for path, some in lines.items()}
        return {path: layout.DRIVER_HEADER + text for path, text in texts.items() if text}

    @property
    def is_unsettled(self) -> bool:
        """The right version runs, but lacks something that requires no restart."""
        if self.needs_install or not self.is_adoptable:
            return False
        runtime, system = self.recipe.docker_runtime, self.system
        return bool(
            self.missing_additions
            or not all(package.held for package in self.packages.values())
            or any(system.files.get(path) != text.strip() for path, text in self.files.items())
            or (runtime and runtime[1] not in system.files.get(layout.DOCKER_FILE, ""))
            or self.lacks_fabric
            # Its own: the kernel's may be built in.
            or any(self.vendor.name in name for name in {*self.recipe.load} - {*system.modules})
        )

    @property
    def lacks_fabric(self) -> bool:
        return any(problem.check == "fabric" for problem in self.vendor.problems(self.system))

    def asking(self, **settings: object) -> "Driver":
        """The same host, as if the fleet file said this."""
        return replace(self, accelerator=self.accelerator.model_copy(update=settings))

    @property
    def card_problems(self) -> list[Problem]:
        return [one for one in self.vendor.problems(self.system) if one.card is not None]

    def hardware(self) -> Hardware:
        """As it will be once the driver is in. Raises SettingError."""
        shown = {int(row.get("module_id") or row["index"]) for row in self.listed}
        # A skipped card may be dead, or gone for repair.
        gone = {card for card in self.skipped if card not in shown and not is_instance(card)}
        count = self.accelerator.count
        count = max(1, count - len(gone)) if count and shown and len(shown) < count else count
        hardware = self.asking(count=count)._all_cards().without(self.skipped)
        causes = {one.card: str(one) for one in self.card_problems if one.is_error}
        failed = ((card, causes[gpu_of(card)]) for card in hardware.ids if gpu_of(card) in causes)
        return replace(hardware, failed=tuple(failed))

    def _all_cards(self) -> Hardware:
        kind = ACCELERATORS[self.accelerator.kind]
        machine = self.host.machine | {
            "processes": self.system.output("processes"),
            "instances": self.system.output("instances"),
            "held": all_cards(*self.host.held_cards.values()),
        }
        if not self.needs_install:
            return kind.hardware(self.accelerator, machine)
        if self.listed:
            found = kind.hardware(self.accelerator.model_copy(update={"driver": None}), machine)
            return replace(found, driver=self.wanted)
        cards = self.vendor.cards(self.system)
        count = self.accelerator.count or len(cards)
        if not 0 < count <= len(cards):
            message = f"the host has {len(cards) or 'no'} such cards on its PCI bus. "
            raise SettingError(f"{message}Check the host, and the group's kind and count.")
        name, memory = self.vendor.models.get(cards[0].device, (self.accelerator.model, 0))
        ids = tuple(range(count))
        return Hardware(self.accelerator.kind, name, count, self.wanted, memory * MIB or None, ids)


def choose_version(name: str, offered: Sequence[str], wanted: str, url: str) -> str:
    """The newest of a package's versions that is a release of the wanted one."""
    if matching := [one for one in offered if is_release_of(one.rpartition(":")[2], wanted)]:
        return max(matching, key=_order)
    others = [one.rpartition(":")[2] for one in sorted(set(offered), key=_order)[-6:]]
    has = f"It has {', '.join(others)}." if others else "It has no version of that package."
    raise SettingError(f"{url} has no {name} {wanted}. {has} Change driver, or repository.")


def _order(version: str) -> tuple[tuple[int, ...], ...]:
    return tuple(map(parse_version, version.rpartition(":")[2].split("-")))
