"""What a run meets on a real host: ports, locks, jobs that outlive it, and other services."""

import signal

import pytest

from tests.lab import observe
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture
def host(hosts):
    return hosts[0]


@pytest.fixture
def controller(host, fleet_of):
    return fleet_of([host])


def test_a_taken_port_is_refused_while_the_old_server_still_runs(host, controller):
    controller.write()
    controller.serve()
    pid = observe.unit(host, "MainPID")

    controller.write(port=22)
    refused = controller.serve(status=1)

    assert "services.llm.port: port 22 is in use" in refused.output

    host.run(f"systemd-run --unit=stranger python3 -m http.server -b 127.0.0.2 {controller.port}")
    try:
        wait_until(lambda: host.run(f"curl -sI 127.0.0.2:{controller.port}", check=False))
        controller.write(bind="127.0.0.2")
        assert "No host was changed" in controller.serve(status=1).output
    finally:
        host.run("systemctl stop stranger")
    assert observe.unit(host, "MainPID") == pid


def test_the_next_run_finishes_one_that_was_killed(hosts, fleet_of):
    controller = fleet_of(hosts)
    controller.write(args={"first-token": 0.4})
    serving = controller.start(controller.playbook_argv("serve", "-y", "--parallel", "1"))
    wait_until(lambda: all(observe.requests(host) for host in hosts))

    serving.kill()

    controller.finish(serving, status=-signal.SIGKILL)
    assert controller.serve().output.count("without a restart") == 3
    for host in hosts:
        assert len(observe.starts(host)) == 1
        assert controller.summary(host.address)["completed"] == 8


def test_a_second_operator_is_turned_away(host, controller):
    controller.write(args={"hang": True})
    first = controller.start(controller.playbook_argv("serve", "-y"))
    wait_until(lambda: observe.requests(host))

    second = controller.pyinfra("stop", "-y", status=1)

    assert "is deploying to this host" in second.output
    assert observe.unit(host, "ActiveState") == "active"
    first.terminate()
    controller.finish(first, status=143)


def test_the_working_folder_follows_files(host, controller):
    (controller.folder / "conf").mkdir()
    for name in ("conf/a", ".env"):
        (controller.folder / name).write_text("ours")
    script = 'mkdir -p conf && exec python3 engine.py --port "$0"'
    command, work = ["sh", "-c", script, "{port}"], f"{observe.SERVICE}/work/0"
    controller.write(command=command)
    controller.serve()

    controller.write(command=command, files=["engine.py", "conf", ".env"])
    controller.serve()
    controller.serve()
    assert host.run(f"cat {work}/conf/a {work}/.env") == "oursours"
    assert len(observe.starts(host)) == 2

    controller.write(command=command)
    controller.serve()
    assert host.run(f"find {work} -type l") == f"{work}/engine.py"


def test_a_service_that_dies_as_its_neighbour_starts_fails_the_run(host, controller):
    script = 'pkill -9 -f "[p]ort 9001"; exec python3 engine.py --port "$0"'
    greedy = controller.service(port=9002, command=["sh", "-c", script, "{port}"])
    controller.write_services(first=controller.service(port=9001), second=greedy)

    failed = controller.serve(status=1)

    assert "first: the engine exited while another service started" in failed.output
    assert controller.summary(host.address, "first")["state"] == "failed"
    assert controller.summary(host.address, "second")["state"] == "serving"
