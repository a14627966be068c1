"""The order in which hosts are switched."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

from inferfleet.fleet import Fleet, Rollout

Server = TypeVar("Server")


def waves(
    servers: Sequence[Server], canary: int = 0, wave: int | None = None
) -> list[list[Server]]:
    """Cut servers, given in the fleet file's order, into a canary and waves of at most `wave`."""
    rest, size = servers[canary:], wave or len(servers) or 1
    cut = [servers[:canary], *(rest[start : start + size] for start in range(0, len(rest), size))]
    return [list(part) for part in cut if part]


def sizes(settings: Iterable[Rollout], hosts: int) -> tuple[int, int]:
    """The canary and the wave among so many hosts."""
    return most_careful(
        [(_count(s.canary, hosts), max(1, _count(s.wave, hosts))) for s in settings]
    )


def most_careful(asked: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return min((canary for canary, _ in asked if canary), default=0), min(w for _, w in asked)


def pool_of(fleet: Fleet, group: str) -> frozenset[str]:
    """The groups that share a service with this one, directly or through another."""
    pool = {group}
    while (
        more := {g for s in fleet.services.values() if pool & {*s.groups} for g in s.groups} - pool
    ):
        pool |= more
    return frozenset(pool)


def side_by_side(groups: Iterable[list[list[Server]]]) -> list[list[Server]]:
    """Pools share no service, so each one's first wave can go with the others'."""
    return [list(chain(*filter(None, parts))) for parts in zip_longest(*groups)]


def connected(links: Mapping[Server, Iterable[Server]]) -> list[list[Server]]:
    """The keys, in their order, with those together that are linked directly or through others."""
    together = {server: {server} for server in links}
    for server, others in links.items():
        for other in (other for other in others if other not in together[server]):
            joined = together[server] | together.get(other, {other})
            together |= dict.fromkeys(joined, joined)
    found: dict[int, list[Server]] = {}
    for server in links:
        found.setdefault(id(together[server]), []).append(server)
    return list(found.values())


def _count(share: str, hosts: int) -> int:
    """A percentage is rounded down, so that no more is out of service than was allowed."""
    number = int(share.removesuffix("%"))
    return max(1, hosts * number // 100) if number and share.endswith("%") else number
