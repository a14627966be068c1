import pytest

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES, Launch, Placement
from inferfleet.errors import SettingError
from inferfleet.fleet import Service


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


def test_a_command_gets_three_placeholders_once_and_only_in_the_command():
    started = launch(
        "command",
        path="/m/{port}",
        command=["run", "{bind}:{port}", "{model}", "{other}", "{}"],
        args={"url": "{port}", "off": False, "sizes": [1, 2]},
        env={"PLAIN": "{port}", "GONE": None, "HIDDEN": {"env": "X"}},
    )

    assert started == Launch(
        argv=(
            *("run", "127.0.0.1:8001", "/m/{port}", "{other}", "{}"),
            *("--url", "{port}", "--sizes", "1", "2"),
        ),
        env={"PLAIN": "{port}"},
    )


@pytest.mark.parametrize(
    ("engine", "settings", "key"),
    [
        ("command", {}, "command"),
        ("command", {"command": ["run"], "replicas": 2}, "command"),
        ("command", {"command": ["run"], "served_name": "x"}, "served_name"),
        ("llamacpp", {"command": ["run"]}, "command"),
        ("llamacpp", {"args": {"m": "other.gguf"}}, "args"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(engine, settings, key):
    with pytest.raises(SettingError) as caught:
        launch(engine, **settings)

    assert caught.value.keys == (key,)
