"""Overloads and freezes an engine, and reads what its watchdog has made of that."""

import http.client
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.support.controller import json_lines
from tests.support.lab import wait_until


def verdict(home, replica=0):
    return json.loads((home / f"verdicts/{replica}.json").read_text())


def deeds(root, service="llm"):
    """The events that the watchdog has added to a host's history."""
    entries = json_lines(root / "history.jsonl")
    return [e["event"] for e in entries if (e["operator"], e["service"]) == ("watchdog", service)]


def await_deeds(root, expected, seconds=60, service="llm"):
    wait_until(lambda: len(deeds(root, service)) >= len(expected), seconds)
    assert deeds(root, service) == expected


def await_healing(host, since, cause, seconds=60, root="/opt/inferfleet"):
    """Wait until a lab host's rank has passed again. Returns how many deeds there are by then.

    A worker that is back before its old head has ended may have joined that, and starts once more.
    """
    root, lost = host.path(root), ["lost a rank", "restarted"]
    wait_until(lambda: "passed" in deeds(root)[since:], seconds)
    expected = {"lost a rank": [lost], "hung": [["hung", "restarted"]]}
    *events, last = deeds(root)[since:]
    is_worker = json.loads((root / "services/llm/current/release.json").read_text())["rank"][
        "index"
    ]
    assert last == "passed"
    assert events in expected.get(cause, [[cause], [cause, *lost * bool(is_worker)]])
    return since + len(events) + 1


def complete(port, prompt, tokens, patience, **fields):
    """The reply's text. Raises if there is none in time."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **fields}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=patience)) as connection:
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status != 200:
        raise http.client.HTTPException(f"HTTP {reply.status}: {text[:200]}")
    return text


def overload(port, rate, seconds, words, tokens, long_words, patience):
    """Requests arrive at `rate`, however slow the server is, and one in ten has a long prompt.

    Every other one is streamed, and each gives up after `patience`. Returns how they have ended.
    """
    chance, endings, threads = random.Random(0), Counter(), []

    def ask(number, prompt):
        kind = "long" if number % 10 == 0 else "short"
        try:
            complete(port, prompt, tokens, patience, stream=bool(number % 2))
            endings[kind] += 1
        except (OSError, http.client.HTTPException) as error:
            endings["gave up" if isinstance(error, TimeoutError) else repr(error)] += 1

    began = time.monotonic()
    for number in range(round(rate * seconds)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        vocabulary = ["red", "house", "river", "stone", "green", "time", "water", "small"]
        prompt = " ".join(chance.choices(vocabulary, k=long_words if number % 10 == 0 else words))
        threads.append(threading.Thread(target=ask, args=(number, prompt)))
        threads[-1].start()
    for thread in threads:
        thread.join()
    return endings


def overload_thrice(local, seconds, long_words, patience):
    """At three times the rate that the deploy has measured, with the same sizes."""
    summary = local.summary("@local")
    words, tokens = (
        summary[f"total_{w}_tokens"] // summary["completed"] for w in ("input", "output")
    )
    rate = 3 * summary["request_throughput"]
    return overload(local.port, rate, seconds, words, tokens, long_words, patience)


def freeze(local, name):
    """Stop the process whose name begins so. Returns the seconds until the engine is in service."""
    names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in local.processes()}
    (pid,) = (pid for pid, own in names.items() if own.startswith(name))
    earlier, began = deeds(local.root), time.monotonic()
    os.kill(pid, signal.SIGSTOP)
    await_deeds(local.root, [*earlier, "hung", "restarted", "passed"], seconds=900)
    return time.monotonic() - began
