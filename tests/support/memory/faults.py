"""Breaks a rollout over two replicas of two hosts, as tests/support/faults.py does in the lab."""

import itertools
import random
from dataclasses import dataclass

from tests.support.faults import SEED

# The requests that both ranks get, as far as the checkpoint's end. Then those of a revert.
FORWARD = ("lock", "open_checkpoint", "await_requests", "stop", "switch", "set_proof")
FORWARD += ("close_checkpoint",)
BACKWARD = ("go_back", "start_again")
OF_A_HEAD, OF_A_WORKER = ("ready", "warm_up", "benchmark"), ("rank_state",)
FAULTS = ("kill", "reboot", "reboot its partner", "kill and reboot", "kill and reboot all", "lose")


@dataclass(frozen=True)
class Case:
    fault: str
    step: str
    host: int
    # Whether the release fails on the last worker, so that all must go back.
    is_bad: bool
    rerun: str

    def __str__(self):
        kind = "bad" if self.is_bad else "good"
        return f"{self.fault} at {self.step} on {self.host + 1}, {kind}, then {self.rerun}"


def cases():
    chance, found = random.Random(SEED), []
    for host, fault in itertools.product(range(4), FAULTS):
        for step in (*FORWARD, *(OF_A_WORKER if host % 2 else OF_A_HEAD), *BACKWARD):
            is_reached = host < 2 or step not in OF_A_HEAD
            is_bad = step in BACKWARD or (is_reached and chance.random() < 0.3)
            rerun = "rollback" if "kill" in fault and chance.random() < 0.3 else "serve"
            found.append(Case(fault, step, host, is_bad, rerun))
    return found


def survive(fleet, case):
    host = fleet.hosts[case.host]
    rebooted = {
        "reboot": [host],
        "reboot its partner": [fleet.hosts[case.host ^ 1]],
        "kill and reboot": [host],
        "kill and reboot all": fleet.hosts,
    }

    def strike():
        if "kill" in case.fault:
            fleet.kill()
        for one in rebooted.get(case.fault, ()):
            one.reboot()
        if case.fault == "lose":
            host.vanish()

    fleet.span("new", **({"exits_at_start": 1, "only_on": "node4"} if case.is_bad else {}))
    fleet.at(case.step, strike, on=host.name)
    fleet.serve(status=None)
    host.is_reachable = True
    for one, is_admitted in zip(fleet.hosts, fleet.admitted(), strict=True):
        assert one.is_proved() or not is_admitted

    if case.rerun == "rollback":
        fleet.rollback(status=None)
    fleet.serve(status=int(case.is_bad))

    assert fleet.running() == ["old" if case.is_bad else "new"] * 4
    assert fleet.admitted() == [True, False] * 2
    for one in fleet.hosts:
        assert one.is_proved()
        assert [rank.is_live for rank in one.engine().partners] == [True, True]
    assert all(len(notes) == 1 for notes in fleet.joined)
    assert ("node3", "new") not in fleet.served or not case.is_bad
