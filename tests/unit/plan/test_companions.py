"""Draft models, adapters and templates that flags name."""

import json
import re

import pytest

from inferfleet.fleet import load_fleet
from inferfleet.fleet.lock import load_lock
from inferfleet.probe.layout import Layout
from inferfleet.probe.records import items_of
from tests.support.commands import invoke
from tests.support.rendering import CPU, NVIDIA

STORE = "/opt/inferfleet/models"
IMAGE = {"image": "vllm/vllm-openai:v0.30.0"}


@pytest.mark.parametrize(
    "args",
    [
        {"speculative-config": {"model": "a/eagle3", "method": "eagle3"}},
        {"-sc": '{"model": "a/eagle3", "method": "eagle3"}'},
        {"speculative_config.model": "a/eagle3@v2", "speculative-config.method": "eagle3"},
    ],
)
def test_a_draft_on_the_hub_is_read_from_the_store(render, args):
    rendered = render("vllm", NVIDIA, args=args)

    config = json.loads(rendered.flags["--speculative-config"])
    assert config == {"model": f"{STORE}/eagle3-ID", "method": "eagle3"}
    assert ("models", "eagle3-ID") in items_of(rendered.spec.manifest())


def test_adapters_keep_their_names(render):
    modules = ["sql=a/sql", "own=/adapters/own", {"name": "j", "path": "a/json"}]

    flags = render("vllm", NVIDIA, args={"lora-modules": modules}).flags

    in_json = f'{{"name":"j","path":"{STORE}/json-ID"}}'
    assert flags["--lora-modules"] == f"sql={STORE}/sql-ID own=/adapters/own {in_json}"


def test_llama_cpp_gets_each_file_of_a_list(render, tmp_path):
    for name in ("a.gguf", "d.gguf"):
        (tmp_path / name).write_text(name)

    argv = (
        render("llamacpp", CPU, args={"lora": "./a.gguf,/b.gguf", "md": "d.gguf"}).launches[0].argv
    )

    wanted = rf"--lora {STORE}/a-\w+/a\.gguf,/b\.gguf -md {STORE}/d-\w+/d\.gguf$"
    assert re.search(wanted, " ".join(argv))


def test_an_adapter_of_tgi_without_a_name_goes_by_its_repository(render):
    flags = render("tgi", NVIDIA, args={"lora-adapters": "a/sql@v2,own=/own"}).flags

    assert flags["--lora-adapters"] == f"a/sql={STORE}/sql-ID,own=/own"


@pytest.mark.parametrize(
    "settings",
    [
        {"args": {"speculative-config": {"model": "[ngram]"}}},
        {"args": {"speculative-config": {"model": "a/b"}}, "env": {"HF_HOME": "/hf"}},
        {"args": {"chat-template": "{{ messages[0].content }} </s>"}},
        {"args": {"chat-template": "template_chatml.jinja"}},
        {"args": {"chat-template": "./t.jinja"}, "files": ["t.jinja"]},
        {"args": {"chat-template": "/srv/t.jinja", "lora-modules": ["a=/srv/a"]}},
    ],
)
def test_what_the_engine_already_finds_stays_as_it_is(render, tmp_path, settings):
    (tmp_path / "t.jinja").write_text("x")

    rendered = render("vllm", NVIDIA, **settings)

    assert "companions" not in rendered.spec.manifest()
    assert STORE not in " ".join(rendered.launches[0].argv)
    assert rendered.warnings == ""


@pytest.mark.parametrize("written", ["./chat/t.jinja", "chat/t.jinja"])
def test_a_template_beside_the_fleet_file_is_part_of_the_release(render, tmp_path, written):
    (tmp_path / "chat").mkdir()
    paths = set()
    for text in ("one", "two"):
        (tmp_path / "chat/t.jinja").write_text(text)
        paths.add(render("vllm", CPU, args={"chat-template": written}).flags["--chat-template"])

    assert len(paths) == 2
    assert all(path.startswith(STORE) and path.endswith("/t.jinja") for path in paths)


def test_what_is_not_there_is_named_at_its_flag(render):
    refusal = render.refusal("vllm", CPU, args={"lora-modules": ["a=./sql"]})
    warnings = render("vllm", CPU, args={"tokenizer": "a/b", "ssl-certfile": "./c.pem"}).warnings

    assert refusal.startswith("args.lora-modules: ")
    assert "sql does not exist" in refusal
    assert "args.tokenizer: inferfleet does not deliver a/b" in warnings
    assert "does not deliver ./c.pem. Write its /path on the hosts." in warnings


def test_an_image_mounts_each_once(render):
    args = {"spec-model": "a/draft", "lora-modules": ["a=/srv/a", "b=/models/m/b"]}
    args |= {"ssl-certfile": "/etc/c.pem"}

    release = render("vllm", NVIDIA, runtime=IMAGE, args=args).spec.release(Layout())

    lines = release.files["container.sh"].content.decode().splitlines()
    mounts = [line.split(":")[1] for line in lines if ":ro" in line]
    assert mounts[1:] == ["/models", f"{STORE}/draft-ID", "/srv/a", "/etc/c.pem"]


def test_they_are_locked_and_bundled_and_an_older_lock_still_holds(render, tmp_path):
    (tmp_path / "t.jinja").write_text("x")
    fleet, platform = tmp_path / "fleet.yaml", ("--platform", "manylinux_2_28_x86_64")
    render("vllm", CPU)
    invoke("lock", fleet, *platform)

    warnings = render("vllm", CPU, args={"chat-template": "./t.jinja"}).warnings
    assert warnings.endswith("the lock file does not pin ./t.jinja. Run inferfleet lock.")

    invoke("lock", fleet, *platform)
    invoke("bundle", fleet)
    (blob,) = load_lock(load_fleet(fleet)).services["llm"].companions["./t.jinja"].files
    assert (tmp_path / "fleet.bundle/files" / blob.shelf).read_text() == "x"
    (tmp_path / "t.jinja").unlink()
    assert render("vllm", CPU, args={"chat-template": "./t.jinja"}).warnings == ""
    args = {"chat-template": "./t.jinja", "spec-model": "a/b"}
    assert "args.spec-model: the lock file is stale" in render("vllm", CPU, args=args).warnings
