"""Engines in images, under real Podman and real Docker."""

import json
import subprocess
from pathlib import Path

import pytest

from inferfleet.artifacts.conda import build_environment
from tests.lab import observe
from tests.support import hangs, lab
from tests.support.controller import MODEL
from tests.support.hub import serving_hub
from tests.support.lab import wait_until
from tests.support.registry import layer, serving_image, with_libraries
from tests.support.wheels import engine_wheel

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def python_layer(hosts):
    root = lab.base_image()
    ssl = "/usr/lib/python3.11/lib-dynload/_ssl.cpython-311-x86_64-linux-gnu.so"
    files = with_libraries(root, ["/usr/bin/python3", "/usr/bin/python3.11", ssl])
    del files[ssl]
    return layer(files | {"/usr/lib/python3.11": root / "usr/lib/python3.11"})


def text_layer(folder, name, text):
    (folder / "file").write_text(text)
    return layer({name: folder / "file"})


def images(host, engine):
    return host.run(f"{engine} images --quiet").split()


@pytest.mark.engine
def test_llama_cpp_serves_from_an_image_under_podman(hosts, spend, real_model, tmp_path):
    host, controller = hosts[0], spend(hosts[:1])
    packages = ["llama.cpp ==9222 cpu*", "libblas * *openblas"]
    folder = Path(build_environment(packages, "linux-64", "2.28", "/llama"))
    programs = [folder / "bin/llama-server", *folder.glob("*/libggml-cpu*.so")]
    linked = subprocess.check_output(["ldd", *programs], text=True).split()
    needed = {*programs, *(Path(word) for word in linked if word.startswith(f"{folder}/bin/../"))}
    files = {f"/usr/{path.parent.resolve().name}/{path.name}": path for path in needed}
    layers = [
        layer(with_libraries(lab.base_image(), ["/lib/x86_64-linux-gnu/libutil.so.1"])),
        layer(files),
    ]
    controller.env["LLM_KEY"] = "key-for-the-container"

    with serving_image(layers) as registry:
        controller.write(
            engine="llamacpp",
            runtime={"image": registry.image},
            model=MODEL,
            command=None,
            files=None,
            api_key={"env": "LLM_KEY"},
            # A batch of 32 tokens would load MKL, which this image leaves out.
            args={"threads": 1, "ubatch-size": 16},
            watchdog=5,
            checks=[{"prompt": "The capital of France is", "contains": "Paris", "max_tokens": 4}],
        )
        served = controller.serve()

    assert json.loads(controller.shell(served.curl_line))["choices"][0]["text"].startswith(" Paris")
    assert "model loaded" in (controller.results(host.address) / "replica-0/engine.log").read_text()
    assert host.run("ps -o user:20= -C llama-server") == "inferfleet"
    assert observe.UNIT in host.run("cat /proc/$(pgrep llama-server)/cgroup")
    assert "key-for-the-container" not in host.run("podman inspect inferfleet-llm-0; ps -eo args")
    # The registry is gone, and is not needed.
    pid = observe.unit(host, "MainPID")
    controller.serve()
    assert observe.unit(host, "MainPID") == pid
    variables = host.run("cat /proc/$(pgrep llama-server)/environ").split("\0")
    (cache,) = (one.partition("=")[2] for one in variables if one.startswith("TRITON_CACHE_DIR="))
    host.run(f"mkdir /proc/$(pgrep llama-server)/root{cache}")
    assert host.path(cache).is_dir()

    root = host.path("/opt/inferfleet")
    host.reboot()
    hangs.await_deeds(root, ["rebooted", "passed"])
    host.run("pkill -STOP llama-server")
    hangs.await_deeds(root, ["rebooted", "passed", "hung", "restarted", "passed"])
    assert len(host.run("pgrep llama-server").split()) == 1
    controller.pyinfra("remove", "-y")
    assert (images(host, "podman"), observe.traces(host)) == ([], "")


def test_a_cached_model_and_its_companions_can_be_read_in_an_image(hosts, spend, python_layer):
    host, controller = hosts[0], spend(hosts[:1])
    # As huggingface_hub 2.8 keeps a file that came through Xet (utils/_shared_blobs.py).
    host.run(
        "mkdir -p /hub/blobs/7f /hub/m/blobs /hub/m/snapshots/1 /own; cd /hub/m; "
        "echo weights >../blobs/7f/7f0; ln -s ../../blobs/7f/7f0 blobs/w; "
        "ln -s ../../blobs/w snapshots/1/model.safetensors; echo own >/own/adapter_model.bin; "
        "mkdir -m 777 /kept /written; echo volume >/kept/adapter_model.bin"
    )
    (controller.folder / "t.jinja").write_text("template\n")
    site = "/usr/lib/python3/dist-packages"
    files = {f"{site}/{module}.py": "" for module in ("torch", "vllm")}
    files[f"{site}/vllm-0.30.0.dist-info/METADATA"] = "Name: vllm\nVersion: 0.30.0\n"
    # It reads all that its command line names, and fails if it cannot.
    files["/usr/bin/vllm"] = (
        '#!/bin/sh -e\nfor word; do case $word in /*|*=/*) find -L "${word#*=}" ! -type d '
        "! -name '.*' -exec cat {} + >>read; esac; done\n"
        "echo $WHO >/out/who; echo 2>/dev/null >/in/not || true\nexec python3 engine.py --port $6\n"
    )
    for number, text in enumerate(files.values()):
        (controller.folder / str(number)).write_text(text)
        (controller.folder / str(number)).chmod(0o755)
    engine = {name: controller.folder / str(number) for number, name in enumerate(files)}
    engine |= with_libraries(lab.base_image(), ["/usr/bin/find", "/usr/bin/cat", "/usr/bin/env"])
    args = {"lora-modules": ["a=owner/a", "own=/own", "in=/in"], "chat-template": "./t.jinja"}

    adapter = {"adapter_model.safetensors": b"hub\n"}
    with (
        serving_image([python_layer, layer(engine)]) as registry,
        serving_hub("owner/a", adapter) as hub,
    ):
        controller.env.update(HF_ENDPOINT=hub.url, HF_HOME=str(controller.folder / "hub"))
        runtime = {"image": registry.image, "version": "0.30.0"}
        runtime["volumes"] = ["/kept:/in:ro", "/written:/out"]
        settings = {"model": "/hub/m/snapshots/1", "wrapper": ["env", "WHO={host}/{replica}"]}
        controller.write(engine="vllm", command=None, runtime=runtime, args=args, **settings)
        controller.serve()

    read = host.run("cat /opt/inferfleet/services/llm/work/0/read").split()
    assert sorted(read) == ["hub", "own", "template", "volume", "weights"]
    assert host.run("cat /written/who; ls /kept").split() == [
        f"{host.address}/0",
        "adapter_model.bin",
    ]
    # The hub is gone, and is not needed.
    assert "start and verify" not in controller.serve().output
    host.run("mv /kept /moved")
    assert "volumes[0]: /kept is not on the host" in controller.serve(status=1).output
    host.run("mv /moved /kept; rm /hub/blobs/7f/7f0")
    assert "model.safetensors is a broken link" in controller.serve(status=1).output


def test_a_host_that_reaches_the_registry_pulls_and_old_images_go(hosts, spend, python_layer):
    host, controller = hosts[0], spend(hosts[:1])
    with serving_image([python_layer], lab.GATEWAY) as registry:
        controller.write(runtime={"image": registry.image})
        host.run("mount -t tmpfs -o size=1m none /var/tmp")
        refused = controller.serve(status=1).output
        assert "MB in /var/tmp, and that disk has 1 MB free" in refused
        host.run("umount /var/tmp")
        controller.serve()
        assert registry.visitors == [host.address]

        for version in "23":
            registry.push([python_layer, text_layer(controller.folder, "/version", version)])
            controller.inferfleet("lock", "--update")
            assert registry.digest in (controller.folder / "fleet.lock").read_text()
            controller.serve()

    assert len(observe.starts(host)) == 3
    assert len(images(host, "podman")) == 2
    host.run(f"kill -9 {observe.unit(host, 'MainPID')}")
    wait_until(lambda: len(observe.starts(host)) == 4)
    assert observe.answers(host, controller.port)
    assert host.run("pgrep -fc '[e]ngine.py --bind'") == "1"

    host.run("podman tag $(podman images --quiet | head -1) localhost/built-here")
    (controller.folder / "fleet.lock").unlink()
    controller.write(runtime={"image": "localhost/built-here"})
    controller.serve()
    controller.write(runtime={"image": "localhost/not-built"})
    assert "the host has no image localhost/not-built:latest" in controller.serve(status=1).output


def test_wheels_are_layered_on_a_gaudi_image_under_docker(machine, python_layer):
    host, controller = machine("gaudi", "ubuntu")
    settings = host.path("/etc/docker/daemon.json")
    plain = {"insecure-registries": [f"{lab.GATEWAY}/32"]}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | plain))
    host.run("rm /usr/bin/podman; systemctl start docker")
    controller.group["accelerator"]["driver"] = "1.22.0-740"
    engine_wheel(controller.folder, first="import from_the_image")
    extra = text_layer(controller.folder, "/usr/lib/python3/dist-packages/from_the_image.py", "")

    with serving_image([python_layer, extra]) as registry:
        runtime = {"image": registry.image, "wheels": "*.whl", "python": "3.11"}
        controller.write(runtime=runtime, command=["engine", "--port", "{port}"], files=None)
        controller.serve()

    (container,) = json.loads(host.run("docker inspect inferfleet-llm-0"))
    assert container["HostConfig"]["Runtime"] == "habana"
    assert json.loads(settings.read_text())["bridge"] == "none"
    assert "habanalabs-container-runtime" in host.run("apt-mark showhold")
    assert observe.starts(host)[0]["env"]["HABANA_VISIBLE_MODULES"] == "0,1"
    controller.serve()
    assert len(observe.starts(host)) == 1

    with serving_image([python_layer], lab.GATEWAY) as registry:
        controller.write(runtime={"image": registry.image})
        controller.serve()
    assert len(images(host, "docker")) == 2
    controller.pyinfra("remove", "-y")
    assert (host.run("docker ps --all --quiet"), images(host, "docker")) == ("", [])
