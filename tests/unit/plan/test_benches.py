"""What a fleet file and `load` may say of LoadGen, of presets and of prices."""

import zipfile

import pytest

from inferfleet.artifacts import loadgen
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import load_fleet
from inferfleet.fleet.lock import Target
from inferfleet.plan.workloads.benches import loadgen_plan, replica_price
from inferfleet.steps.install import artifacts
from tests.support.commands import invoke

FLEET = """\
groups:
  pool: {hosts: [a, b, c, d], cost_per_hour: PRICE, overrides: {b: {cost_per_hour: 4}}}
services:
  llm:
    group: pool
    engine: command
    command: [serve]
    model: /m
"""


@pytest.fixture
def fleet(tmp_path):
    def load(*lines, price="2.5"):
        text = FLEET.replace("PRICE", price) + "".join(f"    {line}\n" for line in lines)
        (tmp_path / "f.yaml").write_text(text)
        return load_fleet(tmp_path / "f.yaml").fleet

    return load


def test_a_preset_is_its_two_limits(fleet):
    named = fleet("workload: {limits: Llama2-70B-interactive}")

    assert named.services == fleet("workload: {limits: {ttft_ms: 450, tpot_ms: 40}}").services


def test_a_replica_costs_all_its_hosts(fleet):
    alone, paired = fleet(), fleet("hosts_per_replica: 2")

    assert [replica_price(alone, "llm", host) for host in "ab"] == [2.5, 4]
    assert [replica_price(paired, "llm", host) for host in "ac"] == [6.5, 5]
    assert replica_price(fleet("hosts_per_replica: 2", price="null"), "llm", "a") is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("workload: {limits: llama2-70}", 'Did you mean "llama2-70b"'),
        ("bench: {loadgen: offline, rate: 5}", "applies only to loadgen: server"),
        ("bench: {loadgen: server, rate: 5, sweep: [2]}", "rate sets the load"),
        ("bench: {loadgen: server, command: [x]}", "does not apply to a command"),
        ("bench: {loadgen: server}\n    task: embed", "replies of two tokens or more"),
    ],
)
def test_what_cannot_be_measured_is_refused(fleet, line, message):
    with pytest.raises((Failure, SettingError), match=message):
        loadgen_plan(fleet(line).services["llm"])


@pytest.mark.parametrize("price", ["0", "-1", "$3", ".nan"])
def test_a_price_is_a_positive_number(fleet, price):
    with pytest.raises(Failure, match="cost_per_hour"):
        fleet(price=price)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loadgen offline --rate 5", "has no --rate"),
        ("--loadgen offline --scenario server", "Remove --scenario"),
        ("--loadgen server --repeats 3", "LoadGen runs once"),
        ("--limits llama", "llama2-70b-interactive"),
    ],
)
def test_options_that_contradict_loadgen_are_refused(options, message):
    refused = invoke("load", "http://127.0.0.1:9", *options.split())

    assert (refused.status, message in refused.stderr) == (2, True)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(loadgen, "PACKAGE", "no-such-package")

    refused = invoke("load", "http://127.0.0.1:9", "--loadgen", "server")

    assert refused.status == 1
    assert refused.stderr == "LoadGen is not installed. Run: pip install 'inferfleet[loadgen]'"


def test_a_host_with_another_python_gets_the_module_from_its_own_wheel(monkeypatch, tmp_path):
    module, asked = "mlperf_loadgen.cpython-39-aarch64-linux-gnu.so", {}
    with zipfile.ZipFile(tmp_path / "w.whl", "w") as wheel:
        for name in (module, "mlcommons_loadgen/__init__.py"):
            wheel.writestr(name, "code")

    def work(title, request, **arguments):
        asked.update(arguments)
        return [tmp_path / "w.whl"] if request == "fetch" else {loadgen.PACKAGE: {}}

    monkeypatch.setattr(artifacts, "work", work)

    artifact = artifacts.loadgen_artifact(Target(arch="aarch64", python="3.9"))

    assert [entry["name"] for entry in artifact.entries] == [module]
    assert (asked["python"], asked["target"]["arch"]) == ("3.9", "aarch64")
    assert asked["requirements"][loadgen.PACKAGE].endswith(loadgen.installed_loadgen().version)


def test_a_host_without_a_wheel_is_refused(monkeypatch):
    def work(*_, **__):
        raise Failure("uv finds no set of wheels.\nIt has none for riscv64.\nCheck the runtime.")

    monkeypatch.setattr(artifacts, "work", work)

    with pytest.raises(Failure, match=r"(?s)Python 3.9 on riscv64.*load URL.*none for riscv64.$"):
        artifacts.loadgen_artifact(Target(arch="riscv64", python="3.9"))
