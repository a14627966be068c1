"""Counts the flaws in the replies to a load, and tells a broken release from a small model.

A load's prompts are random words, and its replies are held to their length. So a sound model gives
some that loop or hold only signs, and only their share says anything.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from math import comb
from typing import TypedDict

from inferfleet.probe.quality.scoring import EMPTY, LOOPS, NOT_TEXT, ONE_SIGN, flaw_in, quoted

# A shorter reply may be a comma and a dash.
LEAST_TOKENS = 4
# A rise that luck gives more often than this condemns nothing.
CHANCE = 1e-4
# What numbers that have run off look like. Hardly any model does this by itself.
_GRAVE = (ONE_SIGN, NOT_TEXT)
_LEAST_GRAVE = 3


class Reading(TypedDict):
    """Of one replica's replies, or of several replicas'."""

    replies: int
    flaws: dict[str, int]
    # One reply with each flaw.
    examples: dict[str, str]
    # The requests that got no reply, by their error.
    errors: dict[str, int]


def read_replies(endings: Collection[str], errors: Counter[str] | None = None) -> Reading:
    flawed = [(flaw, text) for text in endings if (flaw := flaw_in(text))]
    return {
        "replies": len(endings),
        "flaws": dict(Counter(flaw for flaw, _ in flawed)),
        "examples": dict(flawed),
        "errors": dict((errors or Counter()).most_common(10)),
    }


def pooled(readings: Iterable[Reading]) -> Reading:
    pool = read_replies([])
    for one in readings:
        pool["replies"] += one["replies"]
        pool["flaws"] = dict(Counter(pool["flaws"]) + Counter(one["flaws"]))
        pool["examples"].update(one["examples"])
    return pool


def fault_in(now: Reading, before: Reading | None) -> str | None:
    """What condemns these replies. `before` has the same model's, to the same workload."""
    for flaw, count in now["flaws"].items():
        share, earlier = count / now["replies"], _share(before, flaw)
        is_mostly_grave = flaw in _GRAVE and count >= _LEAST_GRAVE and share >= 0.5
        # Equal weights loop more or less with another kernel or sampler.
        has_risen = share >= (earlier + 0.5 if flaw == LOOPS else 2 * earlier)
        if has_risen and (is_mostly_grave or (before and _luck(flaw, now, before) < CHANCE)):
            return _account(flaw, now, before)
    return None


def warning_in(now: Reading, before: Reading | None) -> str | None:
    """What does not condemn them, and is still worth a look."""
    for flaw, count in now["flaws"].items():
        twice_before = 2 * _share(before, flaw)
        usual = min(max(0.02, twice_before), 0.5) if flaw in _GRAVE else max(0.5, twice_before)
        if flaw not in (LOOPS, EMPTY) and count >= _LEAST_GRAVE and count / now["replies"] > usual:
            return _account(flaw, now, before)
    return None


def _share(reading: Reading | None, flaw: str) -> float:
    return reading["flaws"].get(flaw, 0) / max(reading["replies"], 1) if reading else 0


def _luck(flaw: str, now: Reading, before: Reading) -> float:
    """Fisher's exact test: how often so many of the flawed would be the new ones, by chance."""
    count, new, old = now["flaws"][flaw], now["replies"], before["replies"]
    flawed = count + before["flaws"].get(flaw, 0)
    ways = sum(comb(new, n) * comb(old, flawed - n) for n in range(count, flawed + 1))
    return ways / comb(new + old, flawed)


def _account(flaw: str, now: Reading, before: Reading | None) -> str:
    counts = f"{now['flaws'][flaw]} of {now['replies']} replies"
    if before:
        counts += f" (before: {before['flaws'].get(flaw, 0)} of {before['replies']})"
    return f"under load its output {flaw} in {counts}, as in {quoted(now['examples'][flaw])}."
