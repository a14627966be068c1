"""Watches one replica, and brings it back into service.

    ok -> hung ------> verifying -> ok
    ok -> (it exits) -> verifying -> failing -> verifying ...

A failed card leads from any of these to "given up", until the card is healthy again. The verdict
is on the disk, so a watchdog that is restarted goes on where it was.
"""

from __future__ import annotations

import asyncio
import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from inferfleet.agent.background.jobs import has_job
from inferfleet.agent.host import history, lock
from inferfleet.agent.process.supervision import supervisor
from inferfleet.agent.process.watchdog import save_verdict
from inferfleet.agent.service.draining import QUIET_MS
from inferfleet.agent.watchdog import cards
from inferfleet.agent.watchdog.crash_loop import CrashLoop
from inferfleet.agent.watchdog.incidents import save_incident
from inferfleet.agent.watchdog.verification import CalledOff, verification_fault
from inferfleet.probe.files import link_name
from inferfleet.probe.host.traffic import requests_of_others
from inferfleet.probe.jobs.progress import is_hung
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.records import RankRecord, Verdict
from inferfleet.probe.service import watchdog
from inferfleet.probe.service.endpoint import endpoints, is_healthy
from inferfleet.probe.service.history import is_drained
from inferfleet.probe.service.supervisors import process_state, uptime
from inferfleet.probe.service.watchdog import FAILING, GIVEN_UP, HUNG, OK, VERIFYING

TICK_SECONDS = 2
# At most, between one answer and the next request.
REST_SECONDS = 10
# The wait before each restart of a streak, and the time in service that ends a streak.
BACKOFF_SECONDS = (0, 10, 30, 120, 600, 1800)
STEADY_SECONDS = 3600
# Between two looks at a card that has failed.
CARD_SECONDS = 60

Watches = dict[tuple[str, int], "ReplicaWatch"]


@dataclass
class ReplicaWatch:
    service: ServiceFolder
    replica: int
    # For a replica that spans hosts: see ranks.py.
    rank: RankRecord | None = None
    has_ended: bool = False
    is_shutting_down: bool = False
    # How long its latest request for a token took, and since when the present one has waited.
    answered_in: float | None = None
    waits_since: float | None = None
    # A verdict that is not on the disk: the gateway has yet to hear of it, or the disk is full.
    _unsaved: Verdict | None = None
    _read: tuple[object, Verdict] = (None, {})
    # When its next request for a token is due.
    _due: float = 0
    # While it is not in service: the supervisor's count of restarts at the last look.
    _starts: int | None = None
    _crash_loop: CrashLoop | None = None

    @property
    def stored(self) -> Verdict:
        """A gateway asks all the time, so the file is read only when it has been replaced."""
        try:
            status = os.stat(self._file)
        except OSError:
            return self._unsaved or {}
        if (stamp := (status.st_ino, status.st_ctime_ns)) != self._read[0]:
            self._read = (stamp, watchdog.read_verdict(self.service, self.replica))
        return self._unsaved or self._read[1]

    @cached_property
    def _file(self) -> str:
        return str(watchdog.verdict_file(self.service, self.replica))

    @property
    def verdict(self) -> str:
        return watchdog.present_verdict(self.stored).get("verdict", OK)

    @property
    def may_have_requests(self) -> bool:
        return not self.has_ended and (self.verdict == OK or not watchdog.is_watched(self.service))

    def keep_watching(self) -> None:
        while not self.has_ended:
            try:
                self.step()
            except CalledOff:
                pass
            except Exception:
                say(traceback.format_exc())
                time.sleep(REST_SECONDS)
            time.sleep(TICK_SECONDS)

    def step(self) -> None:
        if self.verdict == OK and time.monotonic() < self._due:
            return
        if not watchdog.is_watched(self.service):
            self._unsaved = None
            self._begin_afresh()
        elif self.verdict == VERIFYING:
            self._follow_start()
        elif not self._may_act():
            self._begin_afresh()
        elif not self.stored:
            self._adopt()
        elif self.verdict == GIVEN_UP:
            self._await_cards()
        elif self.verdict != OK:
            self._recover()
        else:
            self._examine()

    @property
    def _timeout(self) -> float:
        return watchdog.read_settings(self.service).get("timeout") or REST_SECONDS

    @property
    def _ready_timeout(self) -> float:
        return watchdog.passed_proof(self.service).get("ready_timeout", 3600)

    def _adopt(self) -> None:
        """It was verified before it had a watchdog, unless it is starting."""
        pid = process_state(self.service, self.replica).pid
        if process := watchdog.process_name(pid):
            is_old = (uptime(pid) or 0) > self._ready_timeout
            is_up = is_old or is_healthy(endpoints(self.service)[self.replica])
            self._save(OK if is_up else VERIFYING, process=process)
        else:
            time.sleep(REST_SECONDS)

    def _examine(self) -> None:
        stored, began = self.stored, time.monotonic()
        self.waits_since = began
        try:
            hangs = self._is_hung(self._timeout, awaits_answer=True)
        finally:
            self.waits_since = None
            self._begin_afresh()
        if not hangs:
            self.answered_in = time.monotonic() - began
            return
        self._unsaved, detail = {**stored, "verdict": HUNG}, f"no progress for {self._timeout:g} s."
        if self.service.manifest().get("gateway"):
            time.sleep(2 * watchdog.GATEWAY_POLL_MS / 1000)
        is_first = time.time() - stored.get("since", 0) > STEADY_SECONDS
        streak = 0 if is_first else stored.get("streak", 0)
        self._save(HUNG, detail, hangs=stored.get("hangs", 0) + 1, streak=streak)
        self._report("hung", detail, watchdog.pid_of(stored["process"] or "0"))
        if not (streak or self._gives_up()):
            self._restart()

    def _is_hung(self, timeout: float, awaits_answer: bool = False) -> bool:
        process = self.stored.get("process")

        def goes_on() -> bool:
            return self._is_worth_waiting_for(process) and self._may_act()

        hangs = asyncio.run(is_hung(self.service, self.replica, timeout, goes_on, awaits_answer))
        if not goes_on():
            raise CalledOff
        return hangs

    def _recover(self) -> None:
        """After its wait, for a replica that was hung or has failed its verification."""
        stored = self.stored
        streak = stored.get("streak", 0)
        wait = BACKOFF_SECONDS[min(streak, len(BACKOFF_SECONDS) - 1)]
        if time.time() - stored["since"] < wait or self._gives_up():
            return
        if stored["verdict"] == HUNG:
            may_be_well = not self._is_hung(min(REST_SECONDS, self._timeout))
        else:
            # Without a gateway it has clients, whose load may be why it failed.
            port = endpoints(self.service)[self.replica].port
            has_clients = requests_of_others([port], QUIET_MS)
            may_be_well = bool(has_clients) and not self._is_hung(self._timeout)
        if may_be_well:
            self._save(VERIFYING, stored.get("detail"), streak=streak + 1)
        else:
            self._restart()

    def _restart(self) -> None:
        if self._is_still(self.stored["process"]) and self._may_act():
            self._kill()

    def _kill(self) -> None:
        stored = self.stored
        restarts, streak = stored.get("restarts", 0) + 1, stored.get("streak", 0) + 1
        self._save(stored["verdict"], stored.get("detail"), restarts=restarts, streak=streak)
        supervisor(self.service.layout).kill_replica(self.service, self.replica)
        self._note("restarted", f"restart {restarts} by the watchdog.")

    def _follow_start(self) -> None:
        """Verify the process that the supervisor has started, once there is one."""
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
                self._count_failure()
        if process:
            self._conclude(self._fault_of(process), state.pid)

    def _fault_of(self, process: str) -> str | None:
        """A second try costs less than a start, unless the first has waited for as long as one."""

        def goes_on() -> bool:
            return self._is_worth_waiting_for(process) and self.verdict == VERIFYING

        end = time.monotonic() + self._ready_timeout
        fault = self._verification_fault(goes_on)
        return self._verification_fault(goes_on) if fault and time.monotonic() < end else fault

    def _verification_fault(self, goes_on: Callable[[], bool]) -> str | None:
        return verification_fault(self.service, self.replica, goes_on)

    def _conclude(self, fault: str | None, pid: int) -> None:
        self._save(FAILING if fault else OK, fault)
        if fault:
            self._report("failed", fault, pid)
            self._count_failure()
            return
        if self._crash_loop:
            self._crash_loop.end()
        self._begin_afresh()
        self._note("passed", "checked, warmed up and in service again.")

    def _begin_afresh(self) -> None:
        self._due = time.monotonic() + min(REST_SECONDS, self._timeout / 2) - TICK_SECONDS / 2
        self.answered_in = self._starts = self._crash_loop = None

    def _count_failure(self) -> None:
        self._crash_loop = self._crash_loop or CrashLoop(self.service)
        if self._may_act() and self._crash_loop.add_failure(patience=2 * self._timeout):
            self._note("cache dropped", "it is started without its compile cache.")

    def _gives_up(self) -> bool:
        """A restart does not mend a card, and a reset needs the card free."""
        fault = cards.examine(self.service, self.replica).fault
        if not (fault and self._may_act()):
            return False
        self._save(GIVEN_UP, fault)
        supervisor(self.service.layout).kill_replica(self.service, self.replica)
        supervisor(self.service.layout).stop_replica(self.service, self.replica)
        self._note("given up", fault)
        return True

    def _await_cards(self) -> None:
        """A card may be reset, and after a boot a Gaudi takes a while to show."""
        if process_state(self.service, self.replica).running:
            self._save(VERIFYING, process=None)
        elif not cards.examine(self.service, self.replica).is_healthy:
            time.sleep(min(CARD_SECONDS, self._timeout))
        elif self._may_act() and self.verdict == GIVEN_UP:
            supervisor(self.service.layout).start_replica(self.service, self.replica)
            self._save(VERIFYING, process=None)
            self._note("restarted", "its cards are healthy again.")

    def _is_worth_waiting_for(self, process: str | None) -> bool:
        return self._is_still(process)

    def _is_still(self, process: str | None) -> bool:
        is_ours = watchdog.is_watched(self.service) and not self.has_ended
        return is_ours and watchdog.is_running(process)

    def _may_act(self) -> bool:
        layout = self.service.layout
        return not (
            is_drained(self.service)
            or lock.is_deploying(layout)
            or any(map(has_job, layout.services()))
        )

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
        folder = save_incident(
            self.service, self.replica, pid, cards.examine(self.service, self.replica).output
        )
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
