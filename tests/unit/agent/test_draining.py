"""When a gateway is done with a host."""

import pytest

from inferfleet.probe.layout import Layout
from inferfleet.probe.service import gateways


@pytest.mark.parametrize(
    ("present", "replaced", "left"),
    [
        (("MAINT", 2), None, 2),
        (("MAINT", 0), None, 0),
        (("MAINT", 1), ("UP", 3), 4),
        pytest.param(("MAINT", 0), ("UP", 0), 1, id="a kept connection may still bring one"),
        pytest.param(("MAINT", 0), ("MAINT", 0), 0, id="it was drained before the reload"),
        pytest.param(("MAINT", 0), (None, 3), 1, id="in 2.4 a replaced worker lists nothing"),
    ],
)
def test_a_drain_waits_for_every_worker_that_can_reach_the_host(
    monkeypatch, present, replaced, left
):
    workers = {pid: state for pid, state in ((20, present), (10, replaced)) if state}

    def tell(gateway, command):
        if command == "show proc":
            return "".join(f"{pid}  worker  0\n" for pid in workers)
        status, streams = workers[int(command.split()[0].removeprefix("@!"))]
        rows = f"b,n1:80,{status},{streams}\nb,n2:80,UP,9\n" if status else ""
        return f"# pxname,svname,status,scur\n{rows}"

    monkeypatch.setattr(gateways, "tell", tell)

    assert gateways.streams(Layout(), "llm", "n1:") == left
