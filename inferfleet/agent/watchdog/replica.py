"""Watches one replica, and brings it back into service.

    ok -> hung ------> verifying -> ok
    ok -> (it exits) -> verifying -> failing -> verifying ...

A failed card ends any of these in "given up". The verdict is on the disk, so a watchdog that is
restarted goes on where it was.
"""

from __future__ import annotations

import asyncio
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from inferfleet.agent.background.jobs import has_job
from inferfleet.agent.host import history, lock
from inferfleet.agent.process.supervision import supervisor
from inferfleet.agent.process.watchdog import save_verdict
from inferfleet.agent.storage import caches
from inferfleet.agent.watchdog.incidents import save_incident
from inferfleet.agent.watchdog.verification import CalledOff, verification_fault
from inferfleet.probe.devices.cards import gpu_of
from inferfleet.probe.devices.health import Fault, examine_cards
from inferfleet.probe.files import link_name
from inferfleet.probe.host.traffic import requests_of_others
from inferfleet.probe.jobs.progress import is_hung
from inferfleet.probe.layout import BATCH_SUFFIX, WHOLE_HOST, ServiceFolder
from inferfleet.probe.records import Verdict
from inferfleet.probe.service import watchdog
from inferfleet.probe.service.endpoint import endpoints, is_healthy
from inferfleet.probe.service.history import drained
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import FAILING, GIVEN_UP, HUNG, OK, VERIFYING

TICK_SECONDS = 2
# At most, between one answer and the next request.
REST_SECONDS = 10
# The wait before each restart of a streak, and the time in service that ends a streak.
BACKOFF_SECONDS = (0, 10, 30, 120, 600, 1800)
STEADY_SECONDS = 3600
# After so many starts in a row have ended early, as many are tried without the compile cache.
BAD_STARTS = 2
QUIET_MS = 2000

Watches = dict[tuple[str, int], "ReplicaWatch"]


@dataclass
class ReplicaWatch:
    service: ServiceFolder
    replica: int
    has_ended: bool = False
    # How long its latest request for a token took, and since when the present one has waited.
    answered_in: float | None = None
    waits_since: float | None = None
    # A verdict that is not on the disk: the gateway has yet to hear of it, or the disk is full.
    _unsaved: Verdict | None = None
    _rested_since: float = field(default_factory=time.monotonic)
    # The supervisor's count of restarts at the last look, and those in a row that came to nothing.
    _starts: int | None = None
    _bad_starts: int = 0

    @property
    def stored(self) -> Verdict:
        return self._unsaved or watchdog.read_verdict(self.service, self.replica)

    @property
    def verdict(self) -> str:
        return watchdog.present_verdict(self.stored).get("verdict", OK)

    @property
    def may_have_requests(self) -> bool:
        return self.verdict == OK or not watchdog.is_watched(self.service)

    def keep_watching(self) -> None:
        while not self.has_ended:
            try:
                self.step()
            except CalledOff:
                continue
            except Exception:
                say(traceback.format_exc())
                time.sleep(REST_SECONDS)
            time.sleep(TICK_SECONDS)

    def step(self) -> None:
        if not watchdog.is_watched(self.service):
            self._unsaved = None
            self._begin_afresh()
        elif not self.stored:
            self._adopt()
        elif self.verdict in (VERIFYING, GIVEN_UP):
            self._follow_start()
        elif not self._may_act():
            self._rested_since = time.monotonic()
        elif self.verdict != OK:
            self._recover()
        elif time.monotonic() - self._rested_since > min(REST_SECONDS, self._timeout / 2):
            self._examine()

    @property
    def _timeout(self) -> float:
        return watchdog.read_settings(self.service).get("timeout") or REST_SECONDS

    def _adopt(self) -> None:
        """It was verified before the host had a watchdog."""
        if process := watchdog.process_name(process_state(self.service, self.replica).pid):
            is_up = is_healthy(endpoints(self.service)[self.replica])
            self._save(OK if is_up else VERIFYING, process=process)

    def _examine(self) -> None:
        if not self._is_hung():
            return
        stored, detail = self.stored, f"no progress for {self._timeout:g} s."
        self._unsaved = {**stored, "verdict": HUNG}
        if self.service.manifest().get("gateway"):
            time.sleep(2 * watchdog.GATEWAY_POLL_MS / 1000)
        is_first = time.time() - stored.get("since", 0) > STEADY_SECONDS
        streak = 0 if is_first else stored.get("streak", 0)
        self._save(HUNG, detail, hangs=stored.get("hangs", 0) + 1, streak=streak)
        self._report("hung", detail, watchdog.pid_of(stored["process"] or "0"))
        self._recover()

    def _is_hung(self) -> bool:
        process = self.stored.get("process")

        def goes_on() -> bool:
            return self._is_still(process) and self._may_act()

        self.waits_since = began = time.monotonic()
        try:
            hangs = asyncio.run(is_hung(self.service, self.replica, self._timeout, goes_on))
        finally:
            self.waits_since, self._rested_since = None, time.monotonic()
        self.answered_in = None if hangs else self._rested_since - began
        return hangs

    def _recover(self) -> None:
        """For a replica that is hung, or has failed its verification."""
        stored = self.stored
        streak = stored.get("streak", 0)
        is_due = (
            time.time() - stored["since"] >= BACKOFF_SECONDS[min(streak, len(BACKOFF_SECONDS) - 1)]
        )
        if not is_due or self._gives_up():
            return
        port = endpoints(self.service)[self.replica].port
        # Without a gateway it has clients, whose load may be why it failed.
        if self.verdict == FAILING and requests_of_others([port], QUIET_MS) and not self._is_hung():
            self._save(VERIFYING, stored.get("detail"), streak=streak + 1)
        elif self._is_still(stored["process"]) and self._may_act():
            restarts = stored.get("restarts", 0) + 1
            self._save(
                stored["verdict"], stored.get("detail"), restarts=restarts, streak=streak + 1
            )
            supervisor(self.service.layout).kill_replica(self.service, self.replica)
            self._note("restarted", f"restart {restarts} by the watchdog.")

    def _follow_start(self) -> None:
        """Verify the process that the supervisor has started, once there is one."""
        if self._is_verified_by_a_job():
            return
        stored, state = self.stored, process_state(self.service, self.replica)
        process = watchdog.process_name(state.pid) if state.running else None
        # A start that fails may be over between two looks.
        has_started = self._starts is not None and state.restarts > self._starts
        self._starts = state.restarts
        if has_started or process not in (None, stored.get("process")):
            self._save(VERIFYING, stored.get("detail"), process=process)
            if stored.get("verdict") == OK:
                self._report_end(stored.get("process"), state.last_exit)
            if self._gives_up():
                return
            if has_started and stored.get("verdict") == VERIFYING:
                self._count_bad_start()
        if process and self.verdict == VERIFYING:
            # Twice, as a second try costs less than a start.
            self._conclude(self._verify(process) and self._verify(process), state.pid)

    def _conclude(self, fault: str | None, pid: int) -> None:
        self._save(FAILING if fault else OK, fault)
        if fault:
            self._report("failed", fault, pid)
            self._count_bad_start()
            return
        caches.settle_cache(self.service.layout, self.service.name, was_at_fault=True)
        self._begin_afresh()
        self._note("passed", "checked, warmed up and in service again.")

    def _begin_afresh(self) -> None:
        self._rested_since, self._starts, self._bad_starts = time.monotonic(), None, 0

    def _verify(self, process: str) -> str | None:
        def goes_on() -> bool:
            return self._is_still(process) and self.verdict == VERIFYING

        return verification_fault(self.service, self.replica, goes_on)

    def _count_bad_start(self) -> None:
        layout, name = self.service.layout, self.service.name
        if not self._may_act():
            return
        self._bad_starts += 1
        if self._bad_starts == BAD_STARTS and caches.set_cache_aside(layout, name, {}):
            self._note("cache dropped", "it is started without its compile cache.")
        if self._bad_starts == 2 * BAD_STARTS:
            caches.settle_cache(layout, name, was_at_fault=False)

    def _gives_up(self) -> bool:
        """A restart does not mend a card, and a reset needs the card free."""
        found, _ = self._cards()
        fault = next((one for faults in found for one in faults if one.is_error), None)
        if not (fault and self._may_act()):
            return False
        detail = f"{fault.cause} {fault.fix}"
        self._save(GIVEN_UP, detail)
        supervisor(self.service.layout).kill_replica(self.service, self.replica)
        supervisor(self.service.layout).stop_replica(self.service, self.replica)
        self._note("given up", detail)
        return True

    def _cards(self) -> tuple[list[list[Fault]], str]:
        """The faults of each of its cards, and all that the vendor's tool has said."""
        cards = self.service.manifest().get("cards")
        if not cards:
            return [], ""
        own = list(map(gpu_of, cards[self.replica]))
        faults, output = examine_cards(watchdog.read_settings(self.service).get("kind", ""), own)
        return [faults.get(card, []) for card in own], output

    def _is_still(self, process: str | None) -> bool:
        is_ours = watchdog.is_watched(self.service) and not self.has_ended
        return is_ours and watchdog.is_running(process)

    def _may_act(self) -> bool:
        layout = self.service.layout
        is_drained = drained(layout).keys() & {self.service.name, WHOLE_HOST}
        return not (is_drained or lock.is_deploying(layout) or any(map(has_job, layout.services())))

    def _is_verified_by_a_job(self) -> bool:
        batch = self.service.layout.service(self.service.name + BATCH_SUFFIX)
        return has_job(self.service) or has_job(batch)

    def _save(self, verdict: str, detail: str | None = None, **changes: Any) -> None:
        changes |= {"verdict": verdict, "detail": detail, "since": time.time()}
        self._unsaved = cast(Verdict, {**self.stored, **changes})
        with suppress(OSError):
            save_verdict(self.service, self.replica, self._unsaved)
            self._unsaved = None

    def _report_end(self, process: str | None, how: str | None) -> None:
        if process and not watchdog.is_of_this_boot(process):
            self._note("rebooted", "the host has rebooted.")
        else:
            self._report("exited", f"it has exited ({how})." if how else "it has exited.", 0)

    def _report(self, event: str, detail: str, pid: int) -> None:
        folder = save_incident(self.service, self.replica, pid, self._cards()[1])
        self._note(event, f"{detail} See {folder}" if folder else detail)

    def _note(self, event: str, detail: str) -> None:
        service, text = self.service, f"replica {self.replica}: {detail}"
        say(f"{service.name} {event}, {text}")
        with suppress(OSError):
            release = link_name(service.current)
            history.note(
                service.layout, service.name, event, release, text, {"operator": "watchdog"}
            )


def say(text: str) -> None:
    with suppress(OSError):
        print(text, flush=True)
