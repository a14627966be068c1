"""SGLang's own parser, in three releases, against the command lines and the table of flags."""

import json
import os
import shlex
import subprocess
from itertools import product
from pathlib import Path

import pytest
import yaml

from inferfleet.engines.flags import FlagSet
from inferfleet.engines.sglang import FLAGS
from tests.support import sglang_build
from tests.support.controller import PROJECT
from tests.support.rendering import CPU, NVIDIA, flags_of

VERSIONS = (FLAGS.oldest, "0.5.22", sglang_build.SERVING)
SWITCHES = ("disable-radix-cache", "enable-metrics", "dcp-replicate-q-proj", "trust-remote-code")
SETTINGS = [
    {"args": dict.fromkeys(SWITCHES, True)},
    {"args": dict.fromkeys(SWITCHES, False)},
    {},
    {"task": "embed", "defaults": False},
    {"served_name": "it's a name", "quantization": "fp8", "bind": "::", "replicas": 2},
    {"quantization": "bf16", "args": {"limit-mm-data-per-request": {"image": 2}}},
    {"args": {"cuda-graph-bs": [1, 2], "sidecar-args": ["a", "b"], "context-length": "32Ki"}},
    {"args": {"max-loras-per-batch": 2, "lora-paths": ["a=/b/c", "d=/e/f"], "nccl-port": 7000}},
]
ON_CARDS = [{"pipeline_parallel": 2}, {"args": {"dp": 2, "ep": 2}}, {"card_share": 0.5}]


def parse(version, launches, function="outcome"):
    python = sglang_build.environment() / "bin/python"
    argv = [python, "-P", Path(__file__).with_name("parse.py"), function]
    env = {**os.environ, "PYTHONPATH": str(sglang_build.packages(version))}
    lines = [["--model-path", *one[one.index("serve") + 1 :]] for one in launches]
    output = subprocess.check_output(argv, input=json.dumps(lines), env=env, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("version", VERSIONS)
def test_every_command_line_that_is_rendered_is_accepted(render, version):
    combinations = [*product((CPU, NVIDIA), SETTINGS), *product([NVIDIA], ON_CARDS)]
    rendered = [render("sglang", cards, version, **settings) for cards, settings in combinations]
    for path in PROJECT.glob("inventories/*sglang*"):
        fleet = yaml.safe_load(path.read_text())
        for service in fleet["services"].values():
            service["runtime"] = {"version": version}
        rendered.append(render.fleet(fleet))
    lines = [launch.argv for each in rendered for launch in each.launches]

    control, *outcomes = parse(version, [(*lines[0], "--no-such-flag"), *lines])["outcomes"]

    assert "unrecognized arguments" in control["error"]
    assert [one["error"] for one in outcomes if "error" in one] == []
    for name in (switch.replace("-", "_") for switch in SWITCHES):
        assert [one[name] for one in outcomes[:2]] == [True, False]
    assert {one["nnodes"] for one in outcomes} == {1, 2}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_table_has_the_releases_flags_and_their_kinds(version):
    theirs = parse(version, [])["flags"]
    known = FlagSet(FLAGS, version)
    ours = {flag: known._kind(flag) for flag in FLAGS.spans if flag in known}

    opposites = {f"--no-{flag[2:]}" for flag, kind in ours.items() if kind == "toggle"}
    assert {f: kind for f, kind in theirs.items() if f not in {*opposites, "-h", "--help"}} == ours


def test_the_ports_that_attention_groups_derive_are_all_named(render):
    (launch,) = render("sglang", NVIDIA, args={"attn-dp-size": 4}).launches

    (sockets,) = parse(sglang_build.SERVING, [launch.argv], "sockets")["outcomes"]

    assert len(sockets) == 5
    assert set(sockets) <= {f"tcp://127.0.0.1:{port}" for port in launch.internal_ports.values()}


def test_every_flag_of_its_cookbook_is_known():
    (folder,) = sglang_build.environment().glob("lib/*/site-packages/sglang/cli/_commands")
    recipes = [one for path in folder.glob("*.json") for one in json.loads(path.read_text())]
    words = [word for one in recipes for word in shlex.split(one["command"])]
    used = {flag for word in set(words) for flag in flags_of([word])}
    known = FlagSet(FLAGS, sglang_build.SERVING)

    translated = {name for names in FLAGS.synonyms for name in names}
    assert len(used) > 50
    assert {flag for flag in used - translated if flag.replace("--no-", "--") not in known} == set()
