"""Our runner and our launch, started against the stand-in for FastDeploy."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import pytest

from tests.support.controller import PROJECT, json_lines
from tests.support.lab import wait_until
from tests.support.rendering import NVIDIA

ANY_PORTS = ["--engine-worker-queue-port=0", "--cache-queue-port=0"]


@pytest.fixture
def host(tmp_path):
    """Options for a process on a host with one card."""
    (tmp_path / "standin.json").write_text("{}")
    (tmp_path / "standin-cards").mkdir()
    (tmp_path / "standin-cards/0").touch()
    env = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(PROJECT / "tests/support/standins"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "STANDIN_ETC": str(tmp_path),
        "STANDIN_304_SECONDS": "0",
        "CUDA_VISIBLE_DEVICES": "0",
    }
    return {"cwd": tmp_path, "env": env}


def batch(host, prompts, *flags, **settings):
    folder = host["cwd"]
    for name in ("passes.py", "with_fastdeploy.py"):
        shutil.copy(PROJECT / "inferfleet/runners" / name, folder)
    usual = {
        **{"runner": "with_fastdeploy", "recipe": "r", "request": {}, "max_tokens": 256},
        **{"chat": False, "fixed_length": False, "save_every": 4},
        "warm_up": {"words": [" a"], "tokens": 4, "prompts": 2},
    }
    (folder / "settings.json").write_text(json.dumps(usual | settings))
    rows = (json.dumps({"key": str(key), "prompt": text}) for key, text in enumerate(prompts))
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    argv = [sys.executable, "passes.py", "--model=m", *ANY_PORTS, *flags]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False, **host)
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in (folder / "outputs.jsonl").read_text().split("\n") if line]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("release", ["2.3", "2.4", "2.6"])
def test_no_prompt_shortens_anothers_reply(host, release, chat):
    host["env"]["STANDIN_RELEASE"] = release
    prompts = ["endless", "endless " * 2000, "endless " * 3000, "brief", "endless"]

    outputs = batch(host, prompts, chat=chat)

    assert [(one.get("output_tokens"), one.get("finish_reason")) for one in outputs] == [
        *((256, "length"), (48, "length"), (None, None), (2, "stop"), (256, "length"))
    ]
    assert outputs[2]["error"] == "Input text is too long"
    assert outputs[1].get("input_tokens") == (None if release == "2.3" else 2000)


def test_each_prompt_is_run_once_with_its_own_seed_and_never_slept_on(host):
    prompts = ["same", "same", "long " * 3000, "same"]

    batch(host, prompts, request={"temperature": 1})

    calls = json_lines(host["cwd"] / "standin-calls.log")[2:]
    assert [call["prompt"] for call in calls] == prompts
    assert len({call["seed"] for call in calls}) == 4
    assert not (host["cwd"] / "sleeps.log").exists()


def test_an_empty_reply_of_a_thinking_model_is_an_output(host):
    outputs = batch(host, ["a", "silent"], "--reasoning-parser=ernie-x1", chat=True)

    assert [output["text"] for output in outputs] == ["A", ""]


def ask(port):
    """The reply's text, or None if the connection fails."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    with suppress(ConnectionError):
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 2}))
        return connection.getresponse().read().decode()
    return connection.close()


@pytest.mark.parametrize(
    ("settings", "ends"),
    [
        ({}, True),
        ({"defaults": False}, True),
        ({"args": {"timeout-graceful-shutdown": 0}}, False),
        ({"args": {"timeout-graceful-shutdown": None}}, False),
    ],
)
def test_a_stop_lets_a_reply_end_unless_the_user_says_otherwise(render, host, settings, ends):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (launch,) = render("fastdeploy", NVIDIA, tensor_parallel=1, **settings).launches
    argv = [sys.executable, *launch.argv[1:], *ANY_PORTS, "--metrics-port=0", f"--port={port}"]
    host["env"]["STANDIN_REPLY_SECONDS"] = "0.5" if ends else "30"

    with subprocess.Popen(argv, **host) as server, ThreadPoolExecutor() as pool:
        try:
            wait_until(lambda: is_open(port))
            reply = pool.submit(ask, port)
            wait_until((host["cwd"] / "requests.log").exists)
        finally:
            server.terminate()

    assert ("completion_tokens" in (reply.result() or "")) == ends


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
