"""A host whose processes all stand still, while its kernel keeps the connections open."""

import signal
from contextlib import contextmanager

import pytest

from inferfleet.steps.context.agent_client import GIVE_UP_SECONDS
from tests.lab import observe
from tests.support.disks import send
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab


@contextmanager
def frozen(host):
    pids = host._pids("*")
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)


def test_a_frozen_host_is_given_up_on_and_a_rerun_finishes(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write(args={"first-token": 2})
    serving = controller.start(controller.playbook_argv("serve", "-y"))
    wait_until(lambda: observe.requests(host))

    with frozen(host):
        ended = controller.finish(serving, status=1, timeout=GIVE_UP_SECONDS + 60)
        assert "unreachable" in controller.inferfleet("status", status=1).stdout

    assert "nothing came for 60 s. Connecting again." in ended.stderr
    assert ended.row(host.address)[3] == "unreachable"
    assert controller.serve().row(host.address)[3] == "serving"
