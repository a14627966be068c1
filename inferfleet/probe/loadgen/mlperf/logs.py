"""LoadGen's verdict and figures, from its log, and our reasons to doubt a VALID."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.stats.summary import unjudged

DETAIL = "mlperf_log_detail.txt"
TOO_SHORT = "it ended before its least duration"

_MARK = ":::MLLOG"
# LoadGen's figures, under our keys. The two scenarios name their rates differently.
_RATES = {
    "result_samples_per_second": "request_throughput",
    "result_completed_samples_per_sec": "request_throughput",
    "result_tokens_per_second": "output_throughput",
    "result_completed_tokens_per_second": "output_throughput",
}
_NANOSECONDS = {
    "result_first_token_50.00_percentile_latency_ns": "median_ttft_ms",
    "result_first_token_99.00_percentile_latency_ns": "p99_ttft_ms",
    "result_time_per_output_token_50.00_percentile_ns": "median_tpot_ms",
    "result_time_per_output_token_99.00_percentile_ns": "p99_tpot_ms",
}
_CONDITIONS = {
    "result_perf_constraints_met": "a p99 latency is over its limit",
    "result_min_duration_met": TOO_SHORT,
    "result_min_queries_met": "it had too few requests",
    "early_stopping_met": "too many requests were over a limit for its early-stopping test",
}


def read_log(folder: Path) -> dict[str, Any]:
    """Of one test. `result` is LoadGen's own word."""
    values, errors = {}, []
    with suppress(OSError), (folder / DETAIL).open(errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                entry = json.loads(line.removeprefix(_MARK))
                values[entry["key"]] = entry["value"]
                errors += [str(entry["value"])] if entry["metadata"]["is_error"] else []
    if "result_validity" not in values:
        raise Failure(f"LoadGen left no verdict in {folder / DETAIL}. Is the disk full?")
    return {
        "version": values["loadgen_version"].split()[0],
        "result": values["result_validity"],
        "unmet": [text for key, text in _CONDITIONS.items() if values.get(key) is False],
        "errors": len(errors),
        "first_error": next(iter(errors), None),
        **{ours: values[key] for key, ours in _RATES.items() if key in values},
        **{ours: values[key] / 1e6 for key, ours in _NANOSECONDS.items() if key in values},
    }


def verdict(
    tests: Sequence[Mapping[str, Any]], ours: Mapping[str, Any], limits: Mapping[str, float]
) -> dict[str, Any]:
    """Of a host, with a test for each replica: rates are added, and latencies are the worst."""
    result = "VALID" if all(test["result"] == "VALID" for test in tests) else "INVALID"
    reasons = list(dict.fromkeys(_reasons(tests, ours, limits)))
    pools: dict[str, Any] = dict.fromkeys(_RATES.values(), sum)
    pools.update(dict.fromkeys(_NANOSECONDS.values(), max))
    return {
        "version": tests[0]["version"],
        "result": result,
        "valid": result == "VALID" and not reasons,
        "reasons": reasons,
        **{
            key: pool(test[key] for test in tests)
            for key, pool in pools.items()
            if all(key in test for test in tests)
        },
    }


def complaint(found: Mapping[str, Any]) -> str:
    """Why a verdict is not valid."""
    said = "VALID, but the run is not" if found["result"] == "VALID" else found["result"]
    return f"LoadGen says {said}: {'; '.join(found['reasons']) or 'see its logs'}"


def _reasons(
    tests: Sequence[Mapping[str, Any]], ours: Mapping[str, Any], limits: Mapping[str, float]
) -> Iterator[str]:
    for test in tests:
        yield from test["unmet"]
    # LoadGen takes a request that has failed for one that was quick.
    if ours["failed"]:
        yield f"{ours['failed']:,} of {ours['num_prompts']:,} replies were empty or failed"
    elif count := sum(test["errors"] for test in tests):
        first = next(test["first_error"] for test in tests if test["errors"])
        yield f'it logged {count:,} errors, such as "{first}"'
    if unjudged(ours, limits):
        yield "the time per output token could not be measured"
