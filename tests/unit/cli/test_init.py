"""The lab folder, and how a recipe is fitted to hosts."""

import pytest
import yaml

from inferfleet.cli.init.example_fleets import recipe_text, summaries
from inferfleet.errors import Failure
from inferfleet.plan.first_fleet import Found, adapted, usual_recipe
from tests.support.commands import invoke
from tests.support.controller import PROJECT

H100 = Found("nvidia", "h100", 8, "580.95.05")
GAUDI = Found("gaudi", "gaudi2", 8, "1.22.0")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLEET", raising=False)


def groups(recipe, ssh=None, **found):
    return yaml.safe_load(adapted(recipe_text(recipe), found, ssh or {}))["groups"]


@pytest.mark.parametrize(("options", "name"), [([], "local"), (["--recipe=vLLM-Gaudi"], "fleet")])
def test_a_lab_folder_needs_no_fleet_named(tmp_path, monkeypatch, options, name):
    assert "  cd 'my lab'\n" in invoke("init", "my lab", *options).stdout

    monkeypatch.chdir(tmp_path / "my lab")
    assert invoke("validate").stdout.startswith(f"inventories/{name}.yaml is valid")
    for ours in (PROJECT / "inventory.py", *(PROJECT / "deploys").glob("*.py")):
        assert (tmp_path / "my lab" / ours.relative_to(PROJECT)).read_text() == ours.read_text()


def test_nothing_of_the_users_is_overwritten(tmp_path):
    (tmp_path / "inventory.py").write_text("mine")

    assert "inventory.py is there already, and stays" in invoke("init", ".").stderr
    (tmp_path / "inventories/local.yaml").write_text("mine too")
    assert "local.yaml is there already" in invoke("init", ".").stderr

    assert (tmp_path / "inventory.py").read_text() == "mine"
    assert (tmp_path / "inventories/local.yaml").read_text() == "mine too"


def test_a_fleet_beside_the_demo_is_named_in_the_next_steps():
    invoke("init", ".")

    assert "export FLEET=inventories/fleet.yaml" in invoke("init", ".", "--recipe=vllm-cpu").stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--recipe", "vllm-gaudy"], 'Did you mean "vllm-gaudi"?'),
        (["--user", "ops"], "--user goes with --hosts"),
        (["--hosts", "ops@node1"], "go in --user and --port"),
        (["--hosts", "node[9-1]"], "runs backwards"),
        (["--hosts", "@local", "--key", "no-such-key"], "no-such-key is not a file"),
    ],
)
def test_a_bad_option_writes_nothing(tmp_path, options, cause):
    refused = invoke("init", "lab", *options)

    assert (bool(refused.status), cause in refused.stderr) == (True, True)
    assert list(tmp_path.iterdir()) == []


def test_recipes_are_listed_and_printed():
    assert invoke("recipes", "--json").json["local"] == "A small chat model on this machine's CPU."
    assert len(invoke("recipes").stdout.splitlines()) == len([*PROJECT.glob("inventories/*")])
    assert invoke("recipes", "local").stdout == (PROJECT / "inventories/local.yaml").read_text()


def test_hardware_is_filled_in_but_a_working_driver_is_left_alone():
    assert groups("vllm-first-nvidia", {"user": "ops"}, gpu1=H100, gpu2=H100) == {
        "pool": {
            "hosts": ["gpu[1-2]"],
            "ssh": {"user": "ops"},
            "accelerator": {"kind": "nvidia", "model": "h100", "count": 8},
        }
    }


def test_what_hosts_do_not_share_is_left_out_and_other_kinds_stand_by():
    found = {"a": H100, "b": Found("nvidia", "a100", 8, "570.1"), "lb": Found()}

    assert usual_recipe(found) == "vllm-first-nvidia"
    assert groups("vllm-first-nvidia", **found) == {
        "pool": {"hosts": ["a", "b"], "accelerator": {"kind": "nvidia", "count": 8}},
        "cpu": {"hosts": ["lb"], "accelerator": {"kind": "cpu"}},
    }


def test_a_bare_host_gets_the_recipes_driver():
    bare = Found("nvidia", "h100", 8)

    first, second = groups("vllm-bare-nvidia", a=bare, b=H100).values()

    assert f"driver: {first['accelerator']['driver']}" in recipe_text("vllm-bare-nvidia")
    assert "driver" not in second["accelerator"]


def test_remote_hosts_are_not_called_here_and_are_told_how_to_serve_others():
    text = adapted(recipe_text("local"), {"a": Found()}, {})

    assert list(groups("local", a=Found())) == ["pool"]
    assert list(groups("local", **{"@local": Found()})) == ["here"]
    assert yaml.safe_load(text.replace("# bind", "bind"))["services"]["smol"]["bind"] == "0.0.0.0"


def test_a_recipe_for_other_cards_is_refused():
    with pytest.raises(Failure, match="1 or more gaudi hosts, and there are 0"):
        groups("vllm-gaudi", a=H100)


@pytest.mark.parametrize("recipe", summaries())
def test_every_recipe_keeps_its_services_and_has_each_host_once(recipe):
    found = {"n1": H100, "n2": H100, "g1": GAUDI, "g2": GAUDI}

    fleet = yaml.safe_load(adapted(recipe_text(recipe), found, {}))

    original = recipe_text(recipe).replace("group: here", "group: pool")
    assert fleet["services"] == yaml.safe_load(original)["services"]
    assert {service["group"] for service in fleet["services"].values()} <= set(fleet["groups"])
    hosts = sorted(host for group in fleet["groups"].values() for host in group["hosts"])
    assert set(hosts) <= {"n[1-2]", "g[1-2]", *found}
    assert sum(2 if "[" in host else 1 for host in hosts) == 4
