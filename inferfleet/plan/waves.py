"""The order in which servers are switched."""

from collections.abc import Sequence
from typing import TypeVar

Server = TypeVar("Server")


def waves(servers: Sequence[Server]) -> list[list[Server]]:
    """Cut servers, given in the fleet file's order, into waves. All of them make one wave."""
    return [list(servers)] if servers else []
