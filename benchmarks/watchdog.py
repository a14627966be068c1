"""What the watchdog costs while idle, and how soon it brings a frozen engine back.

Run it as root from the project's folder: python -m benchmarks.watchdog idle llamacpp vllm.
`idle` needs the lab. The kernel counts the CPU time and the memory.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.false_alarms import service_of
from tests.local.conftest import LocalController
from tests.support import hangs, lab
from tests.support.controller import Controller

MOST_SHARE, MOST_MEGABYTES = 0.01, 30
IDLE_SECONDS = 120
TIMEOUT, SLACK_SECONDS = 30, 30
# The process that is frozen. vLLM's health route goes on answering.
WORKERS = {"llamacpp": "llama-server", "vllm": "VLLM::Worker"}


def usage(host: lab.LabHost, pattern: str) -> tuple[float, float]:
    """A process's CPU seconds, with its children's, and its resident megabytes."""
    pid = host.run(f"pgrep --newest -f '{pattern}'")
    fields = host.run(f"cat /proc/{pid}/stat").rpartition(")")[2].split()
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def idle(folder: Path) -> bool:
    with lab.running(3) as (plain, full, gateway):
        for host, user, settings in (
            (plain, "guest", {}),
            (full, "ops", {"replicas": 8, "gateway": gateway.address, "port": 8000}),
        ):
            (folder / user).mkdir()
            ssh = {"user": user, "key": str(lab.KEY), "known_hosts": "known_hosts"}
            controller = Controller(folder / user, [host.address], ssh)
            controller.write(**settings)
            controller.serve()
        processes = {
            "supervisord, 1 replica": (plain, "[s]upervisord.conf"),
            "watchdog, 1 replica": (plain, "[w]atchdog.pyz watch"),
            "watchdog, 8 and a gateway": (full, "[w]atchdog.pyz watch"),
        }
        before = {name: usage(*process) for name, process in processes.items()}
        time.sleep(IDLE_SECONDS)
        after = {name: usage(*process) for name, process in processes.items()}
    costs = {n: ((after[n][0] - before[n][0]) / IDLE_SECONDS, after[n][1]) for n in processes}
    peer, *ours = costs.values()
    for name, (share, megabytes) in costs.items():
        ratios = f"{share / peer[0]:.1f} and {megabytes / peer[1]:.2f} times supervisord's"
        print(f"{name}: {share:.2%} of a core and {megabytes:.1f} MB, {ratios}", flush=True)
    return all(share < MOST_SHARE and megabytes < MOST_MEGABYTES for share, megabytes in ours)


def recovery(folder: Path, engine: str) -> bool:
    local = LocalController(folder)
    local.env["KEY"] = "open-sesame"
    local.write_services(llm=service_of(engine) | {"port": local.port, "watchdog": TIMEOUT})
    try:
        local.serve()
        phases = local.record()["hosts"]["@local"]["seconds"]
        start = phases["switch"] + phases["wait until ready"]
        seconds = hangs.freeze(local, WORKERS[engine])
    finally:
        local.pyinfra("remove", "-y")
    allowed = TIMEOUT + start + SLACK_SECONDS
    parts = f"a timeout of {TIMEOUT} s, a start of {start:.0f} s and {SLACK_SECONDS} s"
    print(
        f"{engine}: in service after {seconds:.0f} s, {seconds / allowed:.2f} of {parts}",
        flush=True,
    )
    return bool(seconds <= allowed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["idle", *WORKERS])
    missed = []
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            if not (idle(Path(folder)) if part == "idle" else recovery(Path(folder), part)):
                missed.append(part)
    raise SystemExit(f"targets missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
