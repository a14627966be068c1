"""How much of a figure, or of a difference between two, chance could explain."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95


def t_quantile(probability: float, freedom: int) -> float:
    """Of Student's t, for a probability above one half."""
    low, high = 0.0, math.pi / 2
    for _ in range(40):
        angle = (low + high) / 2
        is_short = _share_within(angle, freedom) < 2 * probability - 1
        low, high = (angle, high) if is_short else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _share_within(angle: float, freedom: int) -> float:
    """The chance of |t| < sqrt(freedom) tan(angle), which for whole degrees is a finite series."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for k in range(1 + odd, freedom, 2):
        total += term
        term *= cosine**2 * k / (k + 1)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def interval(repeats: Sequence[float]) -> tuple[float, float]:
    """Where the mean of two repeats or more would lie, if they went on for ever."""
    mean, count = statistics.fmean(repeats), len(repeats)
    error = statistics.stdev(repeats) / math.sqrt(count)
    margin = t_quantile((1 + CONFIDENCE) / 2, count - 1) * error
    return max(0, mean - margin), mean + margin


def ratio_interval(
    before: Sequence[float], after: Sequence[float], confidence: float
) -> tuple[float, float]:
    """Of after to before. Takes three values or more, all above zero, and as noisy on each side."""
    sides = [list(map(math.log, side)) for side in (before, after)]
    means = list(map(statistics.fmean, sides))
    freedom = len(before) + len(after) - 2
    squares = sum((value - mean) ** 2 for side, mean in zip(sides, means) for value in side)
    error = math.sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    margin = min(t_quantile((1 + confidence) / 2, freedom) * error, 20)
    return math.exp(means[1] - means[0] - margin), math.exp(means[1] - means[0] + margin)
