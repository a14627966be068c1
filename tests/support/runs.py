"""Made-up results, from records through the real summaries, for reports and comparisons."""

import json
import random

from inferfleet.probe.llm.client import Record
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.sampler import Observations
from inferfleet.probe.loadgen.stages import Stage, summarize
from inferfleet.probe.stats.summary import USUAL_LIMITS
from inferfleet.probe.stats.tally import Tally
from inferfleet.results.storage.folder import write_json, write_run

WORKLOAD = {"input_tokens": 512, "output_tokens": 12, "concurrency": 8, "requests": 16}


def tally_of(records, stage=0):
    tally = Tally()
    for record in records:
        tally.add(record, stage)
    return tally


def stage_of(records, load, number=0, ticks=()):
    tally = tally_of(records, number)
    return Stage(
        number, load, tally, tally.longest_silence(), 1, 0.01, 0, Observations(list(ticks))
    )


def requests_of(load, slowness, chance, start=0):
    """A closed loop on a server that slows a little with each request in flight."""
    pace, clocks, records = slowness * (1 + load.concurrency / 8), [start] * load.concurrency, []
    for number in range(load.requests):
        arrivals = [0.2 * pace * chance.lognormvariate(0, 0.1)]
        gap = 0.07 * pace * chance.lognormvariate(0, 0.03)
        arrivals += [arrivals[0] + gap * n for n in range(1, load.output_tokens)]
        counts = (load.input_tokens, load.output_tokens, False, "length", 0, load.output_tokens)
        slot = number % load.concurrency
        records.append(Record(clocks[slot], arrivals[-1], 200, None, arrivals, *counts))
        clocks[slot] += arrivals[-1]
    return records


def measure(slowness, chance, noise=0.01, repeats=5, sweep=(), workload=WORKLOAD):
    """Returns a summary, with the rows of requests.jsonl and of telemetry.jsonl."""
    load, stages, requests, telemetry, clock = Load(**workload), [], [], [], 0
    loads = [Load(**workload | {"concurrency": c, "requests": 2 * c}) for c in sweep]
    for number, one in enumerate([*loads, *[load] * repeats]):
        records = requests_of(one, slowness * chance.lognormvariate(0, noise), chance, clock)
        seconds = range(clock, clock := int(max(r.start + r.duration for r in records)) + 2)
        ticks = [[_reading(second, one, slowness, chance)] for second in seconds]
        stages.append(stage_of(records, one, number, ticks))
        telemetry += [{"stage": number, **tick[0]} for tick in ticks]
        requests += [{"stage": number, **vars(r)} for r in records] * (number >= len(sweep))
    entries = [summarize([stage], USUAL_LIMITS) for stage in stages]
    summary = summarize(stages[len(sweep) :], USUAL_LIMITS) | {"limits": USUAL_LIMITS}
    summary |= {"workload": workload, "sweep": entries[: len(sweep)]}
    return summary | {"repeats": entries[len(sweep) :]}, requests, telemetry


def _reading(second, load, slowness, chance):
    is_hot = slowness > 1.1
    card = {
        "power_w": chance.gauss(250 + 30 * load.concurrency, 8) / slowness,
        "temperature_c": round(chance.gauss(55 + load.concurrency + 20 * is_hot, 1)),
        "memory_mib": 90_000,
        "throttled": is_hot,
    }
    engine = {"running": load.concurrency, "kv_cache_usage": load.concurrency / 20}
    return {"time": second, "cards": {"0": card}, "engine": engine}


def write_results(folder, hosts, model="llama", flags=("--max-num-seqs 8",), seed=0, **options):
    """`hosts` has each one's slowness. `options` are those of `measure`."""
    chance, machines = random.Random(seed), {}
    for host, slowness in hosts.items():
        summary, requests, telemetry = measure(slowness, chance, **options)
        rounds = [{"median_e2el_ms": ms * slowness} for ms in (9000, 2600, 1960, 1950)]
        summary |= {"host": host, "model_id": model, "warm_up": {"rounds": rounds, "settled": True}}
        write_json(folder / host / "llm/summary.json", summary)
        (replica := folder / host / "llm/replica-0").mkdir()
        (replica / "launch.sh").write_text(" \\\n  ".join(["exec vllm serve", *flags]) + "\n")
        for name, rows in (("requests", requests), ("telemetry", telemetry)):
            (replica / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        service = {"engine": "vllm", "model": {"id": model}, "cards": [[0]], "results": folder.name}
        hardware = {"model": "gaudi2", "cards": 8, "driver": "1.22.0"}
        machines[host] = {"hardware": hardware, "services": {"llm": service}}
    write_run(folder, {"playbooks": ["bench.py"], "outcome": "succeeded", "hosts": machines})
    return folder
