"""Exactly what ran: a host's software, hardware and launch, as facts that can be told apart."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from inferfleet.plan.release.launch_text import changed_lines, hide_secrets, settings_of
from inferfleet.results.storage.reader import Measured

MAX_PACKAGES = 20


@dataclass(frozen=True)
class Setup:
    facts: tuple[tuple[str, str], ...]
    # The first replica's flags and variables.
    launch: tuple[str, ...]
    packages: tuple[str, ...]


def setup_of(one: Measured) -> Setup:
    service, summary = one.service, one.summary
    machine, hardware = (one.machine.get(key) or {} for key in ("machine", "hardware"))
    runtime, model = (service.get(key) or {} for key in ("runtime", "model"))
    cards, command = service.get("cards") or [[]], summary.get("command", {}).get("argv")
    facts = {
        "URL": service.get("url"),
        "Release": summary.get("release") or service.get("release"),
        "Engine": _joined(service.get("engine"), (runtime.get("installed") or {}).get("version")),
        "Runtime": _joined(runtime.get("id"), runtime.get("image"), runtime.get("path")),
        "Model": _joined(model.get("id"), model.get("folder")),
        "Model's commit": model.get("commit"),
        "Served as": summary.get("model_id"),
        "Replicas": summary.get("replicas"),
        "Hosts of a replica": one.host_count > 1 and one.host_count,
        "Cards of a replica": len(cards[0]) * one.host_count,
        "Accelerators": hardware.get("cards") and f"{hardware['cards']} x {hardware['model']}",
        "Driver": hardware.get("driver"),
        "CPU": machine.get("cpu") and f"{machine['cpu']}, {machine.get('cores')} cores",
        "System": _joined(machine.get("os"), machine.get("kernel")),
        "Cost an hour": one.cost_per_hour and f"{one.cost_per_hour:,.2f}",
        "LoadGen": _joined(*map(summary.get("loadgen", {}).get, ("version", "scenario"))),
        "API": summary.get("api"),
        "Request fields": summary.get("request") and hide_secrets(json.dumps(summary["request"])),
        "Benchmark command": command and " ".join(map(hide_secrets, _flags(command))),
    }
    return Setup(
        tuple((name, str(value)) for name, value in facts.items() if value),
        tuple(settings_of(one.launch)),
        tuple(service.get("packages") or ()),
    )


def grouped(hosts: Sequence[Measured]) -> dict[Setup, list[str]]:
    """The commonest first."""
    groups: dict[Setup, list[str]] = {}
    for one in hosts:
        groups.setdefault(setup_of(one), []).append(one.host)
    return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))


def differences(before: Setup, after: Setup) -> Iterator[str]:
    old, new = dict(before.facts), dict(after.facts)
    for name in old:
        if old[name] != new.get(name, old[name]):
            yield f"{name}: {old[name]} -> {new[name]}"
    if before.launch and after.launch:
        yield from changed_lines(list(before.launch), list(after.launch))
    if before.packages and after.packages:
        changed = list(changed_lines(list(before.packages), list(after.packages)))
        yield from changed[:MAX_PACKAGES]
        if more := changed[MAX_PACKAGES:]:
            yield f"and {len(more)} more packages"


def _joined(*parts: object) -> str:
    return " ".join(str(part) for part in parts if part)


def _flags(argv: Iterable[str]) -> list[str]:
    """Each with its values, so that a secret is known by its flag."""
    flags: list[str] = []
    for word in argv:
        flags.append(word if word.startswith("-") or not flags else f"{flags.pop()} {word}")
    return flags
