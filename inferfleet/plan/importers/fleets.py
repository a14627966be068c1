"""Makes one fleet file of the servers that were found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from inferfleet.fleet import LOCAL
from inferfleet.fleet.schema.hosts import fold_hosts
from inferfleet.fleet.schema.service import MAX_RANKS
from inferfleet.plan.importers.commands import Notes

GROUP = "pool"
WIDTH = 100


@dataclass
class Imported:
    service: dict[str, Any]
    place: str
    # Where it runs. A file does not say.
    hosts: list[str]


def fleet_text(found: Sequence[Imported], group: Mapping[str, Any], notes: Notes) -> str:
    """`group` has `hosts`, which may be empty."""
    found, hosts = _as_replicas(_without_twins(found)), list(group["hosts"])
    if not hosts:
        counts = (one.service.get("hosts_per_replica") for one in found)
        needed = max((count for count in counts if isinstance(count, int)), default=1)
        hosts = [f"node{n + 1}" for n in range(min(needed, MAX_RANKS))] if needed != 1 else [LOCAL]
        notes.add(found[0].place, f"it is put on {', '.join(hosts)}. To name hosts, add --hosts.")
    head = {"version": 1, "groups": {GROUP: {**group, "hosts": _folded(hosts)}}}
    lines = [*_lines(head, ""), "services:"]
    for number, one in enumerate(found, 1):
        where = {"hosts": _folded(one.hosts)} if one.hosts not in ([], hosts) else {}
        name = "llm" if number == 1 else f"llm-{number}"
        own = list(_lines({name: {"group": GROUP, **where, **one.service}}, "  "))
        if any(_clash(one, other) for other in found[: number - 1]):
            notes.add(one.place, f"{name} has the port of an earlier server, so it is a comment.")
            own = [f"  # {line[2:]}" for line in own]
        lines += own
    _note_differences(found, notes)
    remarks = [f"# {line}" for line in map(_printable, notes.lines())]
    return "\n".join([*remarks, *lines, ""])


def _without_twins(found: Sequence[Imported]) -> list[Imported]:
    """Equal servers are one service: on several hosts, or as the ranks of a replica."""
    kept: list[Imported] = []
    for one in found:
        if twin := next((other for other in kept if other.service == one.service), None):
            twin.hosts += [host for host in one.hosts if host not in twin.hosts]
        else:
            kept.append(one)
    return kept


def _as_replicas(found: Sequence[Imported]) -> list[Imported]:
    """Servers on neighbouring ports that differ only in their cards."""
    kept: list[Imported] = []
    for one in found:
        if not (first := next((other for other in kept if _is_next(other, one)), None)):
            kept.append(one)
            continue
        service = first.service
        service["replicas"] = service.get("replicas", 1) + 1
        if "cards" in service:
            service["cards"] += one.service["cards"]
        for key, command in service.get("rollout", {}).items():
            service["rollout"][key] = f"{command}\n{one.service['rollout'][key]}"
        for key in (key for key in ("args", "env", "rollout") if key in service):
            service[key] = service.pop(key)
    return kept


def _is_next(first: Imported, other: Imported) -> bool:
    ours, theirs = first.service, other.service
    apart = {"port", "replicas"} | {
        key for key in ("cards", "rollout") if key in ours and key in theirs
    }
    return (
        first.hosts == other.hosts
        and not _differences(ours, theirs) - apart
        and ours.get("rollout", {}).keys() == theirs.get("rollout", {}).keys()
        and not {*ours.get("cards", ())} & {*theirs.get("cards", ())}
        and isinstance(ours["port"], int)
        and theirs["port"] == ours["port"] + ours.get("replicas", 1)
    )


def _clash(one: Imported, other: Imported) -> bool:
    is_beside = not one.hosts or {*one.hosts} & {*other.hosts}
    return bool(is_beside) and one.service["port"] == other.service["port"]


def _differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    return {key for key in {*one, *other} if one.get(key) != other.get(key)}


def _note_differences(found: Sequence[Imported], notes: Notes) -> None:
    for index, one in enumerate(found):
        rivals = (o for o in found[:index] if o.service["port"] == one.service["port"])
        if one.hosts and (first := next(rivals, None)):
            parts = []
            for key in sorted(_differences(first.service, one.service) - {"rollout"}):
                ours, theirs = first.service.get(key, {}), one.service.get(key, {})
                is_mapping = key in ("args", "env", "runtime")
                inner = sorted(_differences(ours, theirs)) if is_mapping else []
                parts += [f"{key}.{name}" for name in inner] or [key]
            text = f"it differs from {first.hosts[0]} in {', '.join(parts) or 'how it is started'}."
            notes.add(", ".join(_folded(one.hosts)), f"{text} So it has a service of its own.")


def _folded(hosts: Sequence[str]) -> list[str]:
    return [pattern for pattern, _ in fold_hosts(hosts)]


def _lines(mapping: Mapping[str, Any], indent: str) -> Iterator[str]:
    """Whatever fits is written on one line."""
    for key, value in mapping.items():
        line = f"{indent}{_flow(key)}: {_flow(value)}"
        is_section = isinstance(value, dict) and (len(indent) < 4 or len(line) > WIDTH)
        yield from (
            [f"{indent}{_flow(key)}:", *_lines(value, f"{indent}  ")]
            if is_section and value
            else [line]
        )


class _Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        """Only double quotes keep a text of several lines on one."""
        style = super().choose_scalar_style()
        return '"' if self.analysis and self.analysis.multiline else style


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": float("inf")}
    return str(yaml.dump([value], Dumper=_Dumper, default_flow_style=True, **options)).strip()[1:-1]


def _printable(text: str) -> str:
    return "".join(one if one.isprintable() else "?" for one in text)
