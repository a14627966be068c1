"""Gaudi replicas are held to their cards, and those that they have taken are read back."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from inferfleet.accelerators import Hardware
from inferfleet.accelerators.system import System
from inferfleet.agent.background import batches
from inferfleet.agent.process import supervisord
from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure
from inferfleet.plan.release.confinement import confinement_problems
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.drift import file_drift
from inferfleet.probe.devices import confining, drop_ins
from inferfleet.probe.devices.usage import stray_complaint, taken_cards
from inferfleet.probe.layout import Layout
from inferfleet.steps.context.gate_failure import GateFailure
from inferfleet.steps.deploy.start import await_ready
from tests.support.accelerated import MODULES
from tests.support.rendering import CPU, GAUDI, NVIDIA
from tests.unit.plan.test_plan import host_serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this runs on hosts")

IMAGE = {"runtime": {"image": "a/b:0.26.0"}}


@pytest.fixture(autouse=True)
def board(tmp_path, monkeypatch):
    monkeypatch.setattr(confining, "CARDS", tmp_path / "class")
    monkeypatch.setattr(confining, "NODES", tmp_path / "accel")
    confining.NODES.mkdir()
    for index, module in enumerate(MODULES):
        (confining.CARDS / f"accel{index}/device").mkdir(parents=True)
        (confining.CARDS / f"accel{index}/device/module_id").write_text(f"{module}\n")
        for node in confining.nodes_of([index]):
            node.touch()
            node.chmod(0o666)


@pytest.fixture
def spec(render, tmp_path):
    def make(engine="vllm", accelerator=GAUDI, **settings):
        render(engine, accelerator, **settings)
        return load_offline(str(tmp_path / "fleet.yaml"))[1]["llm"]

    return make


@pytest.fixture
def install(spec, tmp_path):
    def make(*arguments, supervisor="systemd", **settings):
        service = Layout(tmp_path / "root", supervisor).service("llm")
        service.current.mkdir(parents=True)
        files = spec(*arguments, **settings).release(service.layout).files
        for name in ("release.json", "launch-0.sh"):
            (service.current / name).write_bytes(files[name].content)
        state = {"replicas": settings.get("replicas", 1), "supervisord": "x"}
        service.state_file.write_text(json.dumps(state))
        return service

    return make


@pytest.fixture
def take():
    """Starts a replica whose worker leaves the folder, and opens these nodes."""
    started = []

    def start(service, replica, *names):
        service.work(replica).mkdir(parents=True)
        opens = " ".join(f"{3 + n}<{confining.NODES / name}" for n, name in enumerate(names))
        script = f"(cd /; exec {opens}; echo; read line); true"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(["sh", "-c", script], cwd=service.work(replica), **pipes))
        started[-1].stdout.readline()

    yield start
    for process in started:
        process.communicate()


def command_of(monkeypatch, service, *words):
    commands = []
    monkeypatch.setattr(os, "execvp", lambda _, argv: commands.append(argv))
    confining.main(str(service.current / "release.json"), *words)
    return [word.replace(f"{confining.NODES}/", "") for word in commands[0]]


@pytest.mark.parametrize(
    ("engine", "accelerator", "settings", "setting"),
    [
        ("vllm", GAUDI, {"replicas": 4}, "release.json %i unit %n"),
        ("tgi", GAUDI | {"count": 4}, {}, "release.json %i unit %n"),
        ("command", GAUDI, {"tensor_parallel": 1, "command": ["x"]}, "release.json %i unit %n"),
        ("vllm", GAUDI, {"replicas": 4, **IMAGE}, "INFERFLEET_CARDS_OF=%i"),
        ("vllm", GAUDI, {}, None),
        ("vllm", GAUDI, IMAGE, None),
        ("fastdeploy", GAUDI, {"replicas": 8}, None),
        ("vllm", NVIDIA, {}, "nvidia-nodes.sh"),
        ("vllm", NVIDIA, IMAGE, "nvidia-nodes.sh"),
        ("llamacpp", CPU, {}, None),
    ],
)
def test_only_a_launch_that_needs_one_gets_a_drop_in(
    install, engine, accelerator, settings, setting
):
    service = install(engine, accelerator, **settings)

    drop_in = drop_ins.card_files(service)[drop_ins.drop_in_of(service)]

    assert drop_in.endswith(f"{setting}\n") if setting else drop_in == ""


def test_nodes_that_belong_to_a_group_are_named_to_any_container(install):
    service = install("fastdeploy", replicas=8, runtime={"image": "a/b:1", "version": "2.4.0"})
    (confining.NODES / "accel0").chmod(0o660)

    assert drop_ins.card_files(service)[drop_ins.drop_in_of(service)].endswith("_OF=all\n")


def test_a_unit_may_open_its_own_cards_and_any_other_kind_of_device(install, tmp_path, monkeypatch):
    monkeypatch.setattr(confining, "DRIVERS", tmp_path / "devices")
    # A plain file has major 0.
    confining.DRIVERS.write_text(
        "Character devices:\n  0 accel\n  5 /dev/tty\n231 infiniband_verbs\n\n"
        "Block devices:\n  7 loop\n"
    )

    assert command_of(monkeypatch, install(replicas=4), "1", "unit", "x@1.service") == [
        *("systemctl", "set-property", "--runtime", "x@1.service"),
        *("DevicePolicy=closed", "DeviceAllow="),
        *("DeviceAllow=accel0 rw", "DeviceAllow=accel_controlD0 rw"),
        *("DeviceAllow=accel2 rw", "DeviceAllow=accel_controlD2 rw"),
        "DeviceAllow=char-infiniband_verbs rw",
    ]


@pytest.mark.parametrize("engine", drop_ins.ENGINES)
def test_a_container_gets_its_own_cards_in_place_of_all(install, monkeypatch, engine):
    service = install(replicas=8, **IMAGE)
    every = ["--env=HABANA_VISIBLE_DEVICES=all", f"--device={confining.NODES}/accel1"]

    assert command_of(monkeypatch, service, "0", engine, "run", "--rm", *every, "image") == [
        *(engine, "run", "--env=HABANA_VISIBLE_DEVICES=4"),
        *("--device=accel4", "--device=accel_controlD4", "--rm", "image"),
    ]
    assert command_of(monkeypatch, service, "0", engine, "rm", "x") == [engine, "rm", "x"]


def test_a_replica_does_not_start_before_its_cards_are_up(install, monkeypatch):
    (confining.NODES / "accel7").unlink()

    with pytest.raises(SystemExit, match="card 1 is not up"):
        command_of(monkeypatch, install(replicas=4), "0", "unit", "x@0.service")


@pytest.mark.parametrize(("replicas", "module"), [(8, "3"), (4, None)])
def test_under_supervisord_a_lone_card_is_named(install, monkeypatch, tmp_path, replicas, module):
    given = {}
    monkeypatch.setattr(supervisord, "run", lambda *_, env, cwd: given.update(env))

    supervisord._launch(install(supervisor="supervisord", replicas=replicas), 3, [], tmp_path)

    assert given.get("HLS_MODULE_ID") == module


def test_a_replica_on_other_cards_fails_its_start_or_its_batch(install, take):
    service = install(supervisor="supervisord", replicas=4)
    take(service, 0, "accel4", "accel_controlD1")
    assert stray_complaint(service.layout, "llm") is None
    take(service, 1, "accel0", "accel1")
    (service.work(1) / "progress.json").write_text('{"stage": "warming up"}')
    server = MagicMock()
    server.plan.agent.remote = lambda handler: lambda name: handler(service.layout, "llm")
    complaint = "replica 1 was given cards 2,3 and has taken cards 2,6. Only systemd can hold"

    assert taken_cards(service.layout) == {"llm": [[0], [2, 6], [], []]}
    with pytest.raises(Failure, match=complaint):
        batches._watch(service, {"timeout": 1}, print)
    with pytest.raises(GateFailure, match=complaint) as failure:
        await_ready(server)
    assert failure.value.gate == "start"


def deployed(spec, taken, busy=(), supervisor="systemd", **differences):
    spec = replace(spec, hardware=Hardware("gaudi", busy=busy))
    host = host_serving(spec, manifest=spec.manifest(), **differences)
    listing = {"cards": {"output": "\n".join(map(str, ["module_id", *MODULES]))}}
    facts = {"system": System(taken_cards={"llm": taken}), "machine": listing}
    return Deployment(spec, {}, host.model_copy(update=facts | {"supervisor": supervisor}))


def test_a_running_stray_is_drift_and_is_stopped_only_if_it_can_have_its_cards(spec):
    pair = spec(tensor_parallel=2)
    fault = "replica 0 was given cards 0,1 and has taken cards 1,6"

    assert [drift.text for drift in file_drift(deployed(pair, [[1, 6]]), True)] == [fault]
    assert [*confinement_problems(deployed(pair, [[1, 6]], busy=(1, 6)))] == []
    assert [*map(str, confinement_problems(deployed(pair, [[1, 6]], busy=(0, 1, 6))))] == [
        f"{fault}, and something else is using 0. Run stop for this host, and then serve."
    ]


@pytest.mark.parametrize(
    ("engine", "cards", "severities"),
    [("vllm", 2, ["warning"]), ("vllm", 1, []), ("vllm", 8, []), ("fastdeploy", 2, [])],
)
def test_supervisord_draws_a_warning_for_part_of_a_board(spec, engine, cards, severities):
    wanted = spec(engine, tensor_parallel=cards)

    found = confinement_problems(deployed(wanted, [], supervisor="supervisord", current=None))

    assert [problem.severity for problem in found] == severities
