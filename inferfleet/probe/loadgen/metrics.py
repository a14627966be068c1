"""Reads an engine's /metrics, under names that are the same for every engine."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from inferfleet.probe.files import read_text
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.llm import http
from inferfleet.probe.service.endpoint import Endpoint, endpoints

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
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "cache_hits": (
        *("vllm:prefix_cache_hits_total", "fastdeploy:prefix_cache_token_num_total"),
        "sglang:cached_tokens_total",
    ),
    "cache_queries": (
        *("vllm:prefix_cache_queries_total", "fastdeploy:prompt_tokens_total"),
        "sglang:prompt_tokens_total",
    ),
}
# Each changes only by a step of the model. vLLM 0.30's counters stand still during one long
# prompt, and its cache fills chunk by chunk.
PROGRESS: Mapping[str, Sequence[str]] = {
    "steps": (
        *("vllm:iteration_tokens_total_count", "vllm:generation_tokens_total"),
        *("fastdeploy:generation_tokens_total", "sglang:realtime_tokens_total"),
        *("tgi_batch_inference_success", "llamacpp:n_decode_total"),
    ),
    "kv_cache_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
}
OUTPUT_TOKENS = (
    *("vllm:generation_tokens_total", "fastdeploy:generation_tokens_total"),
    *("sglang:generation_tokens_total", "tgi_request_generated_tokens_sum"),
    "llamacpp:tokens_predicted_total",
)

_METRICS_PORT = re.compile(r"^ +--metrics-port (\d+)", re.MULTILINE)
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)({.*})? +(\S+)", re.MULTILINE)
# Each of SGLang's stages, ranks and priorities counts the same requests. Only dp_rank divides them.
_REPEATED = (
    "sglang:num_running_reqs",
    "sglang:num_queue_reqs",
    "sglang:num_retracted_requests_total",
)
_DP_RANK = re.compile(r'[{,]dp_rank="(\d+)"')


def metrics_endpoints(service: ServiceFolder) -> list[Endpoint]:
    """One for each replica. FastDeploy has a port for its metrics."""
    found = []
    for replica, own in enumerate(endpoints(service)):
        port = _METRICS_PORT.search(read_text(service.current / f"launch-{replica}.sh"))
        found.append(Endpoint("127.0.0.1", int(port[1])) if port else own)
    return found


async def read_metrics(
    endpoint: Endpoint, names: Mapping[str, Sequence[str]], patience: float = PATIENCE
) -> dict[str, float]:
    with suppress(http.HttpError):
        status, body = await http.get(endpoint, "/metrics", patience)
        if status == 200:
            return read_page(body.decode(errors="replace"), names)
    return {}


def read_page(page: str, names: Mapping[str, Sequence[str]] = NAMES) -> dict[str, float]:
    """Sums each metric over its labels, but a share takes the highest. A missing one is absent."""
    samples: dict[str, list[float]] = {}
    repeated: dict[str, dict[str, float]] = {}
    for name, labels, text in _SAMPLE.findall(page):
        with suppress(ValueError):
            if not math.isfinite(value := float(text)):
                continue
            if name in _REPEATED:
                groups, group = repeated.setdefault(name, {}), "".join(_DP_RANK.findall(labels))
                groups[group] = max(value, groups.get(group, 0))
            else:
                samples.setdefault(name, []).append(value)
    samples.update({name: list(groups.values()) for name, groups in repeated.items()})
    found = {key: next(filter(None, map(samples.get, own)), None) for key, own in names.items()}
    return {
        key: max(values) if key == "kv_cache_usage" else sum(values)
        for key, values in found.items()
        if values
    }
