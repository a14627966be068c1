"""`lock` and `bundle`, against an index, a hub and a registry on this machine."""

import hashlib
import os
import shutil

import pytest
import yaml

from inferfleet.errors import Failure
from inferfleet.fleet import load_fleet
from inferfleet.plan.software.models import Model, Selection
from inferfleet.steps.resolve.lockfile import fresh_lock
from inferfleet.steps.resolve.pins import pin_model
from tests.support.controller import Controller
from tests.support.hub import serving_hub
from tests.support.registry import serving_image
from tests.support.web import serving_folder
from tests.support.wheels import build_wheel, publish, publish_source
from tests.unit.cli.test_cli import invoke

ARM, INTEL = (f"manylinux_2_35_{arch}" for arch in ("aarch64", "x86_64"))


def lock(controller, *options, platforms=(INTEL,)):
    tags = [f"--platform={tag}" for tag in platforms]
    controller.inferfleet("lock", *tags, *options)
    return yaml.safe_load((controller.folder / "fleet.lock").read_text())


@pytest.fixture
def locked(tmp_path):
    """A fleet whose lock needs no download."""
    controller = Controller(tmp_path, ["a"])
    controller.group["accelerator"] = {"kind": "nvidia", "driver": "580.95.05"}
    controller.write()
    invoke("lock", tmp_path / "fleet.yaml", f"--platform={INTEL}")
    return controller


def refusal(controller):
    with pytest.raises(Failure) as caught:
        fresh_lock(load_fleet(controller.folder / "fleet.yaml"))
    return str(caught.value)


def test_pins_stay_until_an_update_and_a_bundle_holds_them_all(tmp_path):
    controller, index = Controller(tmp_path, ["a"]), tmp_path / "index"
    wheels = [publish(index, "kernels", tag=f"cp312-cp312-{tag}") for tag in (INTEL, ARM)]
    own = build_wheel(tmp_path / "dist", "engine", needs=["kernels"])
    files = {"model.safetensors": b"weights", "README.md": b"not needed"}

    with (
        serving_folder(index) as web,
        serving_hub("owner/name", files) as hub,
        serving_image([b"layer"]) as registry,
    ):
        controller.env |= {"HF_ENDPOINT": hub.url, "UV_DEFAULT_INDEX": web.url, "UV_NO_CACHE": "1"}
        controller.env |= dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME"), str(tmp_path / "cache"))
        runtime = {"image": registry.image, "wheels": "dist", "python": "3.12"}
        controller.write(engine="vllm", command=None, model=hub.repository, runtime=runtime)
        first = lock(controller)
        (pin,), model = first["services"]["llm"]["runtimes"], first["services"]["llm"]["model"]
        assert (pin["image"]["digest"], model["commit"]) == (registry.digest, hub.commit)
        assert [(blob["name"], blob["sha256"]) for blob in pin["dependencies"] + pin["wheels"]] == [
            (path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in (wheels[0], own)
        ]
        assert [blob["name"] for blob in model["files"]] == ["model.safetensors"]
        assert str(tmp_path) not in str(first)

        newer = publish(index, "kernels", "2.0")
        hub.files["model.safetensors"] = b"tuned"
        assert lock(controller) == first
        registry.push([b"newer"])
        more = runtime | {"packages": "kernels<9"}
        controller.write(engine="vllm", command=None, model=hub.repository, runtime=more)
        (kept,) = lock(controller)["services"]["llm"]["runtimes"]
        assert (kept["image"], kept["wheels"][0]) == (pin["image"], pin["dependencies"][0])
        controller.write(engine="vllm", command=None, model=hub.repository, runtime=runtime)
        second = lock(controller, "--update")["services"]["llm"]
        assert second["runtimes"][0]["dependencies"][0]["name"] == newer.name
        assert second["model"]["commit"] == hub.commit != model["commit"]

        assert "holds 5 files" in controller.inferfleet("bundle").stdout
        assert "is for amd64, and the hosts are aarch64" in (
            controller.inferfleet("lock", f"--platform={ARM}", status=1).output
        )

    for path in tmp_path.glob("fleet.bundle/files/*/*"):
        assert hashlib.sha256(path.read_bytes()).hexdigest() == path.parent.name
    build_wheel(own.parent, "engine", files={"engine.py": "# Rebuilt."})
    assert f"runtime.wheels: the lock file is stale: {own.name} is new" in refusal(controller)


def test_a_wheel_built_from_source_is_locked_and_bundled_by_another_controller(
    tmp_path, monkeypatch
):
    publish_source(tmp_path / "index", "crc")
    fleet = tmp_path / "fleet.yaml"
    Controller(tmp_path, ["a"]).write(
        runtime={"image": "localhost/base", "python": "3.12", "packages": "crc"}
    )
    with serving_folder(tmp_path / "index") as web:
        monkeypatch.setenv("UV_DEFAULT_INDEX", web.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
        invoke("lock", fleet, f"--platform={INTEL}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
        invoke("bundle", fleet)

    (copy,) = tmp_path.glob("fleet.bundle/files/*/crc-1.0-py3-none-any.whl")
    assert hashlib.sha256(copy.read_bytes()).hexdigest() in (tmp_path / "fleet.lock").read_text()
    assert str(tmp_path) not in (tmp_path / "fleet.lock").read_text()


def test_a_lock_is_stale_where_the_fleet_file_or_a_model_has_changed(locked):
    locked.write(port=9000, args={"other": 1})
    assert (
        fresh_lock(load_fleet(locked.folder / "fleet.yaml")).drivers["pool"].version == "580.95.05"
    )

    (locked.folder / "model/weights.bin").write_bytes(b"retrained")
    assert "model: the lock file is stale: weights.bin is new, gone or changed" in refusal(locked)
    assert refusal(locked) in invoke("validate", locked.folder / "fleet.yaml").stderr

    locked.group["accelerator"]["driver"] = "595.91.07"
    locked.write(runtime={"packages": "a"})
    driver, runtime = refusal(locked).splitlines()
    assert 'accelerator.driver: the lock file is stale: it was written for "580.95.05"' in driver
    assert runtime.endswith("it does not have this. Run inferfleet lock.")
    assert driver in invoke("validate", locked.folder / "fleet.yaml").stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "version: 2", "reads version 1, not 2. Upgrade it"),
        ("name: weights.bin", "name: ../../etc/passwd", "leads out of its folder"),
        ("sha256: ", "sha256: 0", "A SHA-256 has 64 hexadecimal digits"),
        ("drivers:", "<<<<<<< HEAD\ndrivers:", "fleet.lock:"),
    ],
)
def test_a_damaged_lock_is_refused_and_left_alone(locked, old, new, cause):
    path = locked.folder / "fleet.lock"
    damaged = path.read_text().replace(old, new)
    path.write_text(damaged)

    assert cause in refusal(locked)
    with pytest.raises(Failure, match="Restore it from git"):
        invoke("lock", locked.folder / "fleet.yaml", f"--platform={INTEL}")
    assert path.read_text() == damaged


def test_a_bundle_mends_itself_and_keeps_out_of_other_folders(locked):
    fleet = locked.folder / "fleet.yaml"
    invoke("bundle", fleet)
    (copy,) = locked.folder.glob("fleet.bundle/files/*/*")
    copy.unlink()
    copy.write_bytes(b"wEights")

    invoke("bundle", fleet)

    assert copy.read_bytes() == b"weights"
    for folder in (locked.folder / "model", locked.folder):
        with pytest.raises(Failure, match="holds other files"):
            invoke("bundle", fleet, "--out", folder)


def test_a_bundle_stands_in_for_the_model_and_the_lock_but_not_for_a_new_lock(locked):
    fleet = locked.folder / "fleet.yaml"
    invoke("bundle", fleet)
    (locked.folder / "fleet.lock").unlink()
    shutil.rmtree(locked.folder / "model")

    assert "fleet.lock is not here, so its copy" in invoke("validate", fleet).stderr
    with pytest.raises(Failure, match="model does not exist"):
        invoke("lock", fleet, f"--platform={INTEL}")


def test_wheels_by_url_are_pinned_as_they_are_now(tmp_path):
    here, there = build_wheel(tmp_path / "a b", "here"), build_wheel(tmp_path / "web", "there")
    # Caches trust a file the longer, the older it is.
    os.utime(there, (0, 0))
    controller = Controller(tmp_path, ["a"])
    with serving_folder(there.parent) as web:
        wheels = [here.as_uri(), f"{web.url}/{there.name}"]
        controller.write(runtime={"image": "localhost/base", "python": "3.12", "wheels": wheels})
        lock(controller)
        build_wheel(there.parent, "there", files={"there.py": "# Rebuilt."})
        (pin,) = lock(controller, "--update")["services"]["llm"]["runtimes"]

    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in (here, there)]
    assert [wheel["sha256"] for wheel in pin["wheels"]] == digests


def test_a_served_model_is_locked_with_the_files_that_it_has(tmp_path, monkeypatch):
    controller, files = Controller(tmp_path, ["a"]), {"README.md": b"", "model.safetensors": b"w"}
    with serving_hub("owner/name", files) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        controller.write(engine="vllm", command=None, model=hub.repository)
        service = load_fleet(tmp_path / "fleet.yaml").fleet.services["llm"]

        pin = pin_model(service, Model("name-1", Selection(tuple(files)), commit=hub.commit))

    assert [blob.name for blob in pin.files] == list(files)
