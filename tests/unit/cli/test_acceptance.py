"""The verdicts of `make hardware-test`, its copy of the fleet file, and what it keeps secret."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from inferfleet.cli.acceptance import Acceptance
from inferfleet.cli.acceptance.archive import write_archive
from inferfleet.cli.acceptance.commands import Step
from inferfleet.cli.acceptance.fleet_copy import MARKER, marked_copy
from inferfleet.fleet import load_fleet
from inferfleet.fleet.lock import lock_path
from inferfleet.plan.templates import Templates

FLEET = r"""
x-common: &common
  group: pool
  engine: command
  command: [server, --api-key, in-a-command, "--token=in-a-word", "{port}"]
  model: ../model
  args: {a: 1.10, b: "true", c: true, d: null, e: no, f: {n: 5, s: "5", t: 12:30}, g: 0755}
  env: &env {TEXT: "it's \"$x\"\t\r\né ", "null": on, HF_TOKEN: in-a-variable}
groups:
  pool:
    hosts: node1
    ssh: {sudo_password: {env: SUDO}}
    proxy: {url: "http://proxy:3128", login: {env: LOGIN}}
services:
  one: *common  # export KEY=in-a-comment
  two: {<<: *common, port: 9000, env: null}
  three: {<<: *common, port: 9001, env: {<<: *env, URL: "https://me:in-a-url@example.com"}}
"""


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("inventories/site.bundle", "templates"):
        Path(folder).mkdir(parents=True)
    Path("inventories/site.lock").touch()
    (path := Path("inventories/site.yaml")).write_text(FLEET, encoding="utf-16")
    return path


def test_the_copy_differs_in_its_marker_alone(fleet):
    own, before = load_fleet(fleet), set(fleet.parent.iterdir())

    with marked_copy(fleet, "mark") as path:
        copy = load_fleet(path)
        assert lock_path(copy).samefile(lock_path(own))
        assert copy.bundle.samefile(own.bundle)
        assert Templates.of(path) == Templates.of(fleet) != Templates()

    assert [service.env.pop(MARKER) for service in copy.fleet.services.values()] == ["mark"] * 3
    assert copy.fleet == own.fleet
    assert set(fleet.parent.iterdir()) == before


def archived(fleet, output=b""):
    with open("out.zip", "wb") as file:
        write_archive(file, fleet, [Step("serve", output=output)], [])
    with ZipFile("out.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def test_no_secret_is_archived(fleet, monkeypatch):
    monkeypatch.setenv("SUDO", "for-sudo")
    monkeypatch.setenv("LOGIN", "me:for@proxy")

    files = archived(fleet, b"for-sudo http://me:for%40proxy@proxy in-a-variable")

    assert files["steps/01-serve.txt"] == "*** http://me:***@proxy ***"
    assert "in-a-" not in files["fleet.yaml"]
    assert "node1" in files["fleet.yaml"]


@pytest.mark.parametrize("text", ["services: {llm: {api_key: sesame-1234}}", "key: sesame-1234\n["])
def test_nor_is_one_from_a_file_that_is_refused(fleet, text):
    fleet.write_text(text)

    assert "sesame" not in "".join(archived(fleet).values())


@pytest.mark.parametrize(
    ("fault", "step", "reason"),
    [
        ("restarts", "serve again", "it had work to do: one was started on node1."),
        ("changes a file", "serve again", "it had work to do, and wrote results."),
        ("measures nothing", "bench", "it brought no results of one on node1."),
        ("keeps the first", "second release", "one has no new release on node1."),
        ("keeps the second", "status again", "one is not back on release first on node1."),
    ],
)
def test_a_command_that_exits_with_0_is_not_taken_at_its_word(fleet, fault, step, reason):
    history, releases = [], ["first"]

    def run(command, *options, fleet=None):
        if command == "serve" and fault == "restarts":
            history.append({"service": "one", "event": "started", "host": "node1"})
            history[-1]["time"] = len(history)
        if command == "serve" and fault == "changes a file":
            Path(f"results/{len(test.runs)}").mkdir(parents=True)
        if command == "serve" and fleet and fault != "keeps the first":
            releases.append("second")
        if command == "bench" and fault != "measures nothing":
            Path("results/bench/node1/one").mkdir(parents=True)
            Path("results/bench/node1/one/summary.json").touch()
        row = {"host": "node1", "service": "one", "release": releases[-1], "is_wanted": True}
        return json.dumps(history if command == "history" else {"replicas": [row]})

    test = Acceptance(fleet, "mark")
    test.commands.run = run

    assert not test.run()
    failed = [(one.name, one.reason) for one in test.steps.values() if one.outcome == "failed"]
    assert failed == [(step, reason)]
