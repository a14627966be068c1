"""Reads counters from an engine's /metrics."""

from __future__ import annotations

import re
from collections.abc import Sequence

from inferfleet.probe import http
from inferfleet.probe.endpoint import Endpoint, endpoints
from inferfleet.probe.layout import ServiceFolder

PATIENCE = 10

_NUMBER = r"[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?"


async def read_counters(
    service: ServiceFolder, counters: Sequence[str], ports: Sequence[int | None]
) -> list[float] | None:
    """Each counter, summed over the replicas; None unless all of them answer.

    A replica's entry in `ports` is None when its metrics are on its own port.
    """
    pages = []
    for own, port in zip(endpoints(service), ports):
        endpoint = Endpoint("127.0.0.1", port) if port else own
        try:
            status, body = await http.get(endpoint, "/metrics", PATIENCE)
        except http.HttpError:
            return None
        if status != 200:
            return None
        pages.append(body.decode(errors="replace"))
    return [total("\n".join(pages), counter) for counter in counters]


def total(page: str, name: str) -> float:
    """Summed over its labels. A counter that has not yet counted may be missing."""
    samples = re.findall(rf"^{re.escape(name)}(?:{{.*}})? +({_NUMBER})(?: |$)", page, re.MULTILINE)
    return sum(map(float, samples))


def speculation_figures(before: list[float] | None, after: list[float] | None) -> dict[str, float]:
    """From the growth of accepted and drafted tokens; empty when nothing was drafted."""
    if not before or not after or after[1] <= before[1]:
        return {}
    accepted, drafted = after[0] - before[0], after[1] - before[1]
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_accepted_tokens": int(accepted),
        "spec_decode_draft_tokens": int(drafted),
    }
