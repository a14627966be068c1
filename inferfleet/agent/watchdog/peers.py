"""Follows the other ranks of a replica that spans hosts, and finds out when one has ended.

A worker's process joins the first process of the head that it sees. The head counts only the
workers that have joined its own process. So a restart spreads to each rank once, and then ends.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, field

from inferfleet.agent.host.system import write_json
from inferfleet.probe.files import read_json
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.records import RankRecord
from inferfleet.probe.service.ranks import rank_report
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import OK, WATCHDOG_FORMAT, is_running, process_name


@dataclass
class Membership:
    """What one process of this host's rank knows of the others."""

    process: str | None = None
    # By host: the process there with which it forms a replica.
    joined: dict[str, str] = field(default_factory=dict)
    # Why it can never serve again.
    loss: str | None = None
    # With this very process as its worker.
    has_head_passed: bool = False
    is_stopped: bool = False


@dataclass
class Peers:
    service: ServiceFolder
    rank: RankRecord
    _own: Membership = field(default_factory=Membership)
    _changing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def followed(self) -> range:
        """The head follows every worker, and a worker follows the head."""
        return range(1) if self.rank["index"] else range(1, len(self.rank["hosts"]))

    @property
    def own(self) -> Membership:
        """It is on the disk too, so a watchdog that is restarted still knows."""
        with self._changing:
            if not is_running(self._own.process):
                state, stored = process_state(self.service, 0), read_json(self.service.peers_file)
                process = process_name(state.pid) if state.running else None
                is_same = process and stored.get("process") == process
                self._own = Membership(process, stored.get("joined", {}) if is_same else {})
                self._own.is_stopped = not state.enabled
            return self._own

    @property
    def latest(self) -> Membership:
        """As `own` last was. That asks the supervisor for as long as no process runs."""
        return self._own

    def look_at(self, index: int) -> None:
        """A host that does not answer tells nothing. If it is dead, the head is found hung."""
        own, host = self.own, self.rank["hosts"][index]
        if not (own.process and (said := rank_report(self.service, self.rank["addresses"][index]))):
            return
        is_counted = said["joined"].get(self.rank["hosts"][self.rank["index"]]) == own.process
        if host not in own.joined and said["process"] and (index == 0 or is_counted):
            self._join(own, host, said["process"])
        if own.joined.get(host) not in (None, said["process"]):
            own.loss = f"rank {index}, on {host}, has ended."
        own.has_head_passed = index == 0 and is_counted and said["verdict"] == OK

    def _join(self, own: Membership, host: str, process: str) -> None:
        with self._changing, suppress(OSError):
            own.joined[host] = process
            record = {"format": WATCHDOG_FORMAT, "process": own.process, "joined": own.joined}
            write_json(self.service.peers_file, record)
