"""vLLM's own parser, in three releases, against the command lines and the table of flags."""

import json
import os
import subprocess
from itertools import product
from pathlib import Path

import pytest
import yaml

from inferfleet.engines.flags import FlagSet
from inferfleet.engines.vllm import FLAGS
from tests.support import vllm_build
from tests.support.controller import PROJECT
from tests.support.rendering import CPU, GAUDI, NVIDIA

pytestmark = pytest.mark.parametrize("version", vllm_build.EXTRAS)

SWITCHES = (
    *("disable-custom-all-reduce", "disable-log-requests", "disable-sliding-window"),
    *("enable-chunked-prefill", "enable-prefix-caching", "enforce-eager", "trust-remote-code"),
)
SETTINGS = [
    {},
    {"task": "embed"},
    {"quantization": "bf16", "args": {"limit-mm-per-prompt": {"image": 2}}},
    {"served_name": "it's a name", "quantization": "fp8", "bind": "::", "replicas": 2},
    {"args": dict.fromkeys(SWITCHES, True)},
    {"args": dict.fromkeys(SWITCHES, False)},
    {
        "args": {
            "pp": 2,
            "allowed-origins": ["a", "b"],
            "override-pooler-config": {"pooling_type": "CLS"},
        }
    },
    {
        "args": {
            "-O3": True,
            "enable-lora": True,
            "lora-modules": ["a=b/c", {"name": "d", "path": "e/f"}],
        }
    },
]


def parse(version, lines):
    python = vllm_build.environment(version) / "bin/python"
    argv = [python, "-P", Path(__file__).with_name("parse.py")]
    env = {**os.environ, "VLLM_TARGET_DEVICE": "cpu", "DO_NOT_TRACK": "1"}
    runner = PROJECT / "inferfleet/runners/with_vllm.py"
    output = subprocess.check_output([*argv, runner], input=json.dumps(lines), env=env, text=True)
    return json.loads(output.splitlines()[-1])


def fleets():
    cases = json.loads((PROJECT / "tests/unit/engines/launches.json").read_text())
    yield from (case["fleet"] for case in cases if case["name"].startswith("vllm"))
    yield from (yaml.safe_load(path.read_text()) for path in PROJECT.glob("inventories/vllm-*"))


def test_every_command_line_that_is_rendered_is_accepted(render, version):
    combinations = product((CPU, GAUDI, NVIDIA), SETTINGS)
    rendered = [render("vllm", cards, version, **settings) for cards, settings in combinations]
    for fleet in fleets():
        for service in fleet["services"].values():
            service["runtime"] = {"version": version}
            if version == "0.6.6":
                service.get("args", {}).pop("kv-cache-memory-bytes", None)
        rendered.append(render.fleet(fleet))
    lines = [launch.argv for each in rendered for launch in each.launches]

    control, *outcomes = parse(version, [(*lines[0], "--no-such-flag"), *lines])["outcomes"]

    assert "unrecognized arguments" in control["error"]
    assert {
        line: one["error"] for line, one in zip(lines, outcomes, strict=True) if "error" in one
    } == {}
    on, off = outcomes[5:7]
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "enforce_eager"):
        assert (on["serve"][name], off["serve"][name], on["offline"][name]) == (True, False, True)
    assert not {"host", "port"} & set(on["offline"])


def test_the_table_has_the_releases_flags_and_their_kinds(version):
    theirs = parse(version, [])["flags"]
    known = FlagSet(FLAGS, version)
    ours = {flag: known._kind(flag) for flag in FLAGS.spans if flag in known}

    assert {flag: theirs.get(flag) for flag in ours} == ours
    # The rest are short names, and opposites, which are translated.
    opposites = ("--no-", "--enable-", "--disable-", "--help")
    rest = [flag for flag in theirs if flag.startswith("--") and flag not in ours]
    assert [flag for flag in rest if not flag.startswith(opposites)] == []
