"""Reads back which Gaudi cards a replica has taken, and tells if it was given others."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from inferfleet.probe.devices import confining
from inferfleet.probe.layout import Layout, ServiceFolder

NEEDS_SYSTEMD = (
    "Only systemd can hold a replica to several cards. Log in with sudo, or set tensor_parallel "
    "to 1 or to all of the host's cards."
)
_KEEP_TO_THEM = (
    "Have its program keep to the cards that it is given, or give one replica all of the host's."
)
# By pid: its parent and its working folder.
_Processes = dict[int, tuple[int, Path]]


def taken_cards(layout: Layout) -> dict[str, list[list[int]]]:
    """For each service, the modules that each replica has open. Empty if that is hidden."""
    modules = {f"{confining.NODES}/accel{i}": module for module, i in confining.indexes().items()}
    services = [one for one in layout.services() if modules and one.manifest().get("cards")]
    processes = _processes() if services else {}

    def taken(work: Path) -> list[int]:
        return sorted({modules[file] for file in _open_files(processes, work) if file in modules})

    return {one.name: [taken(one.work(replica)) for replica in one.replicas()] for one in services}


def open_files(service: ServiceFolder, pids: Sequence[int]) -> set[str]:
    """What its replicas' processes have open, sockets included."""
    processes, folders = _processes(), map(service.work, service.replicas() or [0])
    return {file for work in folders for file in _open_files(processes, work, pids)}


def engine_processes(service: ServiceFolder, replica: int, pid: int) -> list[int]:
    """The engine `pid` and its workers. Not to be killed: a user's shell may be among them."""
    return sorted(_family(_processes(), service.work(replica), [pid]))


def describe(given: Sequence[Sequence[int]], taken: Sequence[Sequence[int]]) -> str | None:
    """A program may well leave some of its cards unused."""
    strays = (
        f"replica {replica} was given {_named(own)} and has taken {_named(held)}"
        for replica, (own, held) in enumerate(zip(given, taken))
        if not set(held) <= set(own)
    )
    return "; ".join(strays) or None


def stray_complaint(layout: Layout, name: str) -> str | None:
    given = layout.service(name).manifest().get("cards", [])
    if not (fault := describe(given, taken_cards(layout).get(name, []))):
        return None
    is_loose = layout.supervisor != "systemd" and len(given[0]) > 1
    return f"{fault}. {NEEDS_SYSTEMD if is_loose else _KEEP_TO_THEM}"


def _named(cards: Sequence[int]) -> str:
    return f"{'cards' if len(cards) > 1 else 'card'} {','.join(map(str, cards))}"


def _processes() -> _Processes:
    """Those that this login may look at."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            found[int(folder.name)] = int(parent), Path(os.readlink(folder / "cwd"))
    return found


def _family(processes: _Processes, work: Path, known: Sequence[int]) -> set[int]:
    """The processes in `work` and their children: Docker's are in no cgroup of ours."""
    places = {work, work.resolve()}
    family = {pid for pid, (_, folder) in processes.items() if folder in places or pid in known}
    while children := {pid for pid, (parent, _) in processes.items() if parent in family} - family:
        family |= children
    return family


def _open_files(processes: _Processes, work: Path, known: Sequence[int] = ()) -> Iterator[str]:
    for pid in _family(processes, work, known):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    yield os.readlink(f"/proc/{pid}/fd/{descriptor}")
