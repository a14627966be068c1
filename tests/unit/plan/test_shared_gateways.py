"""`gateways` in the fleet file, and what `endpoints` and `usage` make of it."""

import json
from datetime import UTC, datetime

import pytest
import yaml

from inferfleet.errors import Failure
from inferfleet.fleet import load_fleet
from inferfleet.plan.software.model_ids import model_ids
from inferfleet.probe.service.usage import sum_lines
from inferfleet.results.terminal.usage import Usage
from inferfleet.steps.gateway.usage import time_of
from tests.support.commands import invoke

FLEET = """\
groups:
  pool: {hosts: [a, b], accelerator: nvidia}
gateways:
  main:
    hosts: [lb01, lb02]
    address: 10.0.0.5
    keys:
      interns: {key: {env: INTERN_KEY}, models: small, concurrent: 8}
      search: {key: [{env: OLD_KEY}, {env: SEARCH_KEY}]}
services:
  small: {group: pool, engine: vllm, model: org/small, tensor_parallel: 1, gateway: main}
  large: {group: pool, engine: vllm, model: org/large, cards: 1, port: 8100, gateway: main}
"""


@pytest.fixture
def written(tmp_path, monkeypatch):
    for name in ("INTERN_KEY", "OLD_KEY", "SEARCH_KEY"):
        monkeypatch.setenv(name, f"value-of-{name}")

    def write(old="", new=""):
        assert old in FLEET
        (tmp_path / "fleet.yaml").write_text(FLEET.replace(old, new, 1))
        return tmp_path / "fleet.yaml"

    return write


def test_its_hosts_are_logged_in_to_as_the_services_are(written):
    fleet = load_fleet(written("accelerator: nvidia", "ssh: {user: ops}")).fleet

    assert {host: group.ssh.user for host, group in fleet.hosts.items()} == dict.fromkeys(
        ["a", "b", "lb01", "lb02"], "ops"
    )
    assert (list(fleet.gateways_on("lb02")), fleet.gateways_on("main")) == (["main"], {})


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        (
            "gateway: main",
            "gateway: mian",
            ':11: services.small.gateway: there is no gateway "mian"',
        ),
        ("gateway: main", "gateway: {host: main, port: 80}", "move this key to gateways.main"),
        (
            "models: small",
            "models: smal",
            ':8: gateways.main.keys.interns.models: no service "smal"',
        ),
        ("models: small", "models: []", "models: cannot be empty"),
        ("concurrent: 8", "concurrent: 0", "concurrent: should be greater"),
        ("interns:", '"a\\nglobal":', "is not allowed. Use up to 48 letters"),
        ("{env: INTERN_KEY}", "sk-live-123", "keep the secret out of this file"),
        ("{key: {env: INTERN_KEY}, models: small, concurrent: 8}", "sk-live-123", "found text"),
        ("INTERN_KEY", "OLD_KEY", ':9: gateways.main.keys.search.key: "interns" has the same key'),
        ("org/large", "org/small", '"small" answers to "org/small" at this gateway too'),
        ("[lb01, lb02]", "[pool]", '"pool" is a group. List its hosts'),
        ("[lb01, lb02]", "[main]", "a host has this name too"),
        ("[lb01, lb02]", '["lb[1-9]"]', "8 hosts at most"),
        ("[lb01, lb02]", "[a, b]\n    port: 8100", ':6: gateways.main.port: "large" has port 8100'),
        ("10.0.0.5", "10.0.0.5/24", "is not an IP address"),
        ("10.0.0.5", "'::5'", "write a spare IPv4 address"),
        ("10.0.0.5", "10.0.0.5\n    bind: 10.0.0.5", "bind: not every host has this address"),
        ("gateways:", "gateways:\n  idle: {hosts: c}", "gateways.idle: no service uses it"),
    ],
)
def test_what_cannot_work_is_refused(written, old, new, refusal):
    outcome = invoke("validate", written(old, new))

    assert (outcome.status, refusal in outcome.stderr) == (1, True), outcome.stderr
    assert "sk-live" not in outcome.output


def test_a_gateway_without_keys_may_not_open_a_service_that_has_one(written):
    path = written(FLEET[FLEET.index("    keys:") : FLEET.index("services:")])
    assert "anyone who can reach it" in invoke("validate", path).stderr

    path.write_text(path.read_text().replace("port: 8100", "port: 8100, api_key: {env: OLD_KEY}"))
    assert "anyone could use large without its api_key" in invoke("validate", path).stderr


def test_a_file_that_extends_another_can_revoke_a_team(written):
    child = written().with_name("child.yaml")
    child.write_text("extends: fleet.yaml\ngateways: {main: {keys: {interns: null}}}")

    assert list(load_fleet(child).fleet.gateways["main"].keys) == ["search"]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ("engine: llamacpp, model: /models/m.gguf", ["m"]),
        ("engine: vllm, model: /models/m, args: {served-model-name: [x, y]}", ["x", "y"]),
        (
            "engine: vllm, model: o/m, args: {lora-modules: [a=/a, {name: b, path: /b}]}",
            ["o/m", "a", "b"],
        ),
        (
            "engine: tgi, model: o/m, served_name: m, args: {lora-adapters: 'a=/a,o/b@v2'}",
            ["m", "a", "o/b"],
        ),
        ("engine: command, model: /m, command: [x]", []),
    ],
)
def test_the_ids_that_the_file_tells(written, settings, ids):
    fleet = load_fleet(written("engine: vllm, model: org/small", settings)).fleet

    assert model_ids(fleet.services["small"]) == ids


def test_litellm_gets_the_replicas_that_it_can_reach_and_no_key(written):
    path = written("port: 8100, gateway: main", "port: 8100, bind: 0.0.0.0, api_key: {file: key}")

    outcome = invoke("endpoints", path, "--format", "litellm", "--team", "search")

    assert [
        (entry["model_name"], *entry["litellm_params"].values())
        for entry in yaml.safe_load(outcome.stdout)["model_list"]
    ] == [
        ("org/small", "hosted_vllm/org/small", "http://10.0.0.5:80/v1", "os.environ/SEARCH_KEY"),
        ("org/large", "hosted_vllm/org/large", "http://a:8100/v1", "os.environ/LARGE_API_KEY"),
        ("org/large", "hosted_vllm/org/large", "http://b:8100/v1", "os.environ/LARGE_API_KEY"),
    ]
    assert "give LiteLLM the variable LARGE_API_KEY" in outcome.stderr


def test_json_has_every_replica_and_what_a_team_may_use(written):
    small, large = json.loads(invoke("endpoints", written(), "--team=interns").stdout)["services"]

    assert [one["url"] for one in small["replicas"]] == ["http://a:8000/v1", "http://b:8000/v1"]
    assert small["gateways"] == [{"url": "http://10.0.0.5:80/v1", "key": {"env": "INTERN_KEY"}}]
    assert large["gateways"] == []


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("90m", "2026-12-31T10:30:00+00:00"),
        ("7 D", "2026-12-24T12:00:00+00:00"),
        ("2026-12-01", "2026-12-01T00:00:00+00:00"),
        ("2026-12-01 09:00+01:00", "2026-12-01T09:00:00+01:00"),
    ],
)
def test_since(text, time):
    assert time_of(text, datetime(2026, 12, 31, 12, tzinfo=UTC)).isoformat() == time


@pytest.mark.parametrize("text", ["", "7", "last week", "99999999999d"])
def test_since_something_else(text):
    with pytest.raises(Failure, match="is not a time"):
        time_of(text, datetime.now(UTC))


def test_usage_adds_up_the_hosts_and_counts_a_broken_stream_but_not_a_cancelled_one():
    line = "{}.5 lb unit[1]: request client=c team=t service=s model=a%20b route=r "
    line += "status={} ms={} bytes=1 replica=x end={}"
    logs = {
        "lb1": [(60, 200, 1500, "--"), (61, 200, 250, "SD"), (62, 429, 0, "LR")],
        "lb2": [(120, 200, 250, "CD"), (121, 503, 0, "CC"), (122, 503, 0, "SC")],
    }
    usage = Usage(datetime.now(UTC))
    for host, requests in logs.items():
        usage.add("main", host, **sum_lines(line.format(*one) for one in requests))

    place = {"gateway": "main", "team": "t", "model": "a b"}
    assert usage.rows == [place | {"requests": 6, "errors": 2, "limited": 1, "seconds": 2}]
    assert [time.minute for time in usage.first.values()] == [1, 2]
