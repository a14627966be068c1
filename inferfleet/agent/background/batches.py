"""A host's share of a batch: takes its prompts, runs it as a job, and hands out its outputs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from inferfleet.agent.host.account import give_to_engine, make_private_folder
from inferfleet.agent.host.system import delete, wait_for
from inferfleet.agent.process import pauses, watchdog
from inferfleet.agent.process.supervision import start, supervisor
from inferfleet.agent.rpc.wire import Payload
from inferfleet.probe.devices.usage import stray_complaint
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import finished_items, read_json
from inferfleet.probe.jobs.tasks import run_job
from inferfleet.probe.layout import BATCH_SUFFIX, Layout, ServiceFolder
from inferfleet.probe.records import Job
from inferfleet.probe.service.engine_logs import explain
from inferfleet.probe.service.supervisors import process_state

PAGE_BYTES = 4 << 20
WATCH_SECONDS = 0.25
# An engine that has done its work gets this long to take its workers down by itself.
EXIT_SECONDS = 30


def put_prompts(layout: Layout, name: str, sizes: list[int], payload: Payload) -> None:
    """The payload is each replica's prompts.jsonl in turn."""
    for replica, size in enumerate(sizes):
        work = layout.service(name).work(replica)
        make_private_folder(layout, work)
        delete(work / "prompts.jsonl")
        delete(work / "progress.json")
        with (work / "prompts.jsonl").open("xb") as file:
            file.writelines(payload.blocks(size))
        give_to_engine(layout, work / "prompts.jsonl")


def read_outputs(layout: Layout, name: str, offsets: dict[str, int]) -> dict[str, Any] | None:
    """The next whole lines after `offsets`, and the offsets after them; None at the end."""
    folder = layout.service(name).path / "work"
    for replica in finished_items(folder):
        path = folder / replica / "outputs.jsonl"
        if os.path.islink(path) or not path.is_file():
            continue
        with path.open("rb") as file:
            file.seek(offsets.get(replica, 0))
            page = b"".join(line for line in file.readlines(PAGE_BYTES) if line.endswith(b"\n"))
        if page:
            after = {**offsets, replica: offsets.get(replica, 0) + len(page)}
            return {"lines": page.decode(errors="replace"), "offsets": after}
    return None


def run(batch: ServiceFolder, job: Job, report: Callable[..., None]) -> dict[str, Any]:
    """In the detached job, so that services come back even if the controller has gone."""
    outcome: dict[str, Any] = {"figures": [], "error": None, "resumed": [], "not_back": []}
    try:
        for service in _in_the_way(batch):
            if not job["arguments"]["may_stop"]:
                raise Failure(f"{service.name} has started on what the batch needs. Run again.")
            report(f"stopping {service.name}")
            pauses.pause(service, batch.name)
        start(batch)
        outcome["figures"] = _watch(batch, job, report)
    except Failure as failure:
        outcome["error"] = str(failure)
    finally:
        supervisor(batch.layout).stop(batch)
        resumed = pauses.resume(batch.layout, batch.name)
    for service in resumed:
        try:
            _verify(service, job, report)
            outcome["resumed"].append(service.name)
        except Failure as failure:
            outcome["not_back"].append(f"{service.name} did not come back: {failure}")
    return outcome


def _in_the_way(batch: ServiceFolder) -> list[ServiceFolder]:
    def cards(service: ServiceFolder) -> set[int]:
        return {card for group in service.manifest().get("cards", []) for card in group}

    def is_up(service: ServiceFolder) -> bool:
        states = (process_state(service, replica) for replica in service.replicas())
        return any(state.enabled or state.pid for state in states)

    ours = cards(batch)
    return [
        other
        for other in batch.layout.services()
        if (ours & cards(other) if ours else other.name + BATCH_SUFFIX == batch.name)
        and other != batch
        and is_up(other)
    ]


def _watch(batch: ServiceFolder, job: Job, report: Callable[..., None]) -> list[Any]:
    """Until every replica has ended, so that one that fails does not cost the others' work."""
    deadline, replicas = time.monotonic() + job["timeout"], batch.replicas()
    loaded = 0
    while True:
        states = [process_state(batch, replica) for replica in replicas]
        notes = [read_json(batch.work(replica) / "progress.json") for replica in replicas]
        # A replica's first note says that it has loaded, and so has taken its cards.
        earlier, loaded = loaded, sum(map(bool, notes))
        if loaded > earlier and (complaint := stray_complaint(batch.layout, batch.name)):
            raise Failure(complaint)
        unfinished = [replica for replica in replicas if "figures" not in notes[replica]]
        overdue = time.monotonic() > deadline
        working = [r for r in unfinished if states[r].running and (notes[r] or not overdue)]
        if not working:
            break
        done = sum(n.get("done", 0) + n.get("figures", {}).get("completed", 0) for n in notes)
        report(notes[working[0]].get("stage", "loading"), done, job["arguments"]["prompts"])
        time.sleep(WATCH_SECONDS)
    for replica in unfinished:
        state = states[replica]
        how = f"the engine exited ({state.last_exit or 'exit status 0'})."
        if state.running:
            how = f"not loaded after {job['timeout']:g} s. Raise rollout.ready_timeout."
        raise Failure(explain(batch, replica, how, job["failures"]))
    wait_for(lambda: not any(process_state(batch, r).running for r in replicas), EXIT_SECONDS)
    return [note["figures"] for note in notes]


def _verify(service: ServiceFolder, batch: Job, report: Callable[..., None]) -> None:
    def tell(text: str, done: int | None = None, total: int | None = None) -> None:
        report(f"resuming {service.name}: {text}", done, total)

    if job := pauses.verification(service.layout, service.name, batch["id"]):
        run_job(service, {**job, "timeout": batch["timeout"]}, tell)
        watchdog.mark_verified(service)
