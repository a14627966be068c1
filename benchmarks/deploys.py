"""Times one job in Ansible, Mitogen and stock pyinfra beside `serve`, on the same lab hosts.

Run it as root from the project's folder: python -m benchmarks.deploys. The contenders take turns,
and each figure is the median of the rounds. docs/reference/speed.md says what the job is.
"""

import argparse
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.deployers import (
    ONE_WAVE,
    Ansible,
    Deployer,
    Floor,
    Mitogen,
    Ours,
    Stock,
    hardware,
    prepare,
)
from tests.lab.observe import ssh_commands
from tests.support import delay, lab

# The least that each one's time may be, in ours.
NO_OP_TARGETS = {"floor": 0.5, "stock": 3, "mitogen": 7, "ansible": 20}
CHANGE_TARGETS = {"stock": 2}
MOST_COMMANDS, MOST_SECONDS_OUT = 2, 1
MODELS = "/opt/inferfleet/models"

Times = dict[str, list[float]]


def no_ops(deployers: Sequence[Deployer], note: str, rounds: int) -> Times:
    starts = [deployer.starts() for deployer in deployers]
    times: Times = {deployer.service: [] for deployer in deployers}
    for deployer in [*deployers] * rounds:
        times[deployer.service].append(deployer.deploy(note))
    if starts != [deployer.starts() for deployer in deployers]:
        raise SystemExit("a no-op has restarted an engine")
    return times


def changes(deployers: Sequence[Deployer], rounds: int) -> Times:
    times: Times = {deployer.service: [] for deployer in deployers} | {"ours, whole": []}
    for number in range(rounds):
        for deployer in deployers:
            seconds = deployer.deploy(f"change{number}")
            if isinstance(deployer, Ours):
                times["ours, whole"].append(seconds)
                seconds -= measuring(deployer.controller.record())
            times[deployer.service].append(seconds)
    return times


def measuring(record: Mapping[str, Any]) -> float:
    """The warm-up and benchmark of the average host."""
    spent = [host["seconds"] for host in record["hosts"].values()]
    return float(sum(one["warm up"] + one["benchmark"] for one in spent) / len(spent))


def outages(ours: Ours) -> list[float]:
    record = ours.controller.record()["hosts"].values()
    return [host["services"]["llm"]["out_of_service"]["until_ready"] for host in record]


def longest_refusal(ours: Ours, note: str) -> float:
    """For how long the first host's port is closed during a change, as seen from here."""
    longest, last_open = 0.0, time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        deploy = pool.submit(ours.deploy, note)
        while not deploy.done():
            with socket.socket() as probe:
                if not probe.connect_ex((ours.hosts[0].address, ours.port)):
                    longest = max(longest, time.monotonic() - last_open)
                    last_open = time.monotonic()
            time.sleep(0.02)
        deploy.result()
    return longest


def add_model(ours: Ours, gigabytes: int, note: str) -> None:
    """One host gets it from `serve`. The others get sparse copies of that, to spare the disk."""
    controller, (first, *others) = ours.controller, ours.hosts
    os.truncate(controller.folder / "model/weights.bin", gigabytes * 10**9)
    controller.finish(controller.start([*ours.argv(note), f"--limit={first.address}"]))
    (weights,) = (p for p in first.path(MODELS).glob("*/weights.bin") if p.stat().st_size > 10**8)
    subprocess.run(["fallocate", "--dig-holes", weights], check=True)
    for host in others:
        subprocess.run(["cp", "-a", weights.parent, host.path(MODELS)], check=True)
    ours.deploy(note)


def show(title: str, times: Times, targets: Mapping[str, float]) -> list[str]:
    """Return the targets that are missed."""
    print(f"\n{title:28}{'seconds':>9}{'range':>16}{'x ours':>9}{'target':>9}")
    ratios = {name: median(seconds) / median(times["ours"]) for name, seconds in times.items()}
    for name, seconds in times.items():
        extent = f"{min(seconds):.2f}-{max(seconds):.2f}"
        figures = f"{median(seconds):9.2f}{extent:>16}{ratios[name]:9.2f}"
        print(f"{name:28}{figures}{targets.get(name, ''):>9}", flush=True)
    return [f"{title}: {name}" for name in times if ratios[name] < targets.get(name, 0)]


def compare(hosts: Sequence[lab.LabHost], folder: Path, rounds: int, gigabytes: int) -> list[str]:
    controller = prepare(folder, hosts)
    ours, floor = Ours(controller, hosts, "ours", 8000), Floor(controller, hosts, "floor", 0)
    kinds = enumerate((Stock, Mitogen, Ansible), 8001)
    peers = [kind(controller, hosts, kind.__name__.lower(), port) for port, kind in kinds]
    for deployer in (ours, *peers):
        deployer.deploy("first")
    small = no_ops([one for peer in peers for one in (floor, ours, peer)], "first", rounds)
    missed = show("no-op", small, NO_OP_TARGETS)

    before = [ssh_commands(host) for host in hosts]
    ours.deploy("first")
    commands = max(ssh_commands(host) - count for host, count in zip(hosts, before, strict=True))
    print(f"SSH commands for each host, by sshd's log: {commands}")
    missed += ["SSH commands"] * (commands > MOST_COMMANDS)

    if gigabytes:
        add_model(ours, gigabytes, "first")
        # The peers' job has no model, so their times stand.
        times = small | no_ops([floor, ours], "first", 3 * rounds)
        missed += show(f"no-op, {gigabytes} GB model", times, NO_OP_TARGETS)

    missed += show("one setting, one wave", changes([ours, peers[0]], rounds), CHANGE_TARGETS)
    print(f"Seconds out of service until ready, all at once: {max(outages(ours)):.2f} at most")
    ours.rollout = ONE_WAVE | {"wave": 1}
    closed = longest_refusal(ours, "last")
    alone = outages(ours)
    print(f"One at a time: {median(alone):.2f}, and {max(alone):.2f} at most")
    print(f"The first host's port was closed for {closed:.2f}")
    return missed + ["time out of service"] * (max(alone) >= MOST_SECONDS_OUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=int, default=5, help="of the large model; 0 for none")
    parser.add_argument("--delay", type=int, default=0, help="ms that are added to a round trip")
    options = parser.parse_args()
    if obstacle := lab.obstacle() or (options.delay and delay.obstacle()):
        raise SystemExit(obstacle)
    with (
        lab.running(options.hosts) as hosts,
        delay.added(hosts, options.delay) if options.delay else nullcontext(),
        tempfile.TemporaryDirectory() as folder,
    ):
        trip = delay.round_trip(hosts[0]) * 1000
        print(f"{len(hosts)} hosts and their controller on {hardware()}; round trip {trip:.1f} ms")
        missed = compare(hosts, Path(folder), options.rounds, options.gigabytes)
    # The targets are for a near network.
    if missed and not options.delay:
        raise SystemExit("missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
