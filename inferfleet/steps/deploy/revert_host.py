"""Puts one host back as its open checkpoints have it, and says what it is left with."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import gevent

from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint, SeenService
from inferfleet.probe.layout import OPEN
from inferfleet.results.storage.folder import find_results
from inferfleet.steps.console import progress
from inferfleet.steps.context.gate_failure import GateFailure
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.deploy.host_update import fail_host
from inferfleet.steps.driver.upgrade import prepare_return
from inferfleet.steps.quality.baselines import measure_baseline
from inferfleet.steps.rpc.connection import LinkLost
from inferfleet.steps.service.control import Slot
from inferfleet.steps.service.evidence import bring_evidence


class Undoing:
    """`is_alone` says of a slot that its service's other hosts are left on another release.

    `on_demand` is the rollout, if it is `rollback` that asks for this.
    """

    def __init__(
        self,
        plan: HostPlan,
        slots: Sequence[Slot],
        is_alone: Callable[[Slot], bool],
        on_demand: str | None,
    ) -> None:
        self.plan, self.is_alone = plan, is_alone
        self.ended = ("rollback", on_demand) if on_demand else None
        self.before = {slot: slot.checkpoint for slot in slots if slot.checkpoint}
        self.has_failed = plan.host.name in plan.run.failures
        self.is_stuck = False
        # Whether anything that was in service has been stopped.
        self.has_acted = False

    def carry_out(self) -> None:
        try:
            self._put_back()
        except LinkLost as lost:
            fail_host(self.plan, lost)
            self._stuck("it was lost while being put back. Run again when it answers.")
        except Failure as failure:
            self._stuck(f"it could not be put back: {failure}")

    def _put_back(self) -> None:
        swap = self._way_to_old_driver()
        actions = {slot: self._choose(slot, bool(swap)) for slot in self.before}
        leaving = [slot for slot, action in actions.items() if action != self._keep]
        for slot in leaving:
            self._withdraw(slot)
        for slot in leaving:
            self.has_acted = True
            slot.halt(for_good=bool(swap) or actions[slot] != self._restart)
        if swap:
            self._try(swap, "its driver could not be put back")
        for slot, action in actions.items():
            self._try(
                partial(self._finish, slot, action), f"{slot.name} could not be put back", slot
            )

    def _way_to_old_driver(self) -> Callable[[], None] | None:
        if any(map(self._is_all_there_is, self.before)):
            return None
        version = next(filter(None, (before.driver for before in self.before.values())), None)
        try:
            swap = prepare_return(self.plan, version)
        except LinkLost:
            raise
        except Failure as failure:
            if not self.has_failed:
                raise
            self._stuck(f"driver {version} could not be put back: {failure}")
            return None
        return swap and partial(self._swap_back, swap, version)

    def _swap_back(self, swap: Callable[[], None], version: str | None) -> None:
        swap()
        self._say(f"it has driver {version} as before.")

    def _choose(self, slot: Slot, swaps_driver: bool) -> Callable[[Slot], None]:
        before, now = self.before[slot], slot.look()
        before = self.before[slot] = now.before or before
        is_same = now.current == before.release and before.has_same_secrets and not swaps_driver
        is_untouched = now.started == before.state.get("started")
        has_passed = now.proof and slot.standing.state != "failed"
        if before.running and before.release:
            is_well = now.running and (is_untouched or has_passed)
            return self._keep if is_same and is_well else self._restart
        if before.replaced_in:
            return self._keep if self._is_all_there_is(slot) else self._hand_back
        is_first = before.release in (None, now.current)
        # A service that comes back may need its cards and ports.
        is_in_the_way = any(other.name not in self.plan.services for other in self.before)
        stays = is_first and not (swaps_driver or is_in_the_way or self.is_alone(slot))
        return self._keep if stays else self._leave_stopped

    def _is_all_there_is(self, slot: Slot) -> bool:
        """It has passed, and the server that it replaced cannot be started again."""
        has_replaced = (slot.look().before or self.before[slot]).replaced_in
        return bool(
            has_replaced and not slot.settings.restores and slot.standing.state == "serving"
        )

    def _withdraw(self, slot: Slot) -> None:
        standing = slot.standing
        if standing.release != self.before[slot].release:
            standing.tried = standing.release
        if standing.state == "serving" and not standing.results:
            standing.state = "rolled back"
            with suppress(Failure):
                bring_evidence(self.plan, slot.name)
            standing.state = "serving"
        self._at_gateway(slot.drain)

    def _at_gateway(self, work: Callable[[], None]) -> None:
        """A gateway that is out of reach must not keep the hosts on a release that has failed."""
        try:
            work()
        except LinkLost:
            raise
        except Failure as failure:
            self.plan.fail(failure)
            self._say(f"Run again to bring the gateway up to date: {failure}")

    def _finish(self, slot: Slot, action: Callable[[Slot], None]) -> None:
        try:
            action(slot)
        except LinkLost:
            raise
        except Failure:
            # The disk may have filled in the midst of it, and a second try gets the reserve.
            if action != self._restart or not self.plan.agent.call("is_nearly_full"):
                raise
            slot.halt()
            action(slot)
        slot.close(ended=self.ended)

    def _keep(self, slot: Slot) -> None:
        before, now = self.before[slot], slot.look()
        is_untouched = now.running and now.started == before.state.get("started")
        if now.answers and (now.proof or (is_untouched and before.proof)):
            self._at_gateway(slot.admit)
        if is_untouched and now.answers and now.proof:
            slot.standing.state, slot.standing.proof = "serving", now.proof
        self._say(f"{slot.name} {_condition(now, before)}")

    def _restart(self, slot: Slot) -> None:
        before = self.before[slot]
        slot.log(f"putting back release {before.release}")
        try:
            slot.await_room(before.manifest)
        except LinkLost:
            raise
        except Failure as failure:
            # It is still the best hope.
            slot.log(str(failure))
        slot.start_from(before, OPEN)
        try:
            slot.check_key(before)
        except GateFailure as failure:
            # It served like this before, and there is nothing else to go back to.
            self._say(f"{slot.name}: {failure}")
        if self.ended:
            # After a failed gate, the results to read are those of the release that failed.
            slot.standing.results = find_results(slot.standing)
        if slot.standing.gate == "slowdown":
            # If it is the host that has become slower, the next rollout will not be blamed.
            measure_baseline(slot, before)
        if before.proof:
            self._at_gateway(slot.admit)
        slot.note("put back")
        how = "and has been verified" if before.proof else "which never had a proof"
        self._say(f"{slot.name} is back on release {before.release}, {how}.")

    def _leave_stopped(self, slot: Slot) -> None:
        before = self.before[slot]
        if before.release:
            slot.go_back()
            slot.standing.release, slot.standing.manifest = before.release, before.manifest
        slot.note("stopped")
        self._say(f"{slot.name} is stopped, as it was not serving before.")

    def _hand_back(self, slot: Slot) -> None:
        if not (command := slot.settings.restores):
            slot.close(ended=self.ended)
            raise Failure("start the server that it replaced by hand, or set rollout.restores.")
        ports, deadline = (
            self.before[slot].replaced_ports,
            time.monotonic() + slot.settings.ready_timeout,
        )
        if complaint := slot.call("restore", command=command):
            raise Failure(complaint)
        with progress(f"[{self.plan.host.name}] {slot.name}: restoring"):
            while not self.plan.agent.call("are_listening", ports=ports):
                if time.monotonic() > deadline:
                    raise Failure(f"rollout.restores has run, but nothing listens on {ports[0]}.")
                gevent.sleep(0.5)
        slot.note("handed back")
        self._say(f"{slot.name} is stopped, and the server that it replaced was started again.")

    def _try(self, work: Callable[[], None], what: str, slot: Slot | None = None) -> None:
        """What goes wrong with one must not keep the host's other services down."""
        try:
            work()
        except LinkLost:
            raise
        except Failure as failure:
            is_back = slot and self._answers_as_before(slot)
            if slot and slot.standing.state != "serving":
                slot.standing.state = "unproven" if is_back else "failed"
            if slot and is_back:
                self.is_stuck = True
                back = f"{slot.name} answers on release {self.before[slot].release} again"
                self._say(f"{back}, but putting it back did not finish: {failure}")
            else:
                self._stuck(f"{what}: {failure}")

    def _answers_as_before(self, slot: Slot) -> bool:
        with suppress(Failure):
            now = slot.look()
            return now.answers and now.current == self.before[slot].release
        return False

    def _say(self, text: str) -> None:
        self.plan.run.outcomes.setdefault(self.plan.host.name, []).append(text)

    def _stuck(self, text: str) -> None:
        self.is_stuck = True
        self._say(f"STUCK: {text}")


def _condition(now: SeenService, before: Checkpoint) -> str:
    if not now.running:
        return "is stopped, and has no earlier release to go back to."
    if not now.proof and before.proof and now.current == before.release:
        return f"goes on serving release {now.current}, which has not passed as it is asked to now."
    if not now.proof:
        return f"runs release {now.current} without a proof, and has nothing else to go back to."
    if now.current == before.release:
        return f"still runs release {now.current}."
    return f"keeps release {now.current}, which has passed here."
