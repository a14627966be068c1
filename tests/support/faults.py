"""Breaks a rollout at a chosen phase, runs it once more, and holds the fleet to its promises.

With -vvv the controller names each request that it makes of a host, which tells the phase.
"""

import itertools
import json
import random
import signal
import threading
import time
from dataclasses import dataclass

from tests.support.disks import freeze, send
from tests.support.lab import wait_until
from tests.support.pool import SERVICE

SEED = 20261225
# Each phase begins with a request to the host: its verb or its job, and which one of them it is.
FORWARD = {
    "stage": ("put_release", 1),
    "lock": ("survey_services", 1),
    "checkpoint": ("open_checkpoint", 1),
    "drain": ("await_requests", 1),
    "stop": ("halt", 1),
    "start": ("switch", 1),
    "wait": ("ready", 1),
    "check": ("sample", 1),
    "warm up": ("warm_up", 1),
    "measure": ("benchmark", 1),
    "store the proof": ("set_proof", 2),
    "admit": ("survey_services", 2),
    "close": ("close_checkpoint", 1),
}
# These come only when the last host fails its gate.
BACKWARD = {
    "stop again": ("halt", 2),
    "put back": ("go_back", 1),
    "verify": ("start_again", 1),
    "readmit": ("set_proof", 3),
}
# The run has ended, and has reported success.
SUCCESS = "success"
DISK_FAULTS = ("power cut", "full disk")


@dataclass(frozen=True)
class Case:
    fault: str
    phase: str
    host: int
    # Whether the release fails its gate on the last host, so that all must go back.
    is_bad: bool
    delay: float

    def __str__(self):
        return (
            f"{self.fault} at {self.phase} on {self.host + 1}, {'bad' if self.is_bad else 'good'}"
        )


def cases():
    """Each of three faults at every phase, and three rarer ones at some. Then those of a disk."""
    chance = random.Random(SEED)
    pairs = [*itertools.product(("kill", "cut", "reboot"), [*FORWARD, *BACKWARD])]
    for fault in ("freeze", "reboot the gateway", "kill and reboot"):
        pairs += [(fault, phase) for phase in chance.sample([*FORWARD, *BACKWARD], 3)]
    pairs += itertools.product(DISK_FAULTS, [*FORWARD, *BACKWARD, SUCCESS])
    pairs += itertools.product(("power cut of the gateway",), ("drain", "admit", SUCCESS))
    return [
        Case(
            fault,
            phase,
            chance.randrange(3),
            phase in BACKWARD or (phase != SUCCESS and chance.random() < 0.3),
            chance.random() / 20,
        )
        for fault, phase in pairs
    ]


def rank_cases():
    """For two replicas of two hosts. Each phase is the head's, and either rank is struck."""
    chance = random.Random(SEED)
    faults = ("kill", "cut", "reboot", "kill and reboot")
    # Only the first replica stores a proof of the bad release, which that phase counts.
    hosts = dict.fromkeys([*FORWARD, *BACKWARD], 4) | {"readmit": 2}
    return [
        Case(fault, phase, chance.randrange(hosts[phase]), phase in BACKWARD, chance.random() / 20)
        for phase in hosts
        for fault in chance.sample(faults, 2)
    ]


def survive(pool, case, disks=None):
    """`disks` has the disk of each host, for the faults that need one."""
    old, new = pool.running()[0], f"release-{time.monotonic_ns()}"
    faults = {"garble": True, "only_on": pool.hosts[3].name} if case.is_bad else {}
    pool.release(new, rollout={"wave": 2}, **faults)
    first = pool.start(pool.playbook_argv("serve", "-y", "-vvv"))
    head = pool.hosts[case.host - case.host % pool.per_replica]
    output = read_until_phase(first, head.address, case.phase, pool.per_replica > 1)
    reader = threading.Thread(target=lambda: output.extend(first.stderr))
    reader.start()
    victim = pool.gateway if "gateway" in case.fault else pool.hosts[case.host]
    disk = (disks or {}).get(victim)
    try:
        time.sleep(case.delay)
        _strike(case.fault, first, victim, disk)
        if case.fault != "freeze":
            first.wait(timeout=300)
        _await_fleet(pool)
        if first.returncode == 0:
            if pool.per_replica > 1:
                # After a reboot as the run ended, the watchdogs restart the other rank.
                wait_until(lambda: pool.is_verified(victim))
            _assert_done(pool, new)
        if case.fault == "full disk":
            assert None not in pool.running()
            assert "STUCK" not in "".join(output)
            disk.make_room()
        for is_admitted, is_proved in zip(pool.admitted(), pool.proved(), strict=True):
            assert is_proved or not is_admitted

        pool.serve(status=int(case.is_bad))

        pool.assert_whole(old if case.is_bad else new)
        if case.fault == "freeze":
            first.send_signal(signal.SIGCONT)
            # It may have had nothing left to do.
            assert first.wait(timeout=300) in ((1,) if case.is_bad else (0, 1))
            pool.assert_whole(old if case.is_bad else new)
    finally:
        first.kill()
        if disk:
            disk.make_room()
        reader.join()
        first.communicate()
        print(*(line for line in output if ">>>" not in line), sep="")
    assert "Traceback" not in "".join(output)
    return first.returncode


def read_until_phase(process, address, phase, is_a_rank=False):
    if phase == SUCCESS:
        output = list(process.stderr)
        assert process.wait() == 0, "".join(output)
        return output
    verb, count = {**FORWARD, **BACKWARD}[phase]
    verb = "stop" if is_a_rank and verb == "halt" else verb
    output = []
    for line in process.stderr:
        output.append(line)
        endings = (f"inferfleet agent: {verb}\n", f"inferfleet job: {verb}\n")
        count -= f"[{address}]" in line and line.endswith(endings)
        if not count:
            return output
    raise AssertionError(f"the run never came to {phase}:\n{''.join(output)}")


def _strike(fault, controller, host, disk):
    if fault in ("kill", "kill and reboot"):
        controller.kill()
    if fault in ("reboot", "kill and reboot", "reboot the gateway"):
        host.crash()
        # So that whoever looks next does not find it as it was.
        time.sleep(1)
    if fault.startswith("power cut"):
        init, *others = freeze(host.processes)
        disk.lose_unwritten()
        send(others, signal.SIGKILL)
        host.crash()
        send([init], signal.SIGCONT)
        wait_until(lambda: init not in host.processes())
    if fault == "full disk":
        disk.fill()
    if fault == "cut":
        host.cut_link(seconds=3)
    if fault == "freeze":
        # To the hosts this is a link that has gone silent: nothing tells them that it has ended.
        controller.send_signal(signal.SIGSTOP)


def _assert_done(pool, note):
    """With no checkpoint open, no later failure can lead back to before this rollout."""
    pool.assert_whole(note)
    for host, is_head in zip(pool.hosts, pool.heads, strict=True):
        folder = host.path(SERVICE)
        assert not (folder / "checkpoints/open").exists()
        key = json.loads((folder / "state.json").read_text())["proof"]
        assert not is_head or (folder / "proofs" / key / "requests-0.jsonl").stat().st_size


def _await_fleet(pool):
    for host in (*pool.hosts, pool.gateway):
        host.await_boot()
