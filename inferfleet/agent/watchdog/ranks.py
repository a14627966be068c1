"""Watches one rank of a replica that spans hosts. A rank that restarts alone never rejoins.

Each watchdog kills only its own rank, when a rank that it has joined has ended. So no host takes
an order from another. The head alone is asked for tokens, and verified.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inferfleet.agent.watchdog.peers import Peers
from inferfleet.agent.watchdog.replica import REST_SECONDS, TICK_SECONDS, ReplicaWatch, say
from inferfleet.agent.watchdog.verification import CalledOff
from inferfleet.probe.devices.cards import CardMeter
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.records import is_worker
from inferfleet.probe.service import watchdog
from inferfleet.probe.service.ranks import RankReport
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import FAILING, OK

POLL_SECONDS = 0.5


def watch_of(service: ServiceFolder, replica: int) -> ReplicaWatch:
    manifest = service.manifest()
    kind = WorkerWatch if is_worker(manifest) else RankWatch if "rank" in manifest else ReplicaWatch
    return kind(service, replica, rank=manifest.get("rank"))


@dataclass
class RankWatch(ReplicaWatch):
    @cached_property
    def peers(self) -> Peers:
        assert self.rank
        return Peers(self.service, self.rank)

    @property
    def may_have_requests(self) -> bool:
        is_broken = self.peers.latest.loss and watchdog.is_watched(self.service)
        return super().may_have_requests and not is_broken

    def report(self) -> RankReport:
        """At a shutdown its process counts as ended, so the head leaves the gateway at once."""
        own = self.peers.own
        process = None if self.is_shutting_down else own.process
        return RankReport(process=process, joined={**own.joined}, verdict=self.verdict)

    def read_cards(self) -> dict[str, Any]:
        meter = watchdog.read_settings(self.service).get("meter")
        readings = CardMeter(**meter).sample() if meter else {}
        own = (str(card) for cards in self.service.manifest().get("cards", []) for card in cards)
        return {card: readings.get(card, {}) for card in own}

    def keep_watching(self) -> None:
        for index in self.peers.followed:
            threading.Thread(target=self._follow, args=(index,), daemon=True).start()
        super().keep_watching()

    def step(self) -> None:
        own = self.peers.own
        if not (own.process and own.loss and watchdog.is_watched(self.service)):
            super().step()
        elif self._is_to_run():
            # Also during a deploy or another service's job, since this rank can serve nobody.
            self._save(FAILING, own.loss, process=own.process)
            self._report("lost a rank", own.loss, watchdog.pid_of(own.process))
            if self._is_still(own.process):
                self._kill()

    def _is_to_run(self) -> bool:
        """False once inferfleet has begun to stop it, which is why the other rank has ended."""
        if self.service.layout.supervisor == "systemd":
            return process_state(self.service, self.replica).enabled
        return self.service.enabled_file.exists()

    def _follow(self, index: int) -> None:
        while not self.has_ended:
            try:
                self.peers.look_at(index)
            except Exception:
                say(traceback.format_exc())
                time.sleep(REST_SECONDS)
            time.sleep(TICK_SECONDS if self.peers.latest.is_stopped else POLL_SECONDS)

    def _is_worth_waiting_for(self, process: str | None) -> bool:
        return super()._is_worth_waiting_for(process) and not self.peers.own.loss


class WorkerWatch(RankWatch):
    def _adopt(self) -> None:
        if process := self.peers.own.process:
            self._save(OK, process=process)

    def _examine(self) -> None:
        self._begin_afresh()

    def _recover(self) -> None:
        self._restart()

    def _verification_fault(self, goes_on: Callable[[], bool]) -> None:
        """It has passed when its head has."""
        while not self.peers.own.has_head_passed:
            time.sleep(POLL_SECONDS)
            if not goes_on():
                raise CalledOff
