"""What a million tokens cost, counting only those of requests that met the latency limits."""

from collections.abc import Sequence

from inferfleet.results.storage.reader import Measured


def cost_per_hour(hosts: Sequence[Measured]) -> float | None:
    """None unless each has a price."""
    prices = [one.cost_per_hour for one in hosts]
    return sum(filter(None, prices)) if prices and None not in prices else None


def cost_per_million(hosts: Sequence[Measured]) -> float | None:
    """None without a price, or if no request is known to have met the limits."""
    hourly, rates = cost_per_hour(hosts), [one.summary.get("token_goodput") for one in hosts]
    if hourly is None or None in rates or not any(rates):
        return None
    return hourly / (3600 * float(sum(filter(None, rates)))) * 1e6


def priced_tokens(hosts: Sequence[Measured]) -> str:
    """An embedding or a score has no output tokens."""
    return "output tokens" if "output_throughput" in hosts[0].summary else "input tokens"
