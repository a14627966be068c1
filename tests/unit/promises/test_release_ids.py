"""A release whose id or files change is restarted on every host that runs it.

release_ids.txt holds those of the first release of inferfleet, and is never edited. A launch that
was wrong gets its new line in corrected_release_ids.txt, and its entry in
docs/tasks/upgrade-inferfleet.md.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from inferfleet.cli.validation import load_offline
from inferfleet.fleet import load_fleet
from inferfleet.plan.ids import content_id
from inferfleet.probe.layout import Layout
from tests.support.controller import PROJECT

VERSIONS = {"fastdeploy": "2.4.0", "sglang": "1.0.1", "tgi": "3.3.7", "vllm": "0.30.0"}
CONFIG = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def pinned(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return {tuple(row[:3]): tuple(row[3:]) for row in rows}


PINNED = pinned("release_ids.txt") | pinned("corrected_release_ids.txt")


def varied(service, variant):
    version = service.get("runtime", {}).get("version") or VERSIONS.get(service["engine"])
    changes = {
        "plain": {},
        "gateway": {"gateway": "lb01", "bind": None},
        "image": {"runtime": {"image": "example.com/engine:1", "version": version}},
        "key": {"api_key": {"env": "KEY"}},
        "local-model": {"model": "./model"},
    }
    return service | changes[variant]


def write_model(folder):
    """The model's shape is part of a release, so a new field of it could change every id."""
    folder.mkdir()
    index = {"weight_map": {"a": "model-00001-of-00001.safetensors"}}
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("model-00001-of-00001.safetensors", "model.safetensors", "pytorch_model.bin"):
        (folder / name).write_bytes(bytes(1000))


def identify(folder, recipe, name, variant):
    """The release's id, and a hash of its files as a host with Docker gets them."""
    fleet = yaml.safe_load((PROJECT / "inventories" / f"{recipe}.yaml").read_text())
    fleet["services"][name] = varied(fleet["services"][name], variant)
    (folder / "fleet.yaml").write_text(yaml.dump(fleet, sort_keys=False))
    write_model(folder / "model")
    spec = load_offline(str(folder / "fleet.yaml"))[1][name]
    release = replace(spec, container_engine="docker").release(Layout())
    return release.id, content_id({path: file.digest for path, file in release.files.items()})


@pytest.mark.parametrize("case", PINNED, ids="-".join)
def test_an_upgrade_restarts_no_engine(tmp_path, case):
    assert identify(tmp_path, *case) == PINNED[case]


def test_every_recipe_is_pinned():
    recipes = (PROJECT / "inventories").glob("*.yaml")
    services = {(path.stem, name) for path in recipes for name in load_fleet(path).fleet.services}

    assert services == {case[:2] for case in PINNED}
