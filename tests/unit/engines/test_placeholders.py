"""What a user's command expects to have filled in."""

import pytest

from inferfleet.engines.placeholders import unfilled
from inferfleet.fleet import Service
from tests.support.commands import invoke
from tests.support.controller import Controller


def warnings(*command, **args):
    settings = {"group": "g", "engine": "command", "model": "/m", "command": list(command)}
    return [text for _, text in unfilled(Service.model_validate({**settings, "args": args}))]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["srv", "--api-key", "$API_KEY"], "read the variable API_KEY"),
        (["srv", "--api-key=${API_KEY}"], "read the variable API_KEY"),
        (["srv", "--key", "{api_key}"], "read the variable API_KEY"),
        (["srv", "--tp", "{tensor_parallel}"], "Write the value itself"),
        (["srv", "--name=org/{served_name}"], "Write the value itself"),
        (["srv", "--host={host}"], 'Write "{bind}"'),
        (["srv", "-c", "$PORT"], 'Write "{port}"'),
        (["sh", "-c", "exec srv --port ${port}"], "Write {port}"),
        (["sh", "-c", "exec srv --tp {tensor_parallel}"], "Write the value itself"),
        # A shell expands neither a script's arguments nor those after its code.
        (["bash", "run.sh", "$API_KEY"], "no shell expands $API_KEY"),
        (["sh", "-c", 'exec srv "$@"', "sh", "$API_KEY"], "no shell expands $API_KEY"),
    ],
)
def test_what_nothing_fills_in_draws_a_warning(command, advice):
    (warning,) = warnings(*command)

    assert advice in warning


@pytest.mark.parametrize(
    "command",
    [
        ["srv", "{model}", "--listen={bind}:{port}"],
        ["sh", "-c", 'exec srv --port {port} --api-key "$API_KEY" ${served_name:-x}'],
        ["env", "A=1", "/bin/bash", "-lc", "--", "$SERVER"],
        ["srv", "--json", '{"a": "$API_KEY {served_name}"}', '--more=[{"$REF": 1}]', "{}"],
        ["srv", "--template", "{{ model }} {{task}} Q: {question} A:", "--stop", "^end$", "$5"],
        ["python3", "-c", "import os; os.system(f'srv {x} $API_KEY')"],
    ],
)
def test_what_is_filled_in_or_meant_as_it_stands_draws_none(command):
    assert warnings(*command) == []


def test_flags_under_args_are_not_filled_in_either():
    key, port = warnings("srv", key="$API_KEY", port="{port}", size=1)

    assert ("API_KEY" in key, "Move the flag to command" in port) == (True, True)


def test_validate_names_the_line_and_the_launch_stays_as_written(tmp_path):
    Controller(tmp_path, ["a"]).write(command=["srv", "--api-key", "$API_KEY"])

    rendered = invoke("render", tmp_path / "fleet.yaml", "--json")

    assert rendered.json[0]["argv"] == ["srv", "--api-key", "$API_KEY"]
    assert "services.llm.command[2]: no shell expands $API_KEY" in rendered.stderr
