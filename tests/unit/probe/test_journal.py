"""An engine's log, from a journalctl that behaves as that of Ubuntu 22.04 and RHEL 8."""

import json
import sys

import pytest

from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service import supervisors, tailing

JOURNALCTL = """
import json, sys
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
entries = list(enumerate(json.load(open(sys.argv[0] + ".json"))))
count = int(options.get("--lines", len(entries)))
if "--after-cursor" in options:
    entries = entries[int(options["--after-cursor"]) + 1 :]
elif "--since" in options:
    entries = entries[int(float(options["--since"][1:])) :][:count]
else:
    entries = entries[-count:]
for second, said in entries:
    entry = {"__CURSOR": str(second), "__REALTIME_TIMESTAMP": f"{second}000000", "MESSAGE": said}
    print(json.dumps(entry, ensure_ascii=False) if options.get("--output") == "json" else said)
if entries and "--show-cursor" in options:
    print("-- cursor:", entries[-1][0])
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Gives the journal a line for each second. The service was started in second 2."""
    program = tmp_path / "journalctl"
    program.write_text(f"#!{sys.executable} -S{JOURNALCTL}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ServiceFolder, "state", lambda _: {"started": 2.0})
    monkeypatch.setattr(ServiceFolder, "replicas", lambda _: [0])
    return lambda *lines: (tmp_path / "journalctl.json").write_text(json.dumps(lines))


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path, "systemd")


def test_a_long_log_is_cut_to_its_end(write, layout, monkeypatch):
    monkeypatch.setattr(supervisors, "MAX_LOG_LINES", 2)
    write("old", "old", "loading", "serving", "out of memory")

    assert supervisors.engine_log(layout.service("llm"), 0) == "serving\nout of memory\n"


def test_a_log_begins_at_the_start_and_keeps_odd_lines(write, layout):
    write("old", "old", list(b"\x1b[31mred \xff"), "", "a\u2028b")

    assert supervisors.engine_log(layout.service("llm"), 0) == "\x1b[31mred \ufffd\n\na\u2028b\n"


@pytest.mark.parametrize(("state", "is_running"), [("reload", True), ("auto-restart", False)])
def test_a_unit_that_reloads_is_running(monkeypatch, state, is_running):
    monkeypatch.setattr(supervisors, "_output", lambda *_: f"SubState={state}")

    assert supervisors.unit_state("a.service").running == is_running


def test_following_begins_with_the_last_lines(write, layout):
    write(*"abcdefg")
    first = tailing.read_logs(layout, ["llm"], {}, backlog=2)
    write(*"abcdefgh")
    second = tailing.read_logs(layout, ["llm"], first["cursors"], backlog=2)

    assert (first["lines"], second["lines"]) == ({"llm@0": ["f", "g"]}, {"llm@0": ["h"]})
