"""What a run prints for a script, a pipe and a terminal."""

import json
import os
import pty
import re
import socket
import subprocess
from contextlib import suppress

from tests.support.controller import BIN, Controller

COLOUR = re.compile(r"\x1b\[(\d+;)*([349]|10)\d(;\d+)*m")


def on_a_terminal(controller, *arguments, typed=b"", **env):
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    env = controller.env | {"TERM": "xterm-256color", "NO_COLOR": ""} | env
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        [BIN / "inferfleet", *arguments], cwd=controller.folder, env=env, **streams
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while block := os.read(ours, 1 << 16):
                shown += block
    os.close(ours)
    return shown.decode()


def test_a_run_speaks_json_and_writes_scrape_targets(local):
    local.write()

    served = local.inferfleet("serve", "-y", "--json")

    summary, (row,) = served.json, served.json["services"]
    assert (summary["succeeded"], summary["dry"], summary["failures"]) == (True, False, {})
    assert (row["host"], row["state"], row["release"]) == (
        "@local",
        "serving",
        local.link("current"),
    )
    assert row["figures"]["output_throughput"] == local.summary("@local")["output_throughput"]
    assert (local.folder / summary["report"]).exists()
    assert "\x1b" not in served.output

    local.inferfleet("status", "--targets", "targets.json")
    (target,) = json.loads((local.folder / "targets.json").read_text())
    assert target["targets"] == [f"127.0.0.1:{local.port}"]

    local.write(args={"exit-at-start": 3})
    failed = local.inferfleet("serve", "-y", "--json", status=1).json
    assert (failed["succeeded"], failed["services"][0]["release"]) == (False, row["release"])
    assert "exit status 3" in failed["failures"]["@local"]


def test_a_terminal_gets_colour_unless_it_asks_for_none(local):
    local.write(args={"exit-at-start": 3})

    coloured = on_a_terminal(local, "serve", typed=b"no\n")
    plain = on_a_terminal(local, "serve", "-y", NO_COLOR="1")

    assert COLOUR.search(coloured)
    assert "exit status 3" in plain
    assert not COLOUR.search(plain)


def test_pyinfras_own_output_needs_v_or_pyinfra_itself(local):
    local.write()

    *planned, steps = local.inferfleet("serve", "--dry").stderr.splitlines()

    assert {line[: len("[@local] will ")] for line in planned} == {"[@local] will "}
    assert steps == "Steps to run: stage, roll out, collect results."
    assert local.inferfleet("stop", "--dry", "-y").stderr == "Nothing to do.\n"
    assert local.inferfleet("history").stderr == ""
    for loud in (local.inferfleet("serve", "--dry", "-v"), local.pyinfra("serve", "--dry")):
        assert "--> Detected changes" in loud.stderr


def test_the_prompt_says_what_is_coming_and_only_enter_goes_ahead(local):
    local.write()

    declined = on_a_terminal(local, "serve", typed=b"y\n", NO_COLOR="1")

    assert re.search("(?s)will write release.*Steps to run.*Press Enter.*Not confirmed", declined)
    assert local.starts() == []

    confirmed = on_a_terminal(local, "serve", typed=b"\n", NO_COLOR="1")

    assert "llm: ready" in confirmed
    assert not re.search("-->|Success|Detected changes|Grand total|serve.py", confirmed)


def test_a_quiet_run_still_says_why_it_cannot_connect(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        ssh = {"port": refusing.getsockname()[1], "known_hosts": "known"}
        controller = Controller(tmp_path, ["127.0.0.1"], ssh)
        controller.write()

        said = controller.inferfleet("serve", "-y", status=1).stderr

    assert re.search("127.0.0.1: cannot connect: .*refused", said), said
    assert "-->" not in said
