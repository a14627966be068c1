"""Reverts one host to its open checkpoints, and says what it runs afterwards."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

import gevent

from inferfleet.agent.host import reserve
from inferfleet.agent.service import takeover
from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint, ObservedService
from inferfleet.plan.rollout.rollback import clash
from inferfleet.probe.layout import OPEN
from inferfleet.probe.records import hosts_in, is_worker
from inferfleet.probe.service.watchdog import OK
from inferfleet.results.storage.folder import find_results
from inferfleet.steps.context.gate_failure import GateFailure
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.deploy.host_update import fail_host
from inferfleet.steps.driver.upgrade import prepare_return
from inferfleet.steps.quality.baselines import measure_baseline
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl
from inferfleet.steps.service.evidence import fetch_evidence

# One of the ways in which a service is reverted.
_Action = Callable[[ServiceControl], None]


class HostRevert:
    """`is_alone` says whether a service's other hosts are left on another release.

    `on_demand` is the rollout, if it is `rollback` that asks for this.
    revert_fleet.py takes it through its phases: choose, follow, withdraw, stop and finish.
    """

    def __init__(
        self,
        plan: HostPlan,
        controls: Sequence[ServiceControl],
        is_alone: Callable[[ServiceControl], bool],
        on_demand: str | None,
    ) -> None:
        self.plan, self.is_alone = plan, is_alone
        self.ended = ("rollback", on_demand) if on_demand else None
        self.before = {control: control.checkpoint for control in controls if control.checkpoint}
        self.has_failed = plan.host.name in plan.run.failures
        self.is_stuck = False
        # Whether anything that was in service has been stopped.
        self.has_acted = False
        # Whether a failure has ended its revert.
        self.has_ended = False
        self._swap: Callable[[], None] | None = None
        self._actions: dict[ServiceControl, _Action] = {}

    def attempt(self, phase: Callable[["HostRevert"], object]) -> bool:
        try:
            return not self.has_ended and phase(self) is not False
        except ConnectionLost as lost:
            fail_host(self.plan, lost)
            self._stuck("it was lost during its revert. Run again when it answers.")
        except Failure as failure:
            self._stuck(f"it could not be reverted: {failure}")
        self.has_ended = True
        return False

    @property
    def leaving(self) -> list[ServiceControl]:
        return [control for control, action in self._actions.items() if action != self._keep]

    def choose(self) -> None:
        self._swap = self._old_driver_change()
        self._actions = {one: self._choose(one, bool(self._swap)) for one in self.before}

    def follow(self, leaving: Sequence[ServiceControl]) -> None:
        """A rank cannot stay as it is, if another of its replica stops."""
        for control in (one for one in self._actions if one not in self.leaving):
            hosts = (one.plan.host.name for one in leaving if one.name == control.name)
            if not {*control.linked_hosts}.isdisjoint(hosts):
                self._actions[control] = self._choose(control, must_stop=True)

    def withdraw(self) -> None:
        for control in self.leaving:
            self._withdraw(control)

    def stop(self) -> None:
        for control in self.leaving:
            self.has_acted = True
            control.halt(for_good=bool(self._swap) or self._actions[control] != self._restart)
        if self._swap:
            self._try(self._swap, "its driver could not be reverted")

    def finish(self, control: ServiceControl, absent: Collection[str]) -> bool:
        """`absent` are the hosts that may still run the other release."""
        known = self.plan.run.plans
        lacking = [host for host in control.linked_hosts if host in absent or host not in known]
        if lacking and self._actions[control] == self._restart:
            advice = "Run again when that host answers."
            self._stuck(
                f"{control.name} stays stopped, as its replica lacks {lacking[0]}. {advice}"
            )
            control.result.state = "stopped"
            return False
        finish = partial(self._finish, control, self._actions[control])
        return self._try(finish, f"{control.name} could not be reverted", control)

    def call_off(self, control: ServiceControl) -> None:
        if not self.is_stuck and control.checkpoint:
            control.result.state = "failed"
            self._stuck(
                f"{control.name} could not be reverted, as another of its ranks has failed."
            )

    def goal_hosts(self, control: ServiceControl) -> list[str]:
        is_started = self._actions[control] == self._restart
        return hosts_in(self.before[control].manifest) if is_started else []

    def _old_driver_change(self) -> Callable[[], None] | None:
        if any(map(self._is_all_there_is, self.before)):
            return None
        version = next(filter(None, (before.driver for before in self.before.values())), None)
        try:
            swap = prepare_return(self.plan, version)
        except ConnectionLost:
            raise
        except Failure as failure:
            if not self.has_failed:
                raise
            self._stuck(f"driver {version} could not be restored: {failure}")
            return None
        return swap and partial(self._swap_back, swap, version)

    def _swap_back(self, swap: Callable[[], None], version: str | None) -> None:
        swap()
        self._say(f"it has driver {version} as before.")

    def _choose(self, control: ServiceControl, must_stop: bool) -> _Action:
        before, now = self.before[control], control.look()
        before = self.before[control] = now.before or before
        is_same = now.current == before.release and before.has_same_secrets and not must_stop
        is_same &= now.manifest.get("rank") == before.manifest.get("rank")
        # What the watchdog held back has not shown that it is as it was.
        is_untouched = now.started == before.state.get("started") and control.seen.verdicts <= {OK}
        has_passed = now.proof and control.result.state != "failed"
        if self.plan.run.undrains:
            # Whatever an unfinished rollout has noted, the host was drained since.
            return self._leave_stopped
        if before.running and before.release:
            is_well = now.running and (is_untouched or has_passed)
            return self._keep if is_same and is_well else self._restart
        if before.replaced_in:
            return self._keep if self._is_all_there_is(control) else self._hand_back
        is_first = before.release in (None, now.current)
        # A service that comes back may need its cards and ports.
        is_in_the_way = any(
            other.name not in self.plan.services
            or (other is not control and earlier.running and clash(earlier, now))
            for other, earlier in self.before.items()
        )
        stays = is_first and not (must_stop or is_in_the_way or self.is_alone(control))
        return self._keep if stays else self._leave_stopped

    def _is_all_there_is(self, control: ServiceControl) -> bool:
        """It has passed, and the server that it replaced cannot be started again."""
        has_replaced = (control.look().before or self.before[control]).replaced_in
        has_passed = control.result.state == "serving"
        return bool(has_replaced and not control.settings.restores and has_passed)

    def _withdraw(self, control: ServiceControl) -> None:
        result = control.result
        if result.release != self.before[control].release:
            result.tried = result.release
        if result.state == "serving" and not result.results:
            result.state = "rolled back"
            with suppress(Failure):
                fetch_evidence(self.plan, control.name)
            result.state = "serving"
        self._at_gateway(control.drain)

    def _at_gateway(self, work: Callable[[], None]) -> None:
        """A gateway that is out of reach must not keep the hosts on a release that has failed."""
        try:
            work()
        except ConnectionLost:
            raise
        except Failure as failure:
            self.plan.fail(failure)
            self._say(f"Run again to bring the gateway up to date: {failure}")

    def _finish(self, control: ServiceControl, action: _Action) -> None:
        try:
            action(control)
        except ConnectionLost:
            raise
        except Failure:
            # The disk may have filled in the midst of it, and a second try gets the reserve.
            may_retry = action == self._restart and not control.linked_hosts
            if not may_retry or not self.plan.agent.remote(reserve.is_nearly_full)():
                raise
            control.halt()
            action(control)
        control.close(ended=self.ended)

    def _keep(self, control: ServiceControl) -> None:
        before, now = self.before[control], control.look()
        is_untouched = now.running and now.started == before.state.get("started")
        if now.answers and (now.proof or (is_untouched and before.proof)):
            self._at_gateway(control.enable)
        if is_untouched and now.answers and now.proof:
            control.result.state, control.result.proof = "serving", now.proof
        self._say(f"{control.name} {_condition(now, before)}")

    def _restart(self, control: ServiceControl) -> None:
        before = self.before[control]
        control.log(f"reverting to release {before.release}")
        try:
            control.await_room(before.manifest)
        except ConnectionLost:
            raise
        except Failure as failure:
            # It is still the best hope.
            control.log(str(failure))
        control.start_from(before, OPEN)
        try:
            control.check_key(before)
        except GateFailure as failure:
            # It served like this before, and there is nothing else to go back to.
            self._say(f"{control.name}: {failure}")
        if self.ended:
            # After a failed gate, the results to read are those of the release that failed.
            control.result.results = find_results(control.result)
        if control.result.gate == "slowdown" and not is_worker(before.manifest):
            # If it is the host that has become slower, the next rollout will not be blamed.
            measure_baseline(control, before)
        if before.proof:
            self._at_gateway(control.enable)
        control.note("put back")
        how = "and has been verified" if before.proof else "which was never verified"
        self._say(f"{control.name} is back on release {before.release}, {how}.")

    def _leave_stopped(self, control: ServiceControl) -> None:
        before = self.before[control]
        if before.release:
            control.go_back()
            control.result.release, control.result.manifest = before.release, before.manifest
        control.note("stopped")
        self._say(f"{control.name} is stopped, as it was not serving before.")

    def _hand_back(self, control: ServiceControl) -> None:
        if not (command := control.settings.restores):
            control.close(ended=self.ended)
            raise Failure("start the server that it replaced by hand, or set rollout.restores.")
        ports = self.before[control].replaced_ports
        deadline = time.monotonic() + control.settings.ready_timeout
        if complaint := control.remote(takeover.restore)(command=command):
            raise Failure(complaint)
        with self.plan.progress(f"{control.name}: restoring"):
            while not self.plan.agent.remote(takeover.are_listening)(ports=ports):
                if time.monotonic() > deadline:
                    raise Failure(f"rollout.restores has run, but nothing listens on {ports[0]}.")
                gevent.sleep(0.5)
        control.note("handed back")
        self._say(f"{control.name} is stopped, and the server that it replaced was started again.")

    def _try(
        self, work: Callable[[], None], what: str, control: ServiceControl | None = None
    ) -> bool:
        """What goes wrong with one must not keep the host's other services down."""
        try:
            work()
            return True
        except ConnectionLost:
            raise
        except Failure as failure:
            is_back = control and self._answers_as_before(control)
            if control and control.result.state != "serving":
                control.result.state = "unproven" if is_back else "failed"
            if control and is_back:
                self.is_stuck = True
                back = f"{control.name} answers on release {self.before[control].release} again"
                self._say(f"{back}, but its revert did not finish: {failure}")
            else:
                self._stuck(f"{what}: {failure}")
            return False

    def _answers_as_before(self, control: ServiceControl) -> bool:
        with suppress(Failure):
            now = control.look()
            return now.answers and now.current == self.before[control].release
        return False

    def _say(self, text: str) -> None:
        self.plan.run.outcomes.setdefault(self.plan.host.name, []).append(text)

    def _stuck(self, text: str) -> None:
        self.is_stuck = True
        self._say(f"STUCK: {text}")


def _condition(now: ObservedService, before: Checkpoint) -> str:
    if not now.running:
        return "is stopped, and has no earlier release to revert to."
    if not now.proof and before.proof and now.current == before.release:
        return f"goes on serving release {now.current}, which has not passed as it is asked to now."
    if not now.proof:
        return f"runs release {now.current} unverified, with no earlier release to revert to."
    if now.current == before.release:
        return f"still runs release {now.current}."
    return f"keeps release {now.current}, which has passed here."
