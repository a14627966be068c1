import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.ids import sha256
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.spec import File, ReleaseSpec
from inferfleet.plan.software.models import (
    Model,
    Selection,
    model_on_host,
    select_files,
    select_named_file,
)
from inferfleet.plan.software.runtimes import Environment
from inferfleet.probe.layout import Layout

RUNNING = {"enabled": True, "running": True, "answers": True, "pid": 9, "restarts": 0}


def service(**settings):
    return Service(**{"group": "pool", "engine": "llamacpp", "model": "owner/name"} | settings)


def spec(**settings):
    model = Model("name-1", Selection(("m.gguf",), "m.gguf"))
    return ReleaseSpec("llm", service(**settings), Hardware("cpu"), Environment("r-1"), model, {})


def host(**services):
    return Survey(
        root="/opt/inferfleet",
        supervisor="systemd",
        installed=True,
        machine={},
        stores={"runtimes": ["r-1"], "models": ["name-1"]},
        paths={},
        port_problems={},
        services=services,
        system_services=[],
    )


def host_serving(plan, replica=None, **differences):
    deployed = Deployment(plan, {}, host())
    files = deployed.release.files
    seen = {
        "current": deployed.release.id,
        "digests": {name: file.digest for name, file in files.items()},
        "unit_digest": files["unit.service"].digest,
        "secrets_digest": sha256(b""),
        "replicas": [RUNNING | {"last_exit": None} | (replica or {})],
        "proof": {"key": deployed.proof_key, "steps": ["benchmark"]},
    }
    return host(llm=seen | differences)


def test_a_playbook_can_ask_what_a_host_lacks():
    plan = spec()
    bare = host().model_copy(update={"stores": {"models": [], "runtimes": []}})

    assert Deployment(plan, {}, bare).stored_items["models"] == plan.model.id
    assert Deployment(plan, {}, bare).lacks("models") == plan.model.id
    assert Deployment(plan, {}, host()).lacks("models") is None


def test_a_release_has_one_id_wherever_it_is_installed():
    system = spec().release(Layout())
    personal = spec().release(Layout(Path("/home/me/data"), "supervisord"))

    assert system.id == personal.id
    assert system.files["launch-0.sh"] != personal.files["launch-0.sh"]


def test_whatever_the_engine_would_notice_makes_a_new_release():
    plain = spec()
    variants = [
        plain,
        spec(args={"threads": 1}),
        spec(env={"A": "1"}),
        spec(env={"A": {"env": "X"}}),
        spec(api_key={"env": "X"}),
        spec(replicas=2),
        replace(plain, environment=Environment("r-2")),
        replace(plain, model=replace(plain.model, id="name-2")),
        replace(plain, attachments={"t": File(b"", "one")}),
        replace(plain, attachments={"t": File(b"", "two")}),
    ]

    assert len({variant.release(Layout()).id for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("differences", "reason"),
    [
        ({}, None),
        ({"replica": {"restarts": 3}}, None),
        ({"current": None}, "first install"),
        ({"current": "0123456789"}, "replaces 0123456789"),
        ({"digests": {}}, "its files on the host were changed"),
        ({"unit_digest": "other"}, "its files on the host were changed"),
        ({"secrets_digest": "other"}, "a secret changed"),
        ({"replica": {"running": False}}, "it is not running"),
    ],
)
def test_an_engine_is_restarted_only_for_a_reason(differences, reason):
    deployment = Deployment(spec(), {}, host_serving(spec(), **differences))

    assert deployment.start_reason == reason
    assert deployment.needs_proof(["benchmark"]) == bool(reason)


@pytest.mark.parametrize(
    "changed",
    [
        spec(checks=[{"prompt": "a", "contains": "b"}]),
        spec(workload={"requests": 100}),
        spec(request={"top_k": 1}),
        replace(spec(), hardware=Hardware("cpu", driver="2")),
    ],
)
def test_a_new_question_needs_a_new_proof_but_no_restart(changed):
    deployment = Deployment(changed, {}, host_serving(spec()))

    assert (deployment.start_reason, deployment.needs_proof([])) == (None, True)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12) | st.text(
    "'\"$`\\%{}!\n\r -;", max_size=8
)


@given(word=TEXT, plain=TEXT, secret=TEXT)
def test_any_text_passes_through_a_launch_script_unchanged(tmp_path_factory, word, plain, secret):
    layout = Layout(tmp_path_factory.mktemp("it's $here"), "supervisord")
    show = "import json, os, sys; print(json.dumps([sys.argv[2], *map(os.getenv, 'PS')]))"
    plan = spec(
        engine="command",
        command=[sys.executable, "-SIXutf8", "-c", show],
        args={"word": word},
        env={"P": plain, "S": {"env": "X"}},
    )
    folder = layout.service("llm")
    folder.work(0).mkdir(parents=True)
    folder.secrets_file.write_bytes(Deployment(plan, {"S": secret}, host()).secrets_file.encode())

    script = plan.release(layout).files["launch-0.sh"].content
    shown = subprocess.run(["sh"], input=script, capture_output=True, check=True).stdout

    assert json.loads(shown) == [word, plain, secret]
    assert folder.secrets() == {"S": secret}


def select(names, **settings):
    chosen = service(**settings)
    return select_files(chosen, ENGINES[chosen.engine], names)


def test_a_repository_with_one_gguf_needs_no_choice():
    assert select(["README.md", "m.gguf", "mmproj-f16.gguf"]) == Selection(("m.gguf",), "m.gguf")


def test_quantization_chooses_by_the_whole_end_of_a_name():
    names = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-IQ4_K.gguf"]

    assert select(names, quantization="q4_k").files == ("m-Q4_K.gguf",)
    with pytest.raises(SettingError, match=r"m-IQ4_K\.gguf, m-Q4_K\.gguf, m-Q4_K_M\.gguf"):
        select(names)


def test_a_split_gguf_named_by_any_shard_starts_from_its_first():
    shards = ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf")

    chosen = select_named_file(ENGINES["llamacpp"], shards[1], [*shards, "m.gguf", "other.gguf"])

    assert chosen == Selection(shards, shards[0])


def test_a_command_gets_a_hub_models_weights_in_one_format():
    names = [".gitattributes", "config.json", "model.safetensors", "model.onnx", "model.bin"]

    assert select(names, engine="command").files == ("config.json", "model.safetensors")


def test_a_model_on_the_host_is_known_by_its_sizes_and_times():
    def on_host(files):
        return model_on_host(service(model="/nas/m"), ENGINES["llamacpp"], files)

    assert on_host({"a.gguf": (1, 1)}).location(Layout()) == "/nas/m/a.gguf"
    assert on_host({"a.gguf": (1, 1)}).id == on_host({"a.gguf": (1, 1), "notes": (2, 2)}).id
    assert on_host({"a.gguf": (1, 1)}).id != on_host({"a.gguf": (1, 2)}).id
    with pytest.raises(SettingError, match="not on the host"):
        on_host(None)
    with pytest.raises(SettingError, match="converted on this machine"):
        on_host(dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors"], (1, 1)))


def test_an_upgrade_of_inferfleet_restarts_nothing_and_voids_no_proof():
    """These are the ids that hosts already have."""
    own = spec(engine="command", command=["run", "{port}"], replicas=2, api_key={"env": "K"})
    checked = spec(checks=[{"prompt": "a", "contains": "b"}])

    assert [one.release(Layout()).id for one in (spec(), own)] == ["599afaf15d", "2bd0d1d5fe"]
    assert Deployment(checked, {}, host()).proof_key == "1eb5287ce8"


def test_a_release_has_one_id_on_any_cards_but_its_cache_follows_the_driver():
    here = replace(spec(engine="fastdeploy"), hardware=Hardware("gaudi"), cards=((0, 1),))
    there = replace(here, hardware=Hardware("gaudi", driver="1.23.0"), cards=((6, 7),))
    tuned = replace(here, service=service(engine="fastdeploy", args={"max-num-seqs": 8}))

    assert here.release(Layout()).id == there.release(Layout()).id != tuned.release(Layout()).id
    assert tuned.cache == here.cache != there.cache


@pytest.mark.parametrize("settings", [{"served_name": "chat"}, {"endpoint": {"api": "chat"}}])
def test_asking_a_command_otherwise_takes_a_new_proof_and_no_restart(settings):
    plain, other = (spec(engine="command", command=["run"], **one) for one in ({}, settings))
    old, new = (Deployment(one, {}, host_serving(plain)) for one in (plain, other))

    assert (new.release.id, new.proof_key == old.proof_key) == (old.release.id, False)
