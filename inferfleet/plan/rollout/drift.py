"""How far apart two fingerprints are, and whether noise explains that."""

import base64
import math
import re
import statistics
import struct
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, TypeVar

from inferfleet.probe.quality.scoring import cosine
from inferfleet.probe.records import FINGERPRINT_VERSION, Fingerprint, Manifest, Quality

K = TypeVar("K")

_LEAST = 1e-6
# Drift counts from so many times a release's distance from itself.
NOISE_FACTOR = 5
# vLLM's own tests allow embeddings a cosine of 0.999.
_USUAL_LIMITS = {"embeddings": 0.001, "chat": 0.01, "completions": 0.01}
_PRECISION = re.compile(
    r"[-_.](i?q\d(_\w{1,3}){0,2}|b?fp?\d+|(nv|mx)fp4|int\d|w\da\d+|\dbit|awq|gptq|gguf|dynamic|quantized)"
    r"(?![a-z0-9])"
)


def fingerprint_in(quality: Quality) -> Fingerprint | None:
    found = quality.get("fingerprint")
    return found if found and found["version"] == FINGERPRINT_VERSION else None


def distance(old: Fingerprint, new: Fingerprint) -> float:
    """The mean KL divergence or, for embeddings, the most that a cosine falls short of 1."""
    pairs = zip(old["replies"], new["replies"], strict=True)
    if old["route"] == "embeddings":
        return max(_angle(*pair) for pair in pairs)
    divergences = []
    for before, after in pairs:
        for (token, p), (other, q) in zip(before, after, strict=False):
            divergences.append(_divergence(p, q))
            # From here on the two have different contexts.
            if token != other:
                break
    return statistics.fmean(divergences or [0])


def _divergence(old: dict[str, float], new: dict[str, float]) -> float:
    """Over the old list and one bin for the rest. A token that the new list lacks is below it."""
    floor = min(new.values())
    pairs = [(math.exp(p), math.exp(new.get(token, min(p, floor)))) for token, p in old.items()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0, sum(p * math.log(p / max(q, _LEAST)) for p, q in pairs if p > _LEAST))


def _angle(old: dict[str, Any], new: dict[str, Any]) -> float:
    if old["dimensions"] != new["dimensions"]:
        return 1
    return max(0, 1 - cosine(_unpacked(old["start"]), _unpacked(new["start"])))


def _unpacked(text: str) -> Sequence[float]:
    packed = base64.b64decode(text)
    return struct.unpack(f"<{len(packed) // 2}e", packed)


def drift_limit(route: str, noise: float, max_drift: float | None = None) -> float:
    return max(max_drift or _USUAL_LIMITS[route], NOISE_FACTOR * noise)


def measure_of(route: str) -> str:
    return "cosine distance" if route == "embeddings" else "KL divergence"


def figures_of(drift: Mapping[str, Any]) -> str:
    return f"{drift['measure']} {drift['value']:.2g}, limit {drift['limit']:.2g}"


def is_same_model(one: Manifest, other: Manifest) -> bool:
    """By name, whatever the revision or the quantization: those are what drift is to show."""
    return _plain_name(one["model"]) == _plain_name(other["model"])


def _plain_name(model: Mapping[str, Any]) -> str:
    """An id is a name and a hash. A model in the hub's cache is named by a folder further up."""
    name = model["id"].rpartition("-")[0]
    if "/snapshots/" in (folder := model.get("folder") or ""):
        name = PurePosixPath(folder.partition("/snapshots/")[0]).name.rpartition("--")[2]
    return _PRECISION.sub("", name.lower())


def outliers(fingerprints: Mapping[K, Fingerprint], limit: float) -> dict[K, float]:
    """Those that are further than `limit` from the most usual one. That takes three to tell."""
    if len(fingerprints) < 3:
        return {}
    every = list(fingerprints.values())

    def spread(one: Fingerprint) -> float:
        return statistics.median_low(distance(one, other) for other in every)

    # If most are alike, one of a few is among them.
    usual = min(every[:: math.ceil(len(every) / 8)], key=spread)
    distances = {key: distance(usual, one) for key, one in fingerprints.items()}
    odd = {key: value for key, value in distances.items() if value > limit}
    return odd if 2 * len(odd) < len(every) else {}
