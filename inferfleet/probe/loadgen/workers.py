"""Runs lanes in processes that do nothing else, so that no other work disturbs their timing.

Each is forked, writes its own records, and tells its parent how it is doing. It ends as soon as
it finds that nobody is listening.
"""

from __future__ import annotations

import asyncio
import gc
import json
import os
import pickle
import signal
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, Protocol

from inferfleet.probe.errors import Failure
from inferfleet.probe.llm.client import Record
from inferfleet.probe.loadgen.polling import resting_loop
from inferfleet.probe.masking import mask
from inferfleet.probe.quality.flaws import LEAST_TOKENS
from inferfleet.probe.stats.tally import Tally

HEARTBEAT_SECONDS = 0.1
# The share of a core at which a process no longer reads each token as it arrives.
FULL = 0.8
# The heartbeats for which it must be that busy.
_SUSTAINED = 10
# The latest replies of each lane, whose endings are read once the load is over.
_KEPT_ENDINGS = 256


class Lane(Protocol):
    """Sends requests to one replica, and has each one's record kept."""

    @property
    def replica(self) -> int: ...

    async def send(self, began: float, keep: Callable[[Record], None]) -> None: ...


@dataclass(frozen=True)
class Ledger:
    """Where records go. Their times count from `origin`."""

    origin: float
    stage: int
    files: Mapping[int, Path]
    secrets: Collection[str] = field(repr=False)


@dataclass
class Heartbeat:
    done: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    # By how many seconds, on average, its timer has fired late.
    lag: float = 0
    # By replica, with the last heartbeat alone.
    tallies: dict[int, Tally] | None = None
    endings: dict[int, deque[str]] = field(default_factory=dict)


class Overloaded(Exception):
    """A process has had more to do than one core can."""


async def run_lanes(
    shares: Sequence[Sequence[Lane]], ledger: Ledger, count: Callable[[int], None], may_grow: bool
) -> list[Heartbeat]:
    """Returns the last heartbeat of each share's process. Overloaded is raised if `may_grow`."""
    done, workers, followers = [0] * len(shares), [], []

    async def follow(number: int, channel: socket.socket) -> Heartbeat:
        reader, writer = await asyncio.open_connection(sock=channel)
        recent = [Heartbeat()]
        try:
            while recent[-1].tallies is None:
                recent = [*recent[-_SUSTAINED:], await _receive(reader)]
                done[number] = recent[-1].done
                count(sum(done))
                if may_grow and recent[-1].tallies is None and _is_full(recent):
                    raise Overloaded
        finally:
            writer.close()
        return recent[-1]

    try:
        for number, lanes in enumerate(shares):
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                _work(lanes, ledger, theirs)
            theirs.close()
            workers.append(pid)
            followers.append(asyncio.ensure_future(follow(number, ours)))
        return list(await asyncio.gather(*followers))
    finally:
        for follower in followers:
            follower.cancel()
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _is_full(recent: Sequence[Heartbeat]) -> bool:
    first, last = recent[0], recent[-1]
    busy = (last.cpu_seconds - first.cpu_seconds) / (last.seconds - first.seconds)
    return len(recent) > _SUSTAINED and busy > FULL


async def _receive(reader: asyncio.StreamReader) -> Heartbeat:
    try:
        size = int.from_bytes(await reader.readexactly(8), "big")
        message: Heartbeat | str = pickle.loads(await reader.readexactly(size))
    except asyncio.IncompleteReadError:
        raise Failure("a process of the load client was killed. Is memory short?") from None
    if isinstance(message, str):
        raise Failure(message)
    return message


def _send(channel: socket.socket, message: Heartbeat | str) -> None:
    data = pickle.dumps(message)
    try:
        channel.sendall(len(data).to_bytes(8, "big") + data)
    except OSError:
        os._exit(1)


def _work(lanes: Sequence[Lane], ledger: Ledger, channel: socket.socket) -> NoReturn:
    try:
        _leave_parent(keep=channel.fileno())
        _send(channel, resting_loop().run_until_complete(_send_lanes(lanes, ledger, channel)))
    except OSError as error:
        _send(channel, f"cannot keep the records: {error.strerror}.")
    except Failure as failure:
        _send(channel, str(failure))
    except Exception:
        _send(channel, f"inferfleet has a bug here. Please report:\n{traceback.format_exc()}")
    finally:
        os._exit(0)


def _leave_parent(keep: int) -> None:
    # Or the collector would copy the parent's memory, and close descriptors that are ours by then.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whoever waits for the end of one of the parent's pipes would wait for us too.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, keep}:
        with suppress(OSError):
            os.close(descriptor)


async def _send_lanes(lanes: Sequence[Lane], ledger: Ledger, channel: socket.socket) -> Heartbeat:
    heartbeat, began, cpu = Heartbeat(), time.perf_counter(), time.process_time()
    tallies = {lane.replica: Tally() for lane in lanes}
    endings = {replica: deque[str](maxlen=_KEPT_ENDINGS) for replica in tallies}
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    files = {replica: os.open(path, flags, 0o644) for replica, path in ledger.files.items()}

    def keep(replica: int, record: Record) -> None:
        start, duration = round(record.start - ledger.origin, 6), round(record.duration, 6)
        error = record.error and mask(record.error, ledger.secrets)
        record = replace(record, start=start, duration=duration, error=error)
        tallies[replica].add(record, ledger.stage)
        heartbeat.done += 1
        if not error and record.output_tokens >= LEAST_TOKENS:
            endings[replica].append(record.ending)
        if replica in files:
            fields = {"stage": ledger.stage, **vars(record)}
            del fields["ending"]
            row = json.dumps(fields, separators=(",", ":"))
            # In one write, so that the lines of two processes do not mix.
            os.write(files[replica], row.encode() + b"\n")

    sending = asyncio.gather(*(lane.send(began, partial(keep, lane.replica)) for lane in lanes))
    lateness, beats = 0.0, 0
    while not sending.done():
        due = time.perf_counter() + HEARTBEAT_SECONDS
        await asyncio.wait([sending], timeout=HEARTBEAT_SECONDS)
        now, beats = time.perf_counter(), beats + 1
        lateness += max(0, now - due)
        heartbeat.seconds, heartbeat.cpu_seconds = now - began, time.process_time() - cpu
        heartbeat.lag = lateness / beats
        if not sending.done():
            _send(channel, heartbeat)
    sending.result()
    return replace(heartbeat, tallies=tallies, endings=endings)
