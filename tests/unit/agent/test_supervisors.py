"""What old and new supervisors say, as it is read."""

import pytest

from inferfleet.agent.host import kernel
from inferfleet.probe.service.supervisors import _supervisord_state


@pytest.mark.parametrize(
    ("line", "how"),
    [
        ("exited: engine (exit status 3; not expected)", "exit status 3"),
        ("stopped: engine (terminated by SIGTERM)", "terminated by SIGTERM"),
        ("exited: engine (by SIGSEGV (core dumped); not expected)", "by SIGSEGV (core dumped)"),
    ],
)
def test_how_an_engine_has_ended_is_read_whole(tmp_path, line, how):
    (tmp_path / "supervisord.log").write_text(f"INFO {line}\n")

    assert _supervisord_state(tmp_path).last_exit == how


def test_a_boot_is_awaited_where_systemctl_does_not_wait(monkeypatch):
    states = iter(["initializing\n", "starting\n", "degraded\n", "asked again"])
    monkeypatch.setattr(kernel, "run", lambda *argv, check: next(states))
    monkeypatch.setattr(kernel.time, "sleep", lambda seconds: None)

    kernel.await_boot(None)

    assert list(states) == ["asked again"]
