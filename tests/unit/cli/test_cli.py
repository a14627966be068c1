import json
import os

import pytest
from click.testing import CliRunner

from inferfleet.cli import cli
from tests.support.controller import PROJECT, Controller

EXAMPLES = sorted((PROJECT / "inventories").glob("*.yaml"))


def invoke(*arguments, env=None):
    return CliRunner().invoke(cli, [*map(str, arguments)], env=env, catch_exceptions=False)


@pytest.fixture
def fleet(tmp_path):
    controller = Controller(tmp_path, ["a", "b"])
    controller.write(port=9000, replicas=2, model="/nas/m", env={"A": "1"}, api_key={"env": "KEY"})
    return tmp_path / "fleet.yaml"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_every_example_is_valid(example):
    result = invoke("validate", example, env={"CHAT_KEY": "sesame"})

    assert (result.stdout.partition(":")[0], result.stderr) == (f"{example} is valid", "")


def test_render_lists_each_replicas_launch_without_its_secrets(fleet):
    launches = json.loads(invoke("render", fleet, "--json", env={"KEY": "sesame"}).stdout)

    assert launches == [
        {
            "host": host,
            "service": "llm",
            "replica": replica,
            "argv": ["python3", "engine.py", "--bind", "127.0.0.1", "--port", f"900{replica}"],
            "env": {"A": "1"},
        }
        for host in "ab"
        for replica in (0, 1)
    ]


def test_render_writes_the_files_of_a_release(fleet, tmp_path):
    result = invoke("render", fleet, "--out", tmp_path / "out")

    folder = tmp_path / "out/b/llm"
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == {
        *("launch-0.sh", "launch-1.sh", "unit.service", "release.json", "files/engine.py")
    }
    assert os.access(folder / "launch-1.sh", os.X_OK)
    assert (folder / "launch-1.sh").read_text() in invoke("render", fleet).stdout
    assert "the variable KEY is not set" in result.stderr


def test_a_bad_file_ends_with_its_message_alone(tmp_path):
    controller = Controller(tmp_path, ["a"])
    controller.write(files=["missing.jinja"])

    (line,) = controller.inferfleet("validate", status=1).output.splitlines()

    assert f"services.llm.files[0]: {tmp_path}/missing.jinja does not exist" in line


def test_the_readmes_fleet_file_is_valid(tmp_path):
    readme = (PROJECT / "README.md").read_text()
    (tmp_path / "fleet.yaml").write_text(readme.split("```yaml")[1].split("```")[0])

    assert invoke("validate", tmp_path / "fleet.yaml").stdout.endswith("1 service on 3 hosts.\n")
