"""Offline jobs, with a stand-in for FastDeploy that answers each prompt in capitals."""

import json
import signal

import pytest

from tests.lab import observe
from tests.support.controller import json_lines
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab

SMALL = {"input_tokens": 8, "output_tokens": 4, "concurrency": 2}


def write(controller, service, prompts, **batch):
    (controller.folder / "prompts.txt").write_text("".join(f"{text}\n" for text in prompts))
    batch = {"input": "prompts.txt", **batch}
    controller.write_services(llm=service | {"workload": SMALL, "replicas": 2, "batch": batch})


def outputs(controller):
    return json_lines(controller.runs()[-1] / "llm.outputs.jsonl")


def asked(host):
    """The user's prompts that the engine has been given since the last look."""
    calls = json_lines(host.path("/etc/standin-calls.log"))
    host.path("/etc/standin-calls.log").write_text("")
    return sorted(call["prompt"] for call in calls if call["min_tokens"] == 1)


def test_prompts_are_spread_come_back_in_order_and_are_done_once(hosts, recipe):
    controller, service = recipe("ernie-batch-gaudi", hosts[:2])
    prompts = [f"say {number}" for number in range(9)] + ["say 0", 'it\'s "$HOME" é🦙\u2028']
    write(controller, service, prompts)
    bare = observe.files(hosts[0])
    assert "will run its share of 11 prompts" in controller.pyinfra("batch", "--dry").output
    assert observe.files(hosts[0]) == bare

    controller.pyinfra("batch", "-y")

    assert [row["text"] for row in outputs(controller)] == [text.upper() for text in prompts]
    assert [asked(host) for host in hosts[:2]] == [sorted(prompts[::2]), sorted(prompts[1::2])]
    assert controller.summary(hosts[0].address, "llm.batch")["completed"] == 6
    assert hosts[0].run("ls /opt/inferfleet/services; nft list tables") == ""

    assert "nothing is missing" in controller.inferfleet("batch", "-y").stdout
    assert len(controller.runs()) == 1

    write(controller, service, ["new", *reversed(prompts)])
    controller.pyinfra("batch", "-y")
    assert [row["text"] for row in outputs(controller)[:2]] == ["NEW", prompts[-1].upper()]
    assert [asked(host) for host in hosts[:2]] == [["new"], []]

    write(controller, service | {"request": {"temperature": 0.5}}, ["new"])
    controller.pyinfra("batch", "-y")
    assert asked(hosts[0]) == ["new"]


def test_the_recipe_times_synthetic_prompts_of_a_fixed_length(hosts, recipe):
    controller, service = recipe("ernie-batch-gaudi", hosts[:1])
    controller.write_services(llm=service | {"batch": {"prompts": 20}})

    controller.pyinfra("batch", "-y")

    record = json.loads((controller.runs()[-1] / "llm.batch.json").read_text())
    figures = record["hosts"][hosts[0].address]
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (20 * 1024, 20 * 128)
    calls = json_lines(hosts[0].path("/etc/standin-calls.log"))
    assert [call["min_tokens"] for call in calls] == [128] * (8 * 128 + 20)


def test_a_crash_or_a_bad_prompt_costs_no_other_output(hosts, recipe):
    host = hosts[0]
    controller, service = recipe("ernie-batch-gaudi", [host])
    prompts = ["a", "b", "c", "long " * 3000, "fatal", "f", "g"]
    write(controller, service, prompts, save_every=2)
    host.run("touch /etc/standin-fragile")

    crashed = controller.pyinfra("batch", "-y", status=1).output
    assert "Worker process has died" in crashed
    assert "4 of 7 outputs" in crashed
    assert [row.get("text") for row in outputs(controller)] == [
        "A",
        "B",
        "C",
        None,
        None,
        "F",
        None,
    ]

    host.run("rm /etc/standin-fragile")
    asked(host)
    again = controller.pyinfra("batch", "-y", status=1).output
    assert "turned down 1 of its prompts. Line 4: Input text is too long" in again
    assert set(asked(host)) == {prompts[3], "fatal", "g"}
    assert [row.get("error") for row in outputs(controller)].count(None) == 6

    write(controller, service | {"env": {"STANDIN_FAULT": "Invalid attention backend"}}, ["a"])
    assert "Likely cause: FD_ATTENTION" in controller.pyinfra("batch", "-y", status=1).output


@pytest.mark.parametrize("user", ["ops", "guest"])
def test_a_service_is_stopped_only_if_allowed_and_comes_back_unattended(hosts, recipe, user):
    host, visitor = hosts[:2]
    controller, service = recipe("ernie-batch-gaudi", [host], user=user)
    service |= {"open_internal_ports": user == "guest"}
    write(controller, service, ["a", "b"])
    controller.serve()

    refused = controller.pyinfra("batch", "-y", status=1).output
    assert 'service "llm" is running on what the batch needs. Set stop_service' in refused
    assert "No host was changed." in refused

    write(controller, service, ["a", "b"], stop_service=True)
    host.run("touch /etc/standin-slow")
    running = controller.start(controller.playbook_argv("batch", "-y"))
    wait_until(lambda: len(json_lines(host.path("/etc/standin-calls.log"))) == 4)
    running.send_signal(signal.SIGKILL)
    running.communicate()
    assert "llm is paused" in controller.pyinfra("status", "-y", status=1).output
    assert 'Service "llm.batch" runs on' in controller.serve(status=1).output
    if user == "ops":
        ports = observe.starts(host, service="llm.batch")[0]["internal_ports"]
        assert observe.reachable(host, host, ports) == ports
        assert observe.reachable(visitor, host, ports) == []

    host.run("rm /etc/standin-slow")
    wait_until(lambda: host.run("curl -sf 127.0.0.1:8001/v1/models", check=False))
    assert asked(host) == ["a", "b"]
    assert "llm is back" in controller.pyinfra("batch", "-y").output
    assert [row["text"] for row in outputs(controller)] == ["A", "B"]
    assert asked(host) == []
    assert "start and verify" not in controller.serve().output


def test_stopping_a_dead_batch_brings_back_another_fleets_service(hosts, recipe):
    host = hosts[0]
    controller, service = recipe("ernie-batch-gaudi", [host])
    controller.write_services(chat=service | {"workload": SMALL, "replicas": 2, "port": 8100})
    controller.serve()
    controller.env["FLEET"] = "offline.yaml"
    write(controller, service, ["a", "b"], stop_service=True)
    interrupt_a_batch(controller, host)
    # The job dies too, and its engine with it.
    host.run("kill -9 $(cat /opt/inferfleet/services/llm.batch/job/pid); pkill -9 -u inferfleet")

    controller.pyinfra("stop", "-y")

    assert wait_until(lambda: host.run("curl -sf 127.0.0.1:8101/v1/models", check=False))
    controller.pyinfra("remove", "-y")
    controller.env["FLEET"] = "fleet.yaml"
    assert host.run("ls /opt/inferfleet/services") == "chat"


def interrupt_a_batch(controller, host):
    host.run("touch /etc/standin-slow")
    asked(host)
    running = controller.start(controller.playbook_argv("batch", "-y"))
    wait_until(lambda: json_lines(host.path("/etc/standin-calls.log")))
    running.send_signal(signal.SIGINT)
    controller.finish(running, status=130)


def test_a_rerun_reports_a_service_that_did_not_come_back(hosts, recipe):
    host = hosts[0]
    controller, service = recipe("ernie-batch-gaudi", [host])
    write(controller, service, ["a", "b"], stop_service=True)
    controller.serve()
    interrupt_a_batch(controller, host)
    host.run("touch /etc/standin-broken; rm /etc/standin-slow")

    assert "llm did not come back" in controller.pyinfra("batch", "-y", status=1).output
    assert [row["text"] for row in outputs(controller)] == ["A", "B"]
    assert (controller.results(host.address, "llm.batch") / "replica-1/logs/workerlog.0").exists()


def test_a_host_that_was_left_out_is_cleared_when_it_returns(hosts, recipe):
    controller, service = recipe("ernie-batch-gaudi", hosts[:2])
    write(controller, service, ["a", "b", "c", "d"])
    interrupt_a_batch(controller, hosts[1])

    controller.pyinfra("batch", "-y", "--exclude", hosts[1].address)
    assert [row["text"] for row in outputs(controller)] == ["A", "B", "C", "D"]

    assert "nothing is missing" in controller.pyinfra("batch", "-y").stdout
    assert hosts[1].run("ls /opt/inferfleet/services; pgrep -u inferfleet", check=False) == ""
