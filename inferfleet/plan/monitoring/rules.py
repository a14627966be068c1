"""Prometheus's rules. Those that record give every engine's metrics the same names."""

from collections.abc import Iterable
from typing import Any

from inferfleet.fleet import FleetFile
from inferfleet.plan.monitoring.scrape import fleet_label, monitored_services
from inferfleet.plan.templates import Templates
from inferfleet.probe.loadgen.metrics import NAMES, OUTPUT_TOKENS, PROGRESS
from inferfleet.probe.stats.summary import USUAL_LIMITS

_ENGINE_METRICS: dict[str, Iterable[str]] = {
    "running": NAMES["running"],
    # FastDeploy 2.6 has two queues.
    "waiting": (*NAMES["waiting"], "fastdeploy:num_requests_queuing"),
    "kv_cache": NAMES["kv_cache_usage"],
    "tokens": OUTPUT_TOKENS,
    "progress": [name for names in PROGRESS.values() for name in names],
    "first_token": [
        f"{engine}:time_to_first_token_seconds_bucket"
        for engine in ("vllm", "fastdeploy", "sglang")
    ],
}


def alert_rules(file: FleetFile, seconds: int) -> str:
    label, services = fleet_label(file), file.fleet.services
    own = f'fleet="{label}"'
    values: dict[str, Any] = {
        key: f'{{__name__=~"{"|".join(names)}", {own}}}' for key, names in _ENGINE_METRICS.items()
    }
    for key in ("running", "waiting"):
        # Each stage of SGLang's pipeline counts the same requests.
        values[key] = values[key].removesuffix("}") + ', pp_rank=~"0|"}'
    values["limits"] = {
        name: (services[name].workload.limits.ttft_ms or USUAL_LIMITS["ttft_ms"]) / 1000
        for name in monitored_services(file.fleet)
    }
    values |= {"fleet": label, "own": own, "seconds": seconds, "gateways": [*file.fleet.gateways]}
    return Templates.of(file.path).render("rules.yml.j2", **values)
