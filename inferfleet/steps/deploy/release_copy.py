"""Gets an earlier release to a host that never ran it, from a host that did."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from inferfleet.agent.service import checkpoints, copies
from inferfleet.agent.storage import store
from inferfleet.errors import Failure
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import Checkpoint, ObservedService
from inferfleet.plan.ids import sha256
from inferfleet.plan.release.spec import File, Release
from inferfleet.plan.rollout.rollback import RollbackPlan, clash
from inferfleet.probe.layout import OLDER
from inferfleet.probe.records import items_of, without_figures
from inferfleet.steps.context.operations import Change
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.install.distribution import deliver
from inferfleet.steps.install.staging import build_from_wheels
from inferfleet.steps.install.transfer import Artifact, send_release
from inferfleet.steps.resolve.servers import hardware_on, unfit_cards
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl, control_of


@dataclass(eq=False)
class ReleaseCopy:
    control: ServiceControl
    # The host to copy from, and the name of its checkpoint there. None is what it runs.
    source: HostPlan | None = None
    which: str | None = None
    # The checkpoint that the copy gives this host. None if there is to be no copy.
    goal: Checkpoint | None = None

    @property
    def changes(self) -> list[Change]:
        if not (self.source and self.goal):
            return []
        what = f"release {self.goal.release} of {self.control.name} from {self.source.host.name}"
        return [Change(f"copy {what}", partial(self._try, self.source, self.goal))]

    def _try(self, source: HostPlan, goal: Checkpoint) -> None:
        """A failure here must not keep the other hosts on the release that is to go."""
        try:
            self._fetch_items(source, goal)
            self._fetch_release(source, goal)
        except ConnectionLost:
            raise
        except Failure as failure:
            self.give_up(f"the copy has failed: {failure}")

    def give_up(self, cause: str) -> None:
        self.goal = None
        self.control.plan.warn(
            f"{self.control.name} has no earlier release here, and is stopped: {cause} "
            "To start it again, undo the change in the fleet file and serve."
        )

    def _fetch_items(self, source: HostPlan, goal: Checkpoint) -> None:
        plan, runtime, pin = self.control.plan, goal.manifest["runtime"], goal.pin
        for kind, item in items_of(goal.manifest):
            if item in plan.seen.stores[kind]:
                continue
            if pin and pin.python and item == runtime.get("id"):
                self._from_peers(source, "packages", item)
                base, image = runtime.get("base"), runtime.get("image")
                build_from_wheels(plan, self.control.name, item, pin, base, image)
            else:
                self._from_peers(source, kind, item)

    def _fetch_release(self, source: HostPlan, goal: Checkpoint) -> None:
        control, files = self.control, {}
        exported = source.agent.remote(copies.export_checkpoint)(control.name, self.which)
        for path, (text, is_executable) in exported["files"].items():
            content = b64decode(text)
            files[path] = File(content, sha256(content), is_executable)
        send_release(control.plan, control.name, Release(str(goal.release), files))
        control.remote(copies.import_checkpoint)(exported["state"], goal.proof or {})
        control.remote(checkpoints.check_return)(goal.which)

    def _from_peers(self, source: HostPlan, kind: str, item: str) -> None:
        def unavailable(names: Sequence[str]) -> NoReturn:
            raise Failure(f"no host could send {item}.")

        if not (entries := source.agent.remote(store.entries_of)(kind, item)):
            unavailable([])
        # A download could need the hub's token, which a rollback does not read.
        entries = [{key: value for key, value in one.items() if key != "url"} for one in entries]
        deliver(self.control.plan, self.control.name, Artifact(kind, item, entries, unavailable))


def copy_for(rollback: RollbackPlan, plan: HostPlan, name: str) -> ReleaseCopy:
    def choose() -> ReleaseCopy:
        copy = ReleaseCopy(control_of(plan, name))
        for source, which, earlier in _offers(rollback, plan, name):
            if earlier.proof and _suits(plan, source, name, earlier):
                changes = {"which": f"{OLDER}{earlier.release}", "driver": None}
                goal = earlier.model_copy(
                    update={**changes, "proof": without_figures(earlier.proof)}
                )
                return ReleaseCopy(copy.control, source, which, goal)
        return copy

    return plan.run.call_once(choose, key=(plan, name))


def _offers(
    rollback: RollbackPlan, plan: HostPlan, name: str
) -> list[tuple[HostPlan, str | None, Checkpoint]]:
    """The one with the most cards first."""

    def every() -> Iterator[tuple[HostPlan, str | None, Checkpoint]]:
        plans = plan.run.plans
        for (host, service), goal in rollback.goals.items():
            if service == name and goal:
                yield plans[host], goal.which, goal
        for host in (host for host, service in rollback.arrived if service == name):
            yield plans[host], None, _running(plans[host].seen.service(name))

    return sorted(every(), key=lambda offer: -len(all_cards(offer[2].manifest.get("cards", []))))


def _running(seen: ObservedService) -> Checkpoint:
    state = {"pin": seen.pin and seen.pin.model_dump(exclude_defaults=True)}
    facts = {"manifest": seen.manifest, "proof": seen.proof, "state": state}
    return Checkpoint(current=None, release=seen.current, has_same_secrets=True, **facts)


def _suits(plan: HostPlan, source: HostPlan, name: str, earlier: Checkpoint) -> bool:
    """A release names its paths, cards, rank and perhaps its host, and is not written again."""
    if earlier.manifest.keys() & {"rank", "host"}:
        return False

    def traits(host: HostPlan) -> object:
        seen, hardware = host.seen, hardware_on(host).seen_from(cards)
        system = (seen.layout, seen.machine["arch"], seen.system.chosen_engine)
        return system, host.override.env, hardware.kind, hardware.model if cards else None

    cards = all_cards(earlier.manifest.get("cards", []))
    image = earlier.manifest["runtime"].get("image")
    others = (seen for other, seen in plan.seen.services.items() if other != name)
    try:
        has_cards = cards <= set(hardware_on(plan).ids) and not unfit_cards(plan, earlier.manifest)
        is_alike = traits(plan) == traits(source)
    except Failure:
        return False
    has_image = image in (None, *plan.seen.stores["images"])
    return has_cards and is_alike and has_image and not any(clash(earlier, one) for one in others)
