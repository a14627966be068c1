"""Reads an engine's /metrics, under names that are the same for every engine."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from inferfleet.probe.llm import http
from inferfleet.probe.service.endpoint import Endpoint

PATIENCE = 10

# Each engine's own name for it, the newest first. A `command` may be any of these engines.
NAMES: Mapping[str, Sequence[str]] = {
    "running": (
        *("vllm:num_requests_running", "fastdeploy:num_requests_running"),
        *("sglang:num_running_reqs", "tgi_batch_current_size", "llamacpp:requests_processing"),
    ),
    "waiting": (
        *("vllm:num_requests_waiting", "fastdeploy:num_requests_waiting"),
        *("sglang:num_queue_reqs", "tgi_queue_size", "llamacpp:requests_deferred"),
    ),
    "kv_cache_usage": (
        *("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        *("fastdeploy:gpu_cache_usage_perc", "sglang:token_usage"),
    ),
    "preemptions": ("vllm:num_preemptions_total",),
    "cache_hits": ("vllm:prefix_cache_hits_total", "fastdeploy:prefix_cache_token_num_total"),
    "cache_queries": ("vllm:prefix_cache_queries_total", "fastdeploy:prompt_tokens_total"),
}

_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(?:{.*})? +(\S+)", re.MULTILINE)


async def read_metrics(endpoint: Endpoint, names: Mapping[str, Sequence[str]]) -> dict[str, float]:
    with suppress(http.HttpError):
        status, body = await http.get(endpoint, "/metrics", PATIENCE)
        if status == 200:
            return read_page(body.decode(errors="replace"), names)
    return {}


def read_page(page: str, names: Mapping[str, Sequence[str]] = NAMES) -> dict[str, float]:
    """Sums each metric over its labels, but a share takes the highest. A missing one is absent."""
    samples: dict[str, list[float]] = {}
    for name, text in _SAMPLE.findall(page):
        with suppress(ValueError):
            if math.isfinite(value := float(text)):
                samples.setdefault(name, []).append(value)
    found = {key: next(filter(None, map(samples.get, own)), None) for key, own in names.items()}
    return {
        key: max(values) if key == "kv_cache_usage" else sum(values)
        for key, values in found.items()
        if values
    }
