"""Which of a model's files are taken, and which faults in them are refused."""

import json
import os

import pytest

from inferfleet.artifacts import local
from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.plan.software.model_files import (
    ModelFolder,
    check_still_wanted,
    check_whole,
    link_folders,
)
from inferfleet.plan.software.models import select_files
from inferfleet.probe.host.models import describe_model
from inferfleet.probe.layout import Layout
from tests.support.commands import invoke
from tests.support.rendering import CPU, NVIDIA

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 99\n"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
MISTRAL = ["consolidated.safetensors", FIRST, SECOND, INDEX]


def service(engine="vllm", model="owner/name", **settings):
    return Service(group="g", engine=engine, model=model, **settings)


def dropped(names, engine="vllm", **settings):
    return set(names) - set(select_files(service(engine, **settings), ENGINES[engine], names).files)


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{n}": shard for n, shard in enumerate(shards)}})


def write(folder, files):
    """None makes a link to nowhere."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to("gone") if text is None else (folder / name).write_text(text)


@pytest.mark.parametrize("engine", ["vllm", "command"])
@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "2_Dense/pytorch_model.bin"],
        ["pytorch_model.bin", "2_Dense/model.safetensors"],
        ["pytorch_model.bin", "adapter_model.safetensors"],
        ["model.safetensors", "spk_dict.pt", "sparse_linear.pt", "model_head.pt", "vad.onnx"],
    ],
)
def test_weights_without_a_twin_are_kept(engine, names):
    assert dropped(names, engine) == set()


@pytest.mark.parametrize("engine", ["vllm", "command"])
def test_twins_go_folder_by_folder(engine):
    twins = {"pytorch_model-00001-of-00002.bin", "tf_model.h5", "flax_model.msgpack", "m-Q4.gguf"}
    twins |= {"rust_model.ot", "original/consolidated.00.pth", "training_args.bin"}
    twins |= {"2_Dense/pytorch_model.bin"}
    kept = [FIRST, SECOND, "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"]

    assert dropped([*twins, *kept], engine) == twins


@pytest.mark.parametrize(
    ("engine", "settings", "spare"),
    [
        ("vllm", {"runtime": {"packages": ["vllm==0.30.0"]}}, {FIRST, SECOND}),
        ("vllm", {"args": {"load-format": "mistral"}}, {FIRST, SECOND}),
        ("vllm", {"runtime": {"version": "0.30.0"}, "args": {"load-format": "hf"}}, set()),
        ("vllm", {"runtime": {"version": "0.11.0"}}, set()),
        ("vllm", {}, set()),
        ("tgi", {}, {"consolidated.safetensors"}),
        ("command", {}, set()),
    ],
)
def test_of_mistrals_two_copies_the_unread_one_goes(engine, settings, spare):
    assert dropped(MISTRAL, engine, **settings) == spare


def test_a_pin_that_lacks_the_copy_that_is_now_read_is_refused():
    pinned = ["consolidated.safetensors", INDEX]

    check_still_wanted(service(), pinned)
    with pytest.raises(SettingError, match="only the weights in Mistral's format are pinned"):
        check_still_wanted(service(args={"load-format": "hf"}), pinned)


def test_a_gguf_that_is_there_whole_and_split_is_taken_once():
    shards = {"m-q4-00001-of-00002.gguf", "m-q4-00002-of-00002.gguf"}

    assert dropped(["m-q4.gguf", *shards], "llamacpp") == shards


@pytest.mark.parametrize(
    ("engine", "names", "message"),
    [
        ("vllm", ["config.json", "a-Q4.gguf", "a-Q8.gguf"], "holds only GGUF files"),
        ("tgi", ["config.json", "pytorch_model.bin"], "has no safetensors, which TGI needs"),
    ],
)
def test_weights_that_the_engine_cannot_read_are_refused(engine, names, message):
    with pytest.raises(SettingError, match=message):
        dropped(names, engine)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": POINTER}, "model.safetensors is a Git LFS pointer"),
        ({FIRST: POINTER, SECOND: POINTER}, f"{FIRST} (like 1 more) is a Git LFS pointer"),
        ({"model.safetensors": "x", "tokenizer.json": POINTER}, "tokenizer.json is a Git LFS"),
        ({FIRST: "x", INDEX: index_of(FIRST, SECOND)}, f"the shard {SECOND} is missing"),
        ({"a.safetensors": "x", INDEX: index_of("a.safetensors", "b.safetensors")}, "shard b.s"),
        ({INDEX: index_of(FIRST), "config.json": "{}"}, f"the shard {FIRST} is missing"),
        ({SECOND: "x"}, f"the shard {FIRST} is missing"),
        ({"config.json": "{}", "model.safetensors": None}, "model.safetensors is a broken link"),
        ({"config.json": None, "model.safetensors": None}, "config.json (like 1 more) is a broken"),
        ({"snapshots/abc/config.json": "{}", "blobs/1": "x"}, "such as MODEL/snapshots/abc."),
    ],
)
def test_a_model_that_is_not_whole_is_refused_by_name(render, tmp_path, files, message):
    write(tmp_path / "m", files)

    refusal = render.refusal("vllm", NVIDIA, model="./m")

    assert message in refusal.replace(str(tmp_path / "m"), "MODEL")


@pytest.mark.parametrize("model", ["./m", "./m/a-00001-of-00003.gguf"])
def test_a_split_gguf_needs_all_its_shards(render, tmp_path, model):
    write(tmp_path / "m", {"a-00001-of-00003.gguf": "x", "a-00003-of-00003.gguf": "x"})

    assert "a-00002-of-00003.gguf is missing" in render.refusal("llamacpp", CPU, model=model)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "x", "pytorch_model.bin": POINTER, "onnx/model.onnx": POINTER},
        {"model.safetensors": "x", "README.md": None, INDEX: index_of(FIRST, SECOND)},
        {"consolidated.safetensors": "x", FIRST: POINTER, INDEX: index_of(FIRST, SECOND)},
        {FIRST: "x", INDEX: index_of(FIRST)},
        {"model.safetensors": "x", INDEX: index_of("model.safetensors"), FIRST: "x"},
        {"model-00000-of-00002.safetensors": "x", FIRST: "x"},
    ],
)
def test_faults_in_files_that_no_engine_reads_are_let_be(tmp_path, files):
    write(tmp_path, files)
    folder = ModelFolder(**describe_model(tmp_path))

    assert check_whole(service(model="/m"), folder, folder.sizes) is None


def test_a_gguf_is_not_refused_for_a_broken_link_to_another(render, tmp_path):
    write(tmp_path / "m", {"a-q4.gguf": "x", "a-q8.gguf": None, "model.safetensors": None})

    assert render("llamacpp", CPU, model="./m").flags["--model"].endswith("a-q4.gguf")


@pytest.fixture
def snapshot(tmp_path):
    """As huggingface_hub 2.8 lays out a file that came through Xet (utils/_shared_blobs.py)."""
    repository = tmp_path / "hub/models--a--b"
    write(tmp_path / "hub", {"blobs/7f/7f00": "weights", "models--a--b/blobs/c": "{}"})
    (repository / "blobs/w").symlink_to("../../blobs/7f/7f00")
    (repository / "snapshots/1").mkdir(parents=True)
    (repository / "snapshots/1/config.json").symlink_to("../../blobs/c")
    return repository / "snapshots/1"


def test_a_container_gets_the_caches_shared_files_only_where_links_lead_there(snapshot):
    def needed():
        folder = ModelFolder(**describe_model(snapshot))
        return link_folders(service(model=str(snapshot)), folder, str(snapshot.parents[1]))

    assert needed() == ()
    (snapshot / "model.safetensors").symlink_to("../../blobs/w")
    assert needed() == (str(snapshot.parents[2] / "blobs"),)


def test_a_link_to_a_snapshot_is_refused_for_a_container(snapshot, tmp_path):
    (link := tmp_path / "latest").symlink_to(snapshot)

    with pytest.raises(SettingError, match=f"Write its real path, {snapshot}"):
        link_folders(service(model=str(link)), ModelFolder(**describe_model(link)), str(link))


def test_render_shows_the_mount_that_a_snapshot_gets(render):
    settings = {"model": "/hub/models--a--b/snapshots/1", "runtime": {"image": "a/vllm:v0.30.0"}}

    script = render("vllm", CPU, **settings).spec.release(Layout()).files["container.sh"]

    assert b"--volume=/hub/models--a--b:/hub/models--a--b:ro" in script.content


def test_validate_reads_no_weights(render, tmp_path, monkeypatch):
    write(tmp_path, {"m/model.safetensors": "x", "lora/adapter_model.safetensors": "y", "f": "z"})
    render("vllm", CPU, model="./m", files=["f"], args={"lora-modules": ["a=./lora"]})
    fleet = tmp_path / "fleet.yaml"
    assert invoke("lock", fleet, "--platform", "manylinux_2_28_x86_64").status == 0
    monkeypatch.setattr(local, "sha256", lambda data: pytest.fail("it hashed a file"))

    assert invoke("validate", fleet).output.startswith(f"{fleet} is valid")
    os.truncate(tmp_path / "lora/adapter_model.safetensors", 9)
    assert "args.lora-modules: the lock file is stale" in invoke("validate", fleet).output
