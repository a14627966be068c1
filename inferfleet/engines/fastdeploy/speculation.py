"""FastDeploy's two JSON flags that depend on each other: speculative decoding and CUDA graphs."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from inferfleet.engines.base import Placement
from inferfleet.engines.fastdeploy.sizes import size
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Flags, by_version
from inferfleet.errors import SettingError, SettingWarning, suggest

SPECULATION = "--speculative-config"
GRAPHS = "--graph-optimization-config"

# Graphs for the target model alone, in one pool. Written out, because the defaults move.
_MTP_GRAPHS = {
    "use_cudagraph": True,
    "draft_model_use_cudagraph": False,
    "use_unique_memory_pool": True,
}
_METHODS = {
    "0": ("mtp", "ngram_match"),
    "2.5": ("mtp", "ngram_match", "suffix"),
    "2.6": ("mtp", "naive", "ngram", "ngram_match", "suffix"),
}


def speculation_flags(flags: Flags, known: FlagSet, placement: Placement) -> dict[str, Any]:
    """The user's keys over our defaults, where a null takes a default away."""
    speculation = dict(flags.get(SPECULATION) or {})
    graphs: dict[str, Any] = {}
    if placement.on_gaudi:
        graphs = {"use_cudagraph": False}
        if speculation:
            raise SettingError(
                "FastDeploy cannot speculate on Gaudi. Remove it.", "args", SPECULATION
            )
    if speculation:
        _check(speculation, flags, known)
    if speculation.get("method") == "mtp":
        graphs = _MTP_GRAPHS
        # Left out, FastDeploy would take the target model for its own draft.
        draft = str(speculation.get("model") or "mtp")
        speculation["model"] = str(PurePosixPath(placement.model, draft))
    graphs = {} if flags.get(GRAPHS, {}) in (None, False) else graphs | flags.get(GRAPHS, {})
    return {SPECULATION: _without_nulls(speculation), GRAPHS: _without_nulls(graphs)}


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any] | None:
    return {key: value for key, value in mapping.items() if value is not None} or None


def _check(speculation: Mapping[str, Any], flags: Flags, known: FlagSet) -> None:
    method, methods = speculation.get("method"), by_version(_METHODS, known.version)
    if method not in methods and (known.was_read or not method):
        message = f"name one of the methods of {known.title}. {suggest(str(method), methods)}"
        raise SettingError(message, "args", SPECULATION, "method")
    steps = {key: speculation.get(key, 1) for key in ("num_speculative_tokens", "num_model_steps")}
    for key, value in steps.items():
        if method != "naive" and (type(value) is not int or not 1 <= value <= 5):
            raise SettingError("write a number from 1 to 5.", "args", SPECULATION, key)
    odd_batch = size(flags, "--max-num-seqs") % 2
    if method == "mtp" and known.version < (2, 6) and odd_batch and max(steps.values()) % 2 == 0:
        raise SettingError(
            f"{known.title} needs an even number of tokens in each step. "
            "Make the concurrency even, or this odd.",
            *("args", SPECULATION, "num_speculative_tokens"),
        )


def speculation_warnings(flags: Flags, placement: Placement) -> Iterator[SettingWarning]:
    if placement.on_gaudi and (flags[GRAPHS] or {}).get("use_cudagraph"):
        yield ("args", GRAPHS, "use_cudagraph"), "FastDeploy turns this off on Gaudi."
    if fakes_acceptance(flags):
        yield ("args", SPECULATION), "this fakes the acceptance rate, and spoils the answers."


def fakes_acceptance(flags: Flags) -> bool:
    speculation = flags[SPECULATION] or {}
    policy = speculation.get("accept_policy", "normal")
    return bool(speculation.get("benchmark_mode")) or policy != "normal"
