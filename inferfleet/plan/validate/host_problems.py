"""What is wrong with a host itself, whichever service is to run on it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from inferfleet.accelerators import ACCELERATORS
from inferfleet.errors import Problem, SettingError
from inferfleet.fleet import Service
from inferfleet.fleet.versions import agree
from inferfleet.plan.host.drivers import Driver
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import ObservedFolder, Survey
from inferfleet.plan.release.deployments import Deployment
from inferfleet.probe.records import items_of

_MANAGE = "Set accelerator.driver to have one installed, or install it yourself."
_REPAIR = "serve repairs what the fleet file needs."
_ENROL = "Enrol DKMS's key with mokutil --import at the console, or turn Secure Boot off."


def install_problems(
    driver: Driver, ours: Collection[str], takes_over: bool = False
) -> Iterator[Problem]:
    """Why the driver could not be changed. `ours` are the services that this run may stop.

    With `takes_over`, it also stops whatever else has the cards.
    """
    if not driver.needs_install:
        return
    has = f"has driver {driver.loaded}" if driver.loaded else "has no driver"
    if not driver.can_be_managed:
        cause = f"the host {has}, and installing {driver.wanted} requires root and systemd."
        yield Problem("driver", cause, "Log in with sudo, or change accelerator.driver.")
    yield from _system(driver, is_error=True)
    if driver.system.refuses_modules:
        yield Problem("secure boot", "Secure Boot would refuse the driver's modules.", _ENROL)
    for name in driver.host.held_cards:
        if name not in ours:
            cause = f'"{name}" is using cards, and the driver must change to {driver.wanted}.'
            yield Problem("busy", cause, "Stop it, or wait until it has ended.")
    if not takes_over:
        yield from _other_processes(driver, is_error=True)


def driver_problems(
    driver: Driver, takes_over: bool = False, has_room: bool = False
) -> Iterator[Problem]:
    """Why an engine could not start on these cards, or might not do well.

    `has_room` says that the services can do without the cards that have failed.
    """
    system, found = driver.system, list(driver.vendor.problems(driver.system))
    # This run installs the driver, or completes it, which solves these.
    solved = {"driver": driver.needs_install, "fabric": driver.needs_install or driver.is_unsettled}
    for problem in found:
        if solved.get(problem.check) or problem.card in driver.skipped:
            continue
        if problem.card is not None and problem.is_error and has_room:
            unused = f"{problem.fix} Until then, no replica is given this card."
            problem = replace(problem, fix=unused, is_error=False)
        yield problem
    if system.closed_devices:
        yield Problem(
            "permissions",
            f"the engine's account cannot open {', '.join(system.closed_devices[:3])}.",
            'Give the devices a group, as with the udev rule GROUP="render", MODE="0660".',
        )
    program, engines = driver.vendor.container_program
    is_needed = driver.uses_image and system.chosen_engine in engines
    if is_needed and system.chosen_engine == "podman" and system.has_old_podman:
        cause = "Podman before 4.1 cannot give these cards to a container."
        yield Problem("containers", cause, "Install Docker, or a newer Podman.")
    if driver.needs_install:
        return
    if not any(problem.check == "driver" for problem in found):
        yield from _missing_cards(driver)
    if not takes_over:
        yield from _other_processes(driver, is_error=False)
    if driver.loaded:
        yield from _kernels(driver)
    if system.pci:
        yield from _system(driver, is_error=False)
    if is_needed and program not in system.programs and not driver.is_unsettled:
        cause = f"containers cannot use the cards without {program}."
        yield Problem("containers", cause, "Install it, or set accelerator.driver.")


def _system(driver: Driver, is_error: bool) -> Iterator[Problem]:
    try:
        driver.vendor.source(driver.system, None)
    except SettingError as error:
        yield Problem.of("system", str(error), is_error)


def _missing_cards(driver: Driver) -> Iterator[Problem]:
    on_bus, listed = len(driver.vendor.cards(driver.system)), len(driver.listed)
    if not listed and on_bus and not driver.loaded:
        if driver.system.refuses_modules:
            yield Problem("secure boot", "no driver is loaded, and Secure Boot is on.", _ENROL)
        else:
            yield Problem("driver", f"no driver is loaded for its {on_bus} cards.", _MANAGE)
    elif 0 < listed < on_bus and driver.can_be_managed:
        cause = f"the PCI bus has {on_bus} cards, and the driver shows {listed}."
        yield Problem("cards", cause, "See dmesg, and reboot the host.", is_error=False)


def _other_processes(driver: Driver, is_error: bool) -> Iterator[Problem]:
    try:
        # All of them: a process on any card keeps the module loaded.
        hardware = replace(driver, skipped=()).asking(count=None).hardware()
    except SettingError:
        return
    held = all_cards(*driver.host.held_cards.values(), *driver.system.taken_cards.values())
    who = "" if held else ", ".join(driver.card_users[:3])
    # However little memory it takes, a process keeps the module loaded.
    if (cards := sorted(set(hardware.busy) - held)) or (who and is_error):
        where = f"card {', '.join(map(str, cards))}" if cards else "a card"
        fix = "Stop it: the driver must change." if is_error else "Stop it, if you need them."
        fix += "" if who else ACCELERATORS[hardware.kind].busy_advice(hardware.model or "")
        yield Problem("busy", f"{who or 'another program'} is using {where}.", fix, is_error)


def _kernels(driver: Driver) -> Iterator[Problem]:
    for kernel, module in driver.system.kernels.items():
        is_in_tree = "/kernel/drivers/" in (module.filename or "")
        if is_in_tree or not agree(module.version or "", driver.loaded or ""):
            yield Problem(
                "kernels",
                f"kernel {kernel} can be booted, and does not have this driver.",
                f"Install its headers and run dkms autoinstall -k {kernel}, or remove it.",
                is_error=False,
            )


def file_problems(host: Survey, wanted: Sequence[Deployment]) -> Iterator[Problem]:
    """A root folder that cannot take these deployments, and damage to what it holds for them."""
    # A store that is only read from may well be read-only, and one of models noexec.
    written = {"", "services", *(store for one in wanted for store, _ in one.lacking)}
    stores = {store for one in wanted for store, _ in items_of(one.spec.manifest())}
    executed = {"services", *(stores & {"runtimes"})} if wanted else set()
    elsewhere = "mount another disk there"
    if host.supervisor == "supervisord":
        elsewhere = "set XDG_DATA_HOME on the host to a folder on another disk"

    def first(names: Collection[str], is_unfit: Callable[[ObservedFolder], bool]) -> str | None:
        folders = (folder for name, folder in host.folders.items() if name in names)
        return next((folder.path for folder in folders if is_unfit(folder)), None)

    if path := first(written, lambda folder: folder.is_read_only):
        cause = f"{path} is on a read-only file system, and inferfleet writes there."
        yield Problem("disk", cause, f"Mount it read-write, or {elsewhere}.")
    elif path := first(written, lambda folder: not folder.is_writable):
        cause = f"{path} is not a folder that this login may write to."
        yield Problem("permissions", cause, f"Change its owner or its mode, or {elsewhere}.")
    if path := first(executed, lambda folder: folder.is_noexec):
        cause = f"{path} is mounted noexec, and the engine starts from there."
        yield Problem("disk", cause, f"Mount it with exec, or {elsewhere}.")
    for one in wanted:
        for fault in host.damage(one.spec.name):
            cause = f"{one.spec.name} has a damaged file: {fault}."
            yield Problem("files", cause, _REPAIR, is_error=False)


def host_packages(services: Mapping[str, Service], host: Survey, closes_ports: bool) -> list[str]:
    """What the distribution must add. `closes_ports` says that an engine needs nftables."""
    system = host.system
    if host.supervisor != "systemd" or not system.manager:
        return []
    packages = []
    if not system.container_engine and any(one.runtime.image for one in services.values()):
        packages.append("docker.io" if system.chosen_engine == "docker" else system.chosen_engine)
    if closes_ports and "nft" not in system.programs:
        packages.append("nftables")
    return packages
