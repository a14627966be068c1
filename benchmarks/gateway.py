"""What a shared gateway costs, how soon its address moves, and what affinity gains.

Run it as root from the project's folder: python -m benchmarks.gateway cost failover affinity.
`cost` needs haproxy, and the others need the lab.
"""

import argparse
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

from tests.support import haproxy, lab
from tests.support.controller import ENGINE, MODEL, free_port
from tests.support.pool import GATEWAY_PORT, can_connect
from tests.support.site import ADDRESS, Site

MOST_ADDED_MS, MOST_FAILOVER_SECONDS = 2, 5
KEY = "search-key"
# Each body's size, with how often it is sent.
BODIES = {"2 KB": (2_000, 1000), "2 MB": (2_000_000, 40), "10 MB": (10_000_000, 20)}
STREAMS, CHUNKS = 16, 1000
CUTS = 5
REPLICAS, CHATS, TURNS, AT_ONCE = 4, 12, 6, 2
# With flash attention, llama.cpp on the CPU takes longer over 42 new tokens than over 91.
ARGS = {"threads": 1, "ctx-size": 4096, "flash-attn": "off"}
WORDS = "river stone cloud market winter garden letter bridge window forest engine harbor"


def stream(connection: http.client.HTTPConnection, body: bytes) -> tuple[float, list[bytes]]:
    """The seconds to the first event, and all events."""
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"})
    reply = connection.getresponse()
    first = reply.readline()
    seconds = time.perf_counter() - began
    assert reply.status == 200, first
    return seconds, [first, *reply.read().split(b"\n\n")]


def chat(messages: list[dict[str, str]], tokens: int) -> bytes:
    fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "temperature": 0}
    return json.dumps({"messages": messages, **fields, "model": "chat"}).encode()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


@contextmanager
def scripted(folder: Path, per_token: float) -> Iterator[int]:
    port = free_port()
    argv = [sys.executable, str(ENGINE), "--port", str(port), "--per-token", str(per_token)]
    (folder / "requests.log").unlink(missing_ok=True)
    (folder / "requests.log").symlink_to("/dev/null")
    with subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL) as engine:
        try:
            lab.wait_until(lambda: can_connect("127.0.0.1", port))
            yield port
        finally:
            engine.kill()


def cost(folder: Path) -> bool:
    """Each request through the gateway has a twin that goes straight to the engine."""
    added = {}
    with scripted(folder, per_token=0.005) as port, haproxy.running_gateway() as gateway:
        teams = {"search": haproxy.team(KEY, concurrent=100, requests_per_minute=100_000)}
        gateway.load({"chat:a": haproxy.backend("chat", [port])}, teams, affinity=True)
        direct, through = http.client.HTTPConnection("127.0.0.1", port), gateway.connect()
        for name, (size, count) in BODIES.items():
            text = 'Say "hello" to the world, and then go on with the story for a while.\n'
            turns = [("system", "Be brief."), ("user", text * (size // (len(text) + 3)))]
            body = chat([{"role": role, "content": content} for role, content in turns], 1)
            before = cpu_seconds(gateway.worker)
            pairs = [(stream(direct, body)[0], stream(through, body)[0]) for _ in range(count)]
            cpu = (cpu_seconds(gateway.worker) - before) / count
            more = [1000 * (ours - peer) for peer, ours in pairs]
            peer, added[name] = 1000 * median(one for one, _ in pairs), median(more)
            print(
                f"{name}: {added[name]:.2f} ms more to the first token (p95 "
                f"{quantiles(more, n=20)[-1]:.2f}), {1 + added[name] / peer:.1f} times the "
                f"{peer:.2f} ms with no gateway; {1000 * cpu:.2f} ms of CPU"
            )

        def long_reply(_: int) -> int:
            with closing(gateway.connect()) as connection:
                return len(stream(connection, chat([{"role": "user", "content": "Go"}], CHUNKS))[1])

        before = cpu_seconds(gateway.worker)
        with ThreadPoolExecutor(STREAMS) as pool:
            chunks = sum(pool.map(long_reply, range(STREAMS)))
        print(f"a chunk: {1e6 * (cpu_seconds(gateway.worker) - before) / chunks:.0f} µs of CPU")
    return added["2 KB"] < MOST_ADDED_MS


def failover(folder: Path) -> bool:
    """From the cut to the end of the first request that succeeds."""
    with lab.running(3) as (host, *doors):
        site, times = Site(folder, [host], doors), []
        site.release("chat", "old", 8000)
        site.serve()
        for _ in range(CUTS):
            (holder,) = lab.wait_until(lambda: len(site.holders()) == 1 and site.holders())
            with holder.cut_off():
                began = time.monotonic()
                lab.wait_until(lambda: site.ask("chat", KEY, timeout=0.2) == host.name)
                times.append(time.monotonic() - began)
            # Until the host that was cut off has checked its replicas, and been checked.
            time.sleep(10 + random.random())
    print(f"failover: {min(times):.1f} to {max(times):.1f} s, in {CUTS} cuts")
    return max(times) < MOST_FAILOVER_SECONDS


def converse(seed: int) -> list[tuple[float, dict[str, Any]]]:
    """For each turn after the first: the time to its first token, and llama.cpp's own counts."""
    choose, turns = random.Random(seed).choices, []
    messages = [{"role": "system", "content": "You are a helpful assistant. " * 10}]
    with closing(http.client.HTTPConnection(ADDRESS, GATEWAY_PORT, timeout=300)) as connection:
        for turn in range(TURNS):
            words = choose(WORDS.split(), k=30 if turn else 300)
            messages.append({"role": "user", "content": " ".join(words)})
            seconds, lines = stream(connection, chat(messages, 8))
            events = [json.loads(line.strip()[6:]) for line in lines if b"data: {" in line]
            said = (one["delta"].get("content") or "" for e in events for one in e["choices"])
            messages.append({"role": "assistant", "content": "".join(said)})
            turns.append((seconds, events[-1]["timings"]))
    return turns[1:]


def affinity(folder: Path) -> bool:
    """Both settings get the same chats, and engines that have just started."""
    found = {}
    with lab.running(2) as (host, door):
        site = Site(folder, [host], [door])
        site.services["chat"] = {
            **{"group": "pool", "engine": "llamacpp", "model": MODEL, "served_name": "chat"},
            **{"replicas": REPLICAS, "gateway": "main", "args": ARGS},
            "workload": {"input_tokens": 16, "output_tokens": 4, "concurrency": 2, "requests": 4},
        }
        for has_affinity in (False, True):
            site.gateway["affinity"] = has_affinity
            site.services["chat"]["env"] = {"RELEASE": has_affinity}
            site.save()
            site.serve()
            lab.wait_until(site.holders)
            with ThreadPoolExecutor(AT_ONCE) as pool:
                turns = [turn for one in pool.map(converse, range(CHATS)) for turn in one]
            computed, cached = (sum(t[key] for _, t in turns) for key in ("prompt_n", "cache_n"))
            found[has_affinity] = seconds, _ = mean(seconds for seconds, _ in turns), computed
            print(
                f"affinity {has_affinity}: {cached / (cached + computed):.0%} of the prompts "
                f"cached, {computed:,} tokens computed, {seconds:.2f} s to a first token"
            )
    time_ratio, token_ratio = (on / off for off, on in zip(found[False], found[True], strict=True))
    print(f"affinity: {time_ratio:.2f} times the time, {token_ratio:.2f} times the tokens")
    return token_ratio < 1


def main() -> None:
    parts = {part.__name__: part for part in (cost, failover, affinity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    met = []
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[name](Path(folder)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
