"""What a load client costs the host that it shares with the engine: ours, and three others.

Run it on Linux from the project's folder: python -m benchmarks.client_cost. It installs the others.
CPU time is the kernel's count for a client's whole process tree: a long run less a short one, so
that starting Python, torch and a tokenizer is held against nobody.
"""

import argparse
import ctypes
import os
import resource
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.clients import CLIENTS, ENV, PackageChanges, ours
from benchmarks.distribution import MB, peaks
from tests.support import timed_server

LEAST_RATIO, STREAMS, REQUESTS, MOST_MEGABYTES = 2, 4096, 100_000, 500
# The gap between chunks, the streams, a reply's tokens, and the requests of the long run.
PACES = {"paced": (0.02, 128, 256, 896), "unpaced": (0, 16, 500, 2016)}

_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    megabytes: float
    most_streams: int


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(argv: list[str], server: timed_server.Running, requests: int) -> Cost:
    before, memory = cpu_of_children(), 0
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        process = subprocess.Popen(
            argv, cwd=folder, env=ENV, stdout=log, stderr=log, start_new_session=True
        )
        while process.poll() is None:
            memory = max(memory, sum(peaks(process.pid)))
            time.sleep(0.1)
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-process.pid, 0)
        seen = server.seen()
        if process.returncode or seen["finished"] < requests:
            log.seek(0)
            raise SystemExit(f"{argv[0]} finished {seen['finished']} requests:\n{log.read()}")
    return Cost(cpu_of_children() - before, memory / MB, seen["peak"])


def chunks_per_cpu_second(gap: float, streams: int, tokens: int, requests: int) -> dict[str, float]:
    """Ours and the best of the others take three turns each, and get their median."""
    with timed_server.running(gap=gap, keeps_requests=False) as server:
        long = PackageChanges(server.url, "timed", 32, tokens, streams, requests)
        short = replace(long, requests=streams)

        def cpu_seconds(name: str, order: PackageChanges) -> float:
            return measure(CLIENTS[name](order), server, order.requests).cpu_seconds

        def rate(name: str) -> float:
            seconds = cpu_seconds(name, long) - cpu_seconds(name, short)
            return (requests - streams) * tokens / seconds

        rates = {name: [rate(name)] for name in CLIENTS}
        own, *others = rates
        for name in [own, max(others, key=rates.__getitem__)] * 2:
            rates[name].append(rate(name))
    return {name: statistics.median(found) for name, found in rates.items()}


def fill_caches() -> None:
    """Or a first run's download and compiling would be held against its client."""
    with timed_server.running() as server:
        for client in CLIENTS.values():
            measure(client(PackageChanges(server.url, "timed", 32, 8, 1, 2)), server, 2)


def compare() -> list[str]:
    """Returns the targets that were missed."""
    fill_caches()
    missed = []
    for pace, settings in PACES.items():
        rates = chunks_per_cpu_second(*settings)
        own, *others = rates.values()
        print(f"{pace + ' streams':20}{'chunks/CPU-s':>14}{'ours is':>10}")
        for name, rate in rates.items():
            print(f"  {name:18}{rate:14,.0f}{own / rate:9.1f}x", flush=True)
        missed += [f"{LEAST_RATIO} times the best, {pace}"] * (own < LEAST_RATIO * max(others))
    return missed


def stretch() -> list[str]:
    with timed_server.running(gap=0.25, keeps_requests=False) as server:
        order = PackageChanges(server.url, "timed", 128, 64, STREAMS, 2 * STREAMS)
        wide = measure(ours(order), server, order.requests)
    print(f"{wide.most_streams:,} streams open at the server, in {wide.megabytes:.0f} MB")
    with timed_server.running(keeps_requests=False) as server:
        long = measure(
            ours(PackageChanges(server.url, "timed", 128, 128, 64, REQUESTS)), server, REQUESTS
        )
    print(f"{REQUESTS:,} requests of 128 tokens, with their report, in {long.megabytes:.0f} MB")
    missed = [f"{STREAMS} streams"] * (wide.most_streams < STREAMS)
    return missed + [f"under {MOST_MEGABYTES} MB"] * (long.megabytes >= MOST_MEGABYTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="only what needs no other client")
    options = parser.parse_args()
    # So that a worker which outlives its client is still counted.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if missed := stretch() + ([] if options.alone else compare()):
        raise SystemExit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
