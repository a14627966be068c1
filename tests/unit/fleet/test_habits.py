"""What any command-line tool is expected to do: help, completion, a schema, a quick start."""

import shlex
import subprocess
import sys
from importlib.metadata import version

import click
import jsonschema
import pytest
import yaml
from click.shell_completion import ShellComplete

from inferfleet.cli import cli
from inferfleet.cli.init.example_fleets import recipe_text, summaries
from inferfleet.fleet import load_fleet
from inferfleet.plan.release.prometheus import scrape_targets
from tests.support.commands import invoke, parse
from tests.support.controller import BIN, PROJECT, Controller

COMMANDS = cli.list_commands(click.Context(cli))
CPU_HOSTS = str(PROJECT / "inventories/cpu-hosts.yaml")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_that_the_command_takes(command):
    examples = invoke(*command.split(), "--help").stdout.partition("Examples:\n")[2]

    assert examples
    for line in examples.replace("\\\n", "").splitlines():
        assert parse(line) == (command or shlex.split(line)[1])


def test_the_version_is_the_packages():
    assert invoke("--version").stdout.endswith(f"version {version('inferfleet')}\n")


@pytest.mark.parametrize(
    ("words", "typed", "offered"),
    [
        ([], "ro", ["rollback"]),
        (["init", "lab", "--recipe"], "vllm-g", ["vllm-gaudi"]),
        (["serve", CPU_HOSTS, "--limit"], "", ["pool", "node01", "node02", "node03"]),
        (["serve", "missing.yaml", "--limit"], "", []),
    ],
)
def test_commands_recipes_and_hosts_are_completed(words, typed, offered):
    completions = ShellComplete(cli, {}, "inferfleet", "").get_completions(words, typed)

    assert [one.value for one in completions] == offered


def test_bash_completes_by_the_printed_script():
    script = f"""{invoke("completion", "bash").stdout}
    COMP_WORDS=(inferfleet val) COMP_CWORD=1
    _inferfleet_completion {BIN / "inferfleet"}
    echo "${{COMPREPLY[@]}}"
    """

    assert subprocess.check_output(["bash", "-c", script], text=True) == "validate\n"


@pytest.mark.parametrize("command", ["--help", "validate"])
def test_a_command_that_asks_no_host_imports_nothing_slow(tmp_path, command):
    Controller(tmp_path, ["a"]).write()
    assert invoke("lock", tmp_path / "fleet.yaml").status == 0
    argv = [sys.executable, "-X", "importtime", BIN / "inferfleet", command, "fleet.yaml"]

    log = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stderr

    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    assert not imported & {
        "asyncio",
        "pyinfra",
        "gevent",
        "paramiko",
        "numpy",
        "rich",
        "huggingface_hub",
    }


@pytest.fixture(scope="module")
def editor():
    jsonschema.Draft202012Validator.check_schema(schema := invoke("schema").json)
    return jsonschema.Draft202012Validator(schema)


class TestSchema:
    def fleet(self, group=(), **service):
        service = {"group": "g", "engine": "vLLM", "model": "a/b", **service}
        groups = {"g": {"hosts": "one", "accelerator": "NVIDIA", **dict(group)}}
        return {"x-anchors": [1], "groups": groups, "services": {"s": service}}

    @pytest.mark.parametrize("recipe", summaries())
    def test_it_takes_every_recipe(self, editor, recipe):
        assert list(editor.iter_errors(yaml.safe_load(recipe_text(recipe)))) == []

    def test_it_takes_the_short_and_loose_forms(self, editor):
        loose = {"port": "8000", "gateway": "lb", "runtime": {"python": 3.1}, "args": None}
        loose |= {"rollout": {"wave": "25%", "max_slowdown": None}, "env": {"A": {"env": "B"}}}

        assert list(editor.iter_errors(self.fleet({"proxy": "http://p:1"}, **loose))) == []

    @pytest.mark.parametrize(
        "wrong", [{"prot": 1}, {"port": 70000}, {"port": "http"}, {"api_key": "sesame"}]
    )
    def test_it_underlines_what_is_wrong(self, editor, wrong):
        assert not editor.is_valid(self.fleet(**wrong))


class TestScrapeTargets:
    def targets(self, folder, **settings):
        Controller(folder, ["a", "b"]).write(**{"port": 9000, "model": "/m", **settings})
        return scrape_targets(load_fleet(folder / "fleet.yaml"), {"a": "fd00::1"})

    def test_each_replica_of_a_chosen_host_is_one(self, tmp_path):
        targets, warnings = self.targets(tmp_path, bind="::", replicas=2)

        labels = {"service": "llm", "host": "a", "engine": "command"}
        assert targets == [
            {"targets": [f"[fd00::1]:900{n}"], "labels": labels | {"replica": n}} for n in "01"
        ]
        assert warnings == []

    @pytest.mark.parametrize(
        ("settings", "cause"), [({}, "a loopback address"), ({"gateway": "lb"}, "Prometheus on lb")]
    )
    def test_one_out_of_reach_draws_a_warning(self, tmp_path, settings, cause):
        (warning,) = self.targets(tmp_path, **settings)[1]

        assert cause in warning
