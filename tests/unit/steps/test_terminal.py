"""What reaches the terminal, and what happens when there is nowhere to write."""

import io
import logging
import subprocess
from types import SimpleNamespace

import pytest
from rich.console import Console

from inferfleet.steps import console
from inferfleet.steps.hooks import summary
from tests.support.controller import BIN

CODES = "\x1b]8;;http://x\x1b\\\x1b[8m\x1b[2J\x9b2J\u202e\x07\r"
STEERING = ("\x1b]", "\x1b[8m", "\x1b[2J", "\x9b", "\u202e", "\x07", "\r")


@pytest.fixture
def screen(monkeypatch):
    terminal = Console(
        file=io.StringIO(), force_terminal=True, color_system="standard", markup=False
    )
    monkeypatch.setattr(console, "console", terminal)
    monkeypatch.setattr(summary, "console", terminal)
    return terminal.file


def test_a_log_line_keeps_pyinfras_colours_and_no_other_code(screen):
    console.Log().emit(
        logging.makeLogRecord({"msg": f"\x1b[1mhost\x1b[0m {CODES}said", "levelno": 20})
    )

    assert "\x1b[1mhost" in screen.getvalue()
    assert [code for code in STEERING if code in screen.getvalue()] == []


def test_a_failed_step_is_not_said_to_have_done_nothing(screen):
    line = "\x1b[31mError: \x1b[0mexecuted 0 commands"
    console.Log().emit(logging.makeLogRecord({"msg": line, "levelno": 40}))

    assert "Failed" in screen.getvalue()


def test_the_closing_lines_hold_no_control_code(screen):
    run = SimpleNamespace(hosts=["h"], outsiders=[], failures={"h": CODES}, outcomes={"h": [CODES]})
    run.verdicts = [CODES]

    summary.show_problems(run, f"{CODES}said")

    assert "said" in screen.getvalue()
    assert [code for code in STEERING if code in screen.getvalue()] == []


def test_a_bar_holds_no_control_code(screen, monkeypatch):
    monkeypatch.setattr(console, "_lines", console._bar)

    with console.progress("starting") as report:
        report(f"{CODES}said")
        (shown,) = (task.description for task in console._bars.tasks)

    assert shown.endswith("said")
    assert [code for code in STEERING if code in shown] == []


@pytest.mark.parametrize(("where", "cause"), [(">&-", "it is closed"), (">/dev/full", "No space")])
def test_output_that_is_lost_is_a_failure(where, cause):
    done = subprocess.run(["sh", "-c", f"{BIN}/inferfleet recipes {where}"], capture_output=True)

    assert done.returncode == 1
    assert done.stderr.decode().startswith(f"Cannot write to standard output: {cause}")
