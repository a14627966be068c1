"""Figures from what the cards and the engine showed while they were measured."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

# One moment: a row for each replica, with its `cards` and its `engine` where they answered.
Tick = Sequence[dict[str, Any]]
# The ticks of one stage. The first is from just before it, and the last from just after.
Window = Sequence[Tick]

# Fewer say little of a stage's power, which the tools average over a second.
MIN_POWER_SAMPLES = 2


def telemetry_figures(windows: Sequence[Window], seconds: float, tokens: int) -> dict[str, Any]:
    """What was not measured is absent, not zero."""
    during = [tick for window in windows for tick in window[1:-1]]
    rows = [row for window in windows for tick in window[1:] for row in tick]
    cards = [pair for row in rows for pair in row.get("cards", {}).items()]
    found: dict[str, Any] = {}
    watts = [power for power in map(host_power, during) if power is not None]
    if len(watts) >= MIN_POWER_SAMPLES:
        found["mean_power_w"] = statistics.fmean(watts)
        found["energy_j"] = found["mean_power_w"] * seconds
        if tokens:
            found["joules_per_token"] = found["energy_j"] / tokens
    for name in ("memory_mib", "temperature_c"):
        if values := [card[name] for card in cards_in(rows) if name in card]:
            found[f"peak_{name}"] = max(values)
    if any("throttled" in card for _, card in cards):
        found["throttled_cards"] = sorted({int(n) for n, card in cards if card.get("throttled")})
    workers = (pair for row in rows for pair in row.get("workers", {}).items())
    if slowed := {host for host, own in workers for card in own.values() if card.get("throttled")}:
        found["throttled_workers"] = sorted(slowed)
    for name in ("kv_cache_usage", "waiting"):
        # After a stage the engine is idle, which says nothing of it.
        engines = (row.get("engine", {}) for tick in during for row in tick)
        if values := [engine[name] for engine in engines if name in engine]:
            found[f"peak_{name}"] = max(values)
    if (preemptions := growth(windows, "preemptions")) is not None:
        found["preemptions"] = int(preemptions)
    hits, queries = growth(windows, "cache_hits"), growth(windows, "cache_queries")
    if hits is not None and queries:
        found["prefix_cache_hit_rate"] = hits / queries
    return found


def speculation_figures(windows: Sequence[Window]) -> dict[str, float]:
    """Empty when nothing was drafted."""
    accepted, drafted = growth(windows, "accepted_tokens") or 0, growth(windows, "draft_tokens")
    if not drafted:
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_accepted_tokens": int(accepted),
        "spec_decode_draft_tokens": int(drafted),
    }


def host_power(tick: Tick) -> float | None:
    """Of all the service's cards, or unknown: some of them would pass for all."""
    watts = [card.get("power_w") for card in cards_in(tick)]
    answered = ("cards" in row and all(row.get("workers", {}).values()) for row in tick)
    return sum(filter(None, watts)) if watts and None not in watts and all(answered) else None


def cards_in(tick: Tick) -> list[dict[str, Any]]:
    """The readings of each card, on the head and on its workers."""
    hosts = (
        own for row in tick for own in (row.get("cards", {}), *row.get("workers", {}).values())
    )
    return [card for own in hosts for card in own.values()]


def growth(windows: Sequence[Window], counter: str) -> float | None:
    """Over all replicas. None unless each has shown it."""
    steps = []
    for window in filter(None, windows):
        for before, after in zip(window[0], window[-1]):
            start, end = before.get("engine"), after.get("engine", {}).get(counter)
            # On a page that was read, a counter that is missing has yet to count.
            if not start or end is None or (step := end - start.get(counter, 0)) < 0:
                return None
            steps.append(step)
    return sum(steps) if steps else None
