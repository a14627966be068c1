"""Host names and ranges of them."""

import ipaddress
import re
from collections.abc import Collection, Iterable, Sequence

from inferfleet.errors import SettingError

LOCAL = "@local"
MAX_HOSTS = 1000
MAX_FLEET_HOSTS = 10_000
MAX_PATTERN = 300

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{0,9})([^0-9]*)")
_RANGE = re.compile(r"\[([0-9]{1,9})[-:]([0-9]{1,9})\]")


def expand_hosts(patterns: list[str]) -> list[str]:
    """Turn `gaudi[01-03]` into gaudi01, gaudi02, gaudi03, keeping the order."""
    hosts: dict[str, None] = {}
    for index, pattern in enumerate(patterns):
        try:
            for host in _expand(pattern, room=MAX_HOSTS - len(hosts)):
                _check_name(host)
                if host in hosts:
                    raise ValueError(f"{host} is listed twice. Keep one.")
                hosts[host] = None
        except ValueError as error:
            raise SettingError(str(error), index) from None
    return list(hosts)


def fold_hosts(hosts: Iterable[str]) -> list[tuple[str, int]]:
    """Undoes `expand_hosts`: the fewest patterns that keep the order, each with its host count."""
    runs: list[list[re.Match[str]]] = []
    for name in filter(None, map(_LAST_NUMBER.fullmatch, hosts)):
        if runs and name[0] == _next_in(runs[-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    return [
        (f"{first[1]}[{first[2]}-{rest[-1][2]}]{first[3]}" if rest else first[0], 1 + len(rest))
        for first, *rest in runs
    ]


def form_replicas(hosts: Sequence[str], size: int, out: Collection[str]) -> list[tuple[str, ...]]:
    """Each is head first. Spares take the places of hosts that are out, so no other host moves."""
    whole = len(hosts) - len(hosts) % size
    spares, replicas = [host for host in hosts[whole:] if host not in out], []
    for own in (hosts[start : start + size] for start in range(0, whole, size)):
        is_mendable = sum(host in out for host in own) <= len(spares)
        replicas.append(tuple(spares.pop(0) if is_mendable and h in out else h for h in own))
    return replicas


def _next_in(run: list[re.Match[str]]) -> str | None:
    before, digits, after = run[0].groups()
    return digits and f"{before}{int(digits) + len(run):0{len(digits)}}{after}"


def _expand(pattern: str, room: int) -> list[str]:
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"a name or a range may have {MAX_PATTERN} characters at most.")
    if pattern.lower() == LOCAL:
        pattern = LOCAL
    hosts = [""]
    parts = _RANGE.split(pattern)
    for text, first, last in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        numbers = range(int(first), int(last) + 1)
        if not numbers:
            raise ValueError(f"the range runs backwards. Write [{last}-{first}].")
        _check_room(len(hosts) * len(numbers), room)
        hosts = [f"{host}{text}{number:0{len(first)}}" for host in hosts for number in numbers]
    _check_room(len(hosts), room)
    return [host + parts[-1] for host in hosts]


def _check_room(count: int, room: int) -> None:
    if count > room:
        raise ValueError(f"a group may hold {MAX_HOSTS:,} hosts at most.")


def is_host_name(text: str) -> bool:
    """Or an address."""
    try:
        return bool(_NAME.fullmatch(text) or ipaddress.IPv6Address(text))
    except ValueError:
        return False


def _check_name(host: str) -> None:
    if host != LOCAL and not is_host_name(host):
        raise ValueError(
            f'"{host}" is not a host name, an address, a range such as node[01-04] or "{LOCAL}". '
            "A user and a port go under ssh."
        )
