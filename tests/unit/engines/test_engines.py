from dataclasses import replace

import pytest

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES, Launch, Placement
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from tests.support.rendering import CPU, NVIDIA


def launch(engine, path="/models/my model.gguf", **settings):
    service = Service(group="pool", engine=engine, model="owner/name", **settings)
    return ENGINES[engine].launch(service, Placement(path, 8001, Hardware("cpu")))


def test_llamacpp_has_a_slot_for_each_request_of_the_workload():
    workload = {"input_tokens": 4000, "output_tokens": 100, "concurrency": 2}

    assert launch("llamacpp", workload=workload) == Launch(
        argv=(
            *("llama-server", "--model", "/models/my model.gguf", "--alias", "owner/name"),
            *("--host", "127.0.0.1", "--port", "8001", "--device", "none"),
            *("--parallel", "2", "--ctx-size", "10240", "--metrics"),
        )
    )


def test_args_override_llamacpps_defaults_in_its_own_spelling():
    args = {
        "c": 512,
        "device": None,
        "metrics": False,
        "mmap": False,
        "flash_attn": False,
        "-ub": 64,
        "lora": ["a", "b"],
        "chat-template-kwargs": {"think": False},
    }

    assert launch("llamacpp", args=args).argv[9:] == (
        *("--parallel", "4", "--ctx-size", "512", "--no-mmap", "--flash-attn", "off"),
        *("-ub", "64", "--lora", "a,b", "--chat-template-kwargs", '{"think":false}'),
    )


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"ngl": 0, "ctk": "q8_0", "temp": 1}, "-ngl 0 -ctk q8_0 --temp 1"),
        ({"-kvo": False, "cb": False, "-fit": False, "rea": True}, "-nkvo -nocb -fit off -rea on"),
        ({"samplers": ["top_k", "min_p"]}, "--samplers top_k;min_p"),
        ({"control-vector-layer-range": [1, 9]}, "--control-vector-layer-range 1 9"),
    ],
)
def test_llamacpps_short_names_and_lists_are_spelt_as_it_reads_them(args, words):
    assert " ".join(launch("llamacpp", args=args).argv).endswith(f"--metrics {words}")


def test_a_default_does_not_override_llamacpps_own_variable():
    argv = launch("llamacpp", env={"LLAMA_ARG_CTX_SIZE": 32768}).argv

    assert argv[-3:] == ("--parallel", "4", "--metrics")


@pytest.mark.parametrize(
    ("args", "warning"),
    [
        ({"ngl": 99}, "no layer goes to a GPU"),
        ({"ngl": 99, "device": None}, None),
        ({"c": 512}, "leaves 128 tokens for a request of 192"),
        ({"c": 512, "parallel": None}, None),
        ({"c": 512, "kv-unified": True}, None),
        ({"c": 0}, None),
    ],
)
def test_a_default_that_undoes_the_users_flag_draws_a_warning(render, args, warning):
    said = render("llamacpp", CPU, model="/m.gguf", args=args).warnings

    assert warning in said if warning else said == ""


@pytest.mark.parametrize("engine", ["fastdeploy", "tgi", "vllm"])
def test_a_revision_belongs_to_the_model(render, engine):
    args = {"revision": "v2"}

    assert "Write model: a/b@v2." in render(engine, NVIDIA, model="a/b", args=args).warnings
    assert render(engine, NVIDIA, model="a/b@v2", args=args).warnings == ""


def test_a_command_gets_three_placeholders_once_and_only_in_the_command():
    started = launch(
        "command",
        path="/m/{port}",
        command=["run", "{bind}:{port}", "{model}", "{other}", "{}"],
        args={"url": "{port}", "off": False, "sizes": [1, 2]},
        env={"PLAIN": "{port}", "GONE": None, "HIDDEN": {"env": "X"}},
    )

    assert [where for where, _ in started.warnings] == [("command", 3), ("args", "--url")]
    assert replace(started, warnings=()) == Launch(
        argv=(
            *("run", "127.0.0.1:8001", "/m/{port}", "{other}", "{}"),
            *("--url", "{port}", "--sizes", "1", "2"),
        ),
        env={"PLAIN": "{port}"},
    )


@pytest.mark.parametrize(
    ("settings", "launched"),
    [
        ({"served_name": "chat"}, {"dialect": {"model": "chat"}}),
        ({"task": "embed"}, {"dialect": {"api": "embeddings"}}),
        ({"task": "Score"}, {"dialect": {"api": "rerank"}}),
        ({"endpoint": {"api": "completions"}}, {"dialect": {"chat": False}}),
        ({"endpoint": {"base_path": "/v1/"}}, {}),
        ({"endpoint": {"base_path": "/v3/"}}, {"base_path": "/v3", "health_route": "/v3/models"}),
        ({"endpoint": {"base_path": "/"}}, {"base_path": "/", "health_route": "/models"}),
        ({"endpoint": {"health_route": "/up", "tls": True}}, {"health_route": "/up", "tls": True}),
    ],
)
def test_a_commands_server_is_asked_as_the_fleet_file_says(settings, launched):
    assert launch("command", command=["run"], **settings) == Launch(("run",), **launched)


@pytest.mark.parametrize(
    ("engine", "settings", "complaint"),
    [
        ("command", {"endpoint": {"base_path": "v3"}}, "base_path: write a path that begins"),
        ("command", {"endpoint": {"base_path": "/v3/chat/completions"}}, "in place of /v1"),
        ("command", {"endpoint": {"health_route": "/a\nb"}}, "health_route: write a path"),
        ("command", {"endpoint": {"api": "chat"}, "task": "embed"}, "has a route of its own"),
        ("vllm", {"endpoint": {"tls": True}}, "endpoint: only engine command"),
        ("vllm", {"request": {"model": None}}, "model takes an id"),
        ("vllm", {"request": {"stream_options": {}}}, "Only null drops it"),
        ("vllm", {"request": {"model": "a"}, "batch": {"prompts": 1}}, "a batch asks no server"),
        ("vllm", {"task": "rerank", "checks": {"prompt": "a", "contains": "b"}}, "near and far"),
    ],
)
def test_a_way_of_asking_that_cannot_work_is_refused(render, engine, settings, complaint):
    assert complaint in render.refusal(engine, NVIDIA, **settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "embed"}, "--embeddings --batch-size 2048 --ubatch-size 2048"),
        ({"task": "rerank", "args": {"ub": 8192}}, "--reranking --batch-size 8192 -ub 8192"),
        ({"task": "embed", "env": {"LLAMA_ARG_BATCH": 4096}}, "--embeddings --ubatch-size 2048"),
        ({"task": "embed", "defaults": False}, "--embeddings"),
    ],
)
def test_llamacpp_takes_an_encoders_whole_input_in_one_batch(settings, words):
    started = launch("llamacpp", **settings)

    assert " ".join(started.argv).endswith(f"--metrics {words}")
    assert started.dialect == {"api": "rerank" if "rerank" in words else "embeddings"}


@pytest.mark.parametrize(
    ("settings", "tls"),
    [
        ({"args": {"ssl-cert-file": "/c", "ssl-key-file": "/k"}}, True),
        ({"args": {"ssl-cert-file": "/c"}, "env": {"LLAMA_ARG_SSL_KEY_FILE": "/k"}}, True),
        ({"args": {"ssl-cert-file": "/c"}}, False),
    ],
)
def test_llamacpp_speaks_tls_only_with_both_files(settings, tls):
    started = launch("llamacpp", **settings)

    assert (started.tls, "plain HTTP" in str(started.warnings)) == (tls, not tls)


@pytest.mark.parametrize(
    ("engine", "settings", "key"),
    [
        ("command", {}, "command"),
        ("command", {"command": ["run"], "replicas": 2}, "command"),
        ("llamacpp", {"command": ["run"]}, "command"),
        ("llamacpp", {"args": {"m": "other.gguf"}}, "args"),
        ("llamacpp", {"args": {"hf": "other/model"}}, "args"),
        ("llamacpp", {"args": {"hf-token": "sesame"}}, "args"),
        ("llamacpp", {"args": {"api-prefix": "/llm"}}, "args"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(engine, settings, key):
    with pytest.raises(SettingError) as caught:
        launch(engine, **settings)

    assert caught.value.keys == (key,)
