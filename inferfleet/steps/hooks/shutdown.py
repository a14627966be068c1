"""Watches over a pyinfra run, so that it ends with one summary and an honest exit status.

Left alone, pyinfra exits with 0 after Ctrl-C, and after an answer other than Enter at its prompt.
"""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import gevent
from pyinfra import config, state
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.state import StateStage

from inferfleet.errors import Failure
from inferfleet.results.terminal.status import DRIFTED
from inferfleet.steps.console import Log, clear_bars, take_over_log
from inferfleet.steps.context.run import PreflightError, Run
from inferfleet.steps.hooks import summary
from inferfleet.steps.hooks.pyinfra_patches import take_shortcuts
from inferfleet.steps.hooks.recording import record_run
from inferfleet.steps.ssh.connections import share_bastions

UNCHANGED = "No host was changed."
_AFTER_INTERRUPTION: dict[str | None, str] = {
    "benchmark": "The benchmark goes on to its end on the hosts: fetch it with collect.",
    "tune": (
        "Within a minute each host ends its trial by itself, and starts what was paused. "
        "Behind a gateway, run serve then to send it requests again."
    ),
}


@contextmanager
def guard(run: Run) -> Iterator[None]:
    """Encloses all that pyinfra does after loading the inventory, its exit included."""
    log = take_over_log(run.hosts if run.is_crowded else ())
    _handle_signals(run)
    take_shortcuts()
    share_bastions()
    # Without -y pyinfra would ask whether to go on after each failure, even under --dry.
    state.should_raise_failed_hosts = None
    if not (run.options["yes"] or run.options["json_output"]):
        config.FAIL_PERCENT = run.options["fail_percent"]
    ending: BaseException | None = None
    # What has been imported stays, so there is no garbage to look for in it.
    gc.freeze()
    try:
        yield
    except BaseException as error:
        ending = error
    finally:
        run.tasks.kill(timeout=5)
        clear_bars()
        log.flush()
        for plan in (*run.plans.values(), *run.outsiders):
            plan.agent.close()
    status = _conclude(run, log, ending)
    # Or Python would go through every object once more, only to exit.
    gc.freeze()
    raise SystemExit(status)


def _handle_signals(run: Run) -> None:
    main = gevent.getcurrent()

    def leave() -> None:
        # pyinfra disconnects through its pool, and would wait for a free slot.
        if state.initialised:
            state.pool.kill(block=False)
        if gevent.getcurrent() is main:
            raise SystemExit
        main.throw(SystemExit)

    def interrupt(number: int, frame: FrameType | None) -> None:
        if run.interrupted_by:
            return
        run.interrupted_by = number
        if gevent.getcurrent() is main:
            leave()
        # Raised here, it could land in one of paramiko's threads and go no further.
        gevent.get_hub().loop.run_callback_threadsafe(leave)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _conclude(run: Run, log: Log, ending: BaseException | None) -> int:
    executed = state.current_stage >= StateStage.Execute
    _note_other_failures(run, log)
    # pyinfra wraps what it catches.
    cause = getattr(ending, "exception", ending)
    verdict, unexpected = _verdict(run, cause, executed)
    try:
        record_run(run, failed=bool(verdict or run.failures or run.verdicts or unexpected))
    except Failure as failure:
        verdict = verdict or str(failure)
    if run.report and run.goal in (None, "check") and not (unexpected or run.interrupted_by):
        return summary.show_report(run, None if verdict == UNCHANGED else verdict)
    is_whole = not (unexpected or run.interrupted_by) and verdict in (None, UNCHANGED)
    if is_whole and (run.status or (run.goal is None and run.asks_for("status"))):
        return summary.show_status(run)
    exit_status = 1 if verdict or run.failures or run.verdicts or unexpected else 0
    exit_status = 128 + run.interrupted_by if run.interrupted_by else exit_status
    if run.asks_for("summary") == "json":
        summary.show_summary_as_json(run, verdict, exit_status)
    elif run.goal == "report history" and is_whole:
        summary.show_history(run)
    elif run.goal == "report usage":
        summary.show_usage(run)
    elif run.goal in ("show logs", "watch"):
        verdict = None if run.interrupted_by else verdict
    elif executed or (run.dry and not verdict and not run.serves):
        summary.show_results(run)
    summary.show_problems(run, verdict)
    if unexpected and ending:
        raise ending
    return (
        DRIFTED if not exit_status and run.is_set("exit_code") and _has_work(run) else exit_status
    )


def _has_work(run: Run) -> bool:
    """Fetching results is none, or a new controller would always have some."""
    operations = (
        one.operation_meta for host in state.active_hosts for one in state.ops[host].values()
    )
    ours = set(map(id, run.operations))
    return bool(run.actions) or any(one.will_change for one in operations if id(one) not in ours)


def _verdict(run: Run, cause: object, executed: bool) -> tuple[str | None, bool]:
    """What to say last, and whether pyinfra should go on to report `cause` in its own way."""
    if run.interrupted_by:
        undo = ", or rollback to undo it" if run.serves else ""
        advice = _AFTER_INTERRUPTION.get(run.goal, f"Run it again to finish what was begun{undo}.")
        return f"Interrupted. {advice if executed else UNCHANGED}", False
    if isinstance(cause, PreflightError | Failure) and not executed:
        return f"{cause}\n{UNCHANGED}".strip(), False
    if type(cause) is PyinfraError and state.initialised and state.failed_hosts:
        # "No hosts remaining!", which adds nothing to the failures themselves.
        return None if executed else UNCHANGED, False
    # pyinfra exits with 1 if a host has failed.
    expected_statuses = (None, 0, 1) if run.failures else (None, 0)
    exited = isinstance(cause, SystemExit) and cause.code in expected_statuses
    at_prompt = run.will_prompt and state.current_stage == StateStage.Prepare
    if at_prompt and (exited or isinstance(cause, EOFError)):
        return f"Not confirmed: only Enter goes ahead. {UNCHANGED}", False
    return None, not (cause is None or exited)


def _note_other_failures(run: Run, log: Log) -> None:
    """Hosts that pyinfra failed by itself: at connection, or in one of its own operations."""
    if not state.initialised:
        return
    for host in state.failed_hosts:
        prefix = f"[{host.name}]"
        said = (line.removeprefix(prefix).strip() for line in log.errors if line.startswith(prefix))
        if host in state.activated_hosts:
            run.failures.setdefault(host.name, "an operation failed; its output is above.")
        else:
            run.failures.setdefault(host.name, f"cannot connect: {next(said, 'no reason')}")
