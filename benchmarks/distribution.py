"""Sends one model to hosts without internet, with inferfleet and with pyinfra's files.put.

Run it as root from the project's folder: python -m benchmarks.distribution. It needs the lab.
The kernel counts the controller's bytes and memory; what inferfleet says of itself is not used.
"""

import argparse
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from tests.support import lab
from tests.support.controller import Controller

MB = 10**6
FILES = 4
MOST_COPIES, MOST_MEGABYTES = 2, 300

OURS = """
from inferfleet import steps

plan = steps.survey()
steps.check(plan)
steps.fetch_models(plan)
"""
PEERS = """
from pathlib import Path
from pyinfra.operations import files

for path in sorted(Path("model").iterdir()):
    files.put(src=str(path), dest=f"/var/tmp/model/{path.name}")
"""
CONTENDERS = {
    "inferfleet": (OURS, "/opt/inferfleet/models/*"),
    "files.put": (PEERS, "/var/tmp/model"),
}


@dataclass(frozen=True)
class Cost:
    copies: float
    megabytes: float
    seconds: float


def write_model(folder: Path, megabytes: int) -> list[str]:
    """Random, so that nothing can compress it. Returns the files' hashes."""
    (folder / "weights.bin").unlink()
    digests = []
    for number in range(FILES):
        content = os.urandom(megabytes * MB // FILES)
        (folder / f"shard-{number}.bin").write_bytes(content)
        digests.append(hashlib.sha256(content).hexdigest())
    return digests


def peaks(pid: int) -> Iterator[int]:
    """The most memory that a process has had, and the same for all that descend from it."""
    with suppress(OSError, IndexError):
        yield int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from peaks(int(child))


def measure(controller: Controller, playbook: str, megabytes: int) -> Cost:
    (controller.folder / "send.py").write_text(playbook)
    sent, start, memory = lab.bytes_sent(), time.monotonic(), 0
    process = controller.start(controller.playbook_argv("send.py", "-y"))
    while process.poll() is None:
        memory = max(memory, sum(peaks(process.pid)))
        time.sleep(0.05)
    seconds = time.monotonic() - start
    controller.finish(process)
    return Cost((lab.bytes_sent() - sent) / MB / megabytes, memory / MB, seconds)


def compare(hosts: Sequence[lab.LabHost], folder: Path, megabytes: int) -> dict[str, Cost]:
    ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
    controller = Controller(folder, [host.address for host in hosts], ssh)
    controller.write()
    digests, costs = write_model(folder / "model", megabytes), {}
    for name, (playbook, place) in CONTENDERS.items():
        costs[name] = measure(controller, playbook, megabytes)
        for host in hosts:
            if host.run(f"sha256sum {place}/*.bin; rm -r {place}").split()[::2] != digests:
                raise SystemExit(f"{name} left other files on {host.address}")
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    if obstacle := lab.obstacle():
        raise SystemExit(obstacle)
    with lab.running(options.hosts) as hosts, tempfile.TemporaryDirectory() as folder:
        costs = compare(hosts, Path(folder), options.megabytes)
    ours, peers = costs.values()
    costs["ratio"] = Cost(*(a / b for a, b in zip(astuple(ours), astuple(peers), strict=True)))
    print(f"{'':12}{'copies sent':>12}{'peak MB':>12}{'seconds':>12}")
    for name, cost in costs.items():
        print(f"{name:12}" + "".join(f"{figure:12.2f}" for figure in astuple(cost)))
    if ours.copies > MOST_COPIES or ours.megabytes > MOST_MEGABYTES:
        raise SystemExit(f"the target is at most {MOST_COPIES} copies and {MOST_MEGABYTES} MB")


if __name__ == "__main__":
    main()
