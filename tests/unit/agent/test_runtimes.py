"""Wheels and images, as far as they are known without a host."""

import json
import subprocess
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest

from inferfleet.agent.host.system import write_json
from inferfleet.agent.storage import image_space
from inferfleet.artifacts import registry
from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Runtime
from inferfleet.fleet.lock import Target
from inferfleet.plan.software.wheels import check_distinct, check_wheels, rank
from inferfleet.probe.files import draft_of
from inferfleet.probe.layout import MARKER, Layout
from inferfleet.probe.service.unused import leftovers
from tests.support.registry import serving_image
from tests.support.rendering import GAUDI, NVIDIA
from tests.support.web import serving

HOST = Target(arch="x86_64", glibc="2.35", python="3.10")
DIGEST = "@sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("tag", "refusal"),
    [
        ("py3-none-any", None),
        ("cp38-abi3-manylinux1_x86_64", None),
        ("cp310-cp310-linux_x86_64", None),
        ("cp310-cp310-manylinux_2_35_x86_64", None),
        ("cp312-cp312-linux_x86_64", 'is for Python 3.12, not 3.10. Set runtime.python: "3.12"'),
        ("cp310-cp310-manylinux_2_39_x86_64", "does not run on .* with glibc 2.35"),
        ("cp310-cp310-manylinux2014_aarch64", "does not run on Python 3.10 on Linux x86_64"),
        ("cp310-cp310-musllinux_1_2_x86_64", "does not run"),
        ("cp312-cp312-macosx_11_0_arm64", "does not run"),
        ("py2-none-any", "does not run"),
        ("any (1)", "is not named as a wheel is"),
    ],
)
def test_a_wheel_must_suit_the_hosts(tag, refusal):
    files = [f"engine-1.0-{tag}.whl"]
    if refusal:
        with pytest.raises(SettingError, match=refusal):
            check_wheels(files, "3.10", HOST)
    else:
        assert rank(files[0], "3.10", HOST) is not None


def test_the_closest_wheel_ranks_first():
    tags = ["cp310-cp310-manylinux_2_28_x86_64", "cp310-cp310-manylinux1_x86_64", "py3-none-any"]

    best, good, plain = (rank(f"a-1-{tag}.whl", "3.10", HOST) for tag in tags)
    assert best < good < plain


def test_a_browsers_second_download_is_called_misnamed():
    with pytest.raises(SettingError, match="is not named as a wheel is"):
        rank("a-1-py3-none-any (1).whl", "3.10", HOST)


@pytest.mark.parametrize(
    ("variable", "cuda"),
    [("CUDA_VERSION=12.9.1", "12.9"), ("CUDA_VERSION=", None), ("MY_CUDA_VERSION=13.0", None)],
)
def test_an_images_cuda_release_is_read_from_its_variables(variable, cuda):
    with serving_image([b"layer"]) as site:
        site.push([b"layer"], [variable])
        pin = registry.resolve_image(asdict(Runtime(image=site.image).image), "x86_64")

    assert pin["cuda"] == cuda


def test_a_registrys_login_may_come_from_a_helper(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"credHelpers": {"registry.example": "vault"}}')
    helper = tmp_path / "docker-credential-vault"
    helper.write_text("""#!/bin/sh\necho '{"Username": "me", "Secret": "sesame"}'\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))

    assert registry._login("registry.example") == {"Authorization": "Basic bWU6c2VzYW1l"}
    assert registry._login("other.example") == {}


def test_an_identity_token_is_exchanged_by_oauth(tmp_path, monkeypatch):
    class Azure(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", f'Bearer realm="{site.url}/token",service="acr"')
            self.end_headers()

        def do_POST(self):
            forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"access_token": "granted"}')

    forms = []
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Azure)) as site:
        login = {site.url.replace("http", "https"): {"auth": "MDo=", "identitytoken": "sesame"}}
        (tmp_path / "config.json").write_text(json.dumps({"auths": login}))
        headers = registry._authorization(f"{site.url}/v2/team/engine/manifests/v1")

    assert headers == {"Authorization": "Bearer granted"}
    assert forms == [
        {
            "grant_type": ["refresh_token"],
            "refresh_token": ["sesame"],
            "client_id": ["inferfleet"],
            "service": ["acr"],
            "scope": ["repository:team/engine:pull"],
        }
    ]


def test_a_model_that_another_service_names_by_its_path_is_not_pruned(tmp_path):
    layout = Layout(root=tmp_path)
    write_json(layout.stored("models", "m") / MARKER, {"service": "first"})
    assert leftovers(layout, ["first"]) == ["models/m"]

    model = {"id": "other", "folder": str(layout.stored("models", "m"))}
    manifest = {"model": model, "bind": "127.0.0.1", "ports": [1], "key_variable": "KEY"}
    write_json(layout.service("second").release("r") / "release.json", manifest)
    assert leftovers(layout, ["first"]) == []


def test_two_builds_of_one_package_are_refused():
    with pytest.raises(SettingError, match="are both my-engine"):
        check_distinct(["my_engine-1.0-py3-none-any.whl", "My_Engine-1.1-py3-none-any.whl"])


@pytest.mark.parametrize(
    ("written", "image", "site"),
    [
        ("python", "docker.io/library/python:latest", "https://registry-1.docker.io"),
        ("vllm/vllm-openai:v0.30.0", "docker.io/vllm/vllm-openai:v0.30.0", None),
        (f"ghcr.io/a/b{DIGEST}", f"ghcr.io/a/b{DIGEST}", "https://ghcr.io"),
        (f"ghcr.io/a/b:1{DIGEST}", f"ghcr.io/a/b:1{DIGEST}", None),
        ("http://mirror:5000/a/1.22.0/b:2", "mirror:5000/a/1.22.0/b:2", "http://mirror:5000"),
        (
            "docker.io.example.org/a",
            "docker.io.example.org/a:latest",
            "https://docker.io.example.org",
        ),
    ],
)
def test_an_image_is_named_as_docker_names_it(written, image, site):
    parsed = Runtime(image=written).image

    assert (str(parsed), parsed.site) == (image, site or parsed.site)


@pytest.mark.parametrize(
    ("runtime", "refusal"),
    [
        ({"image": "Team/Engine"}, "runtime.image: write [REGISTRY/]NAME"),
        ({"image": "a/b:1; reboot"}, "runtime.image: write [REGISTRY/]NAME"),
        ({"image": "vllm/vllm-openai"}, "runtime: the image's tag does not tell which vllm"),
        ({"image": "a:1", "path": "/opt/a"}, "runtime.image: cannot be combined with path"),
        ({"packages": "vllm=0.30"}, 'runtime.packages[0]: "vllm=0.30" is not a requirement'),
        ({"packages": "--index-url x"}, "runtime.packages[0]: "),
        ({"packages": "a-1-py3-none-any.whl"}, "runtime.packages[0]: this is a wheel"),
        ({"wheels": "dist/*.whl"}, "runtime.wheels[0]: "),
        ({"packages": "a", "indexes": "https://me:pw@x.org"}, "runtime.indexes[0]: keep the pass"),
        ({"python": "3.10"}, "runtime.python: applies to packages and wheels"),
    ],
)
def test_a_bad_runtime_is_refused_by_its_key(render, runtime, refusal):
    assert render.refusal("vllm", NVIDIA, runtime=runtime).startswith(refusal)


def test_a_tag_or_a_requirement_tells_the_release(render):
    def flags(**runtime):
        return render("vllm", NVIDIA, runtime=runtime).flags

    old, new = flags(version="0.6.6"), flags(version="0.35.0")

    assert flags(image="vllm/vllm-openai:v0.6.6") == flags(packages="vllm==0.6.6") == old != new


@pytest.mark.parametrize(
    ("accelerator", "engine", "options"),
    [
        (NVIDIA, "podman", {"--device=nvidia.com/gpu=all"}),
        (NVIDIA, "docker", {"--gpus=all"}),
        (GAUDI, "podman", {"--cap-add=sys_nice"}),
        (GAUDI, "docker", {"--runtime=habana", "--env=HABANA_VISIBLE_DEVICES=all"}),
    ],
)
def test_a_container_gets_the_cards_and_its_model_read_only(
    render, tmp_path, accelerator, engine, options
):
    model = "/nas/it's $(a model)"
    render("vllm", accelerator, runtime={"image": "a/b:0.26.0"}, model=f"{model}/weights")
    spec = load_offline(str(tmp_path / "fleet.yaml"))[1]["llm"]
    release = replace(spec, container_engine=engine).release(Layout())
    for name, body in {engine: 'printf "%s\\n" "$@"', "nvidia-ctk": "", "id": "echo 999"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "container.sh").write_bytes(release.files["container.sh"].content)

    argv = subprocess.check_output(
        ["sh", tmp_path / "container.sh", "start", "0"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}
    )

    assert {*options, "--user=999:999", f"--volume={model}:{model}:ro"} <= {
        *argv.decode().splitlines()
    }


# As `ctr plugins list --detailed` 1.6.20 prints them (cmd/ctr/commands/plugins/plugins.go).
PLUGINS = """\
Type:          io.containerd.snapshotter.v1
ID:            native
Platforms:     linux/amd64

Type:          io.containerd.content.v1
ID:            content
Exports:
               root      {0}/content

Type:          io.containerd.snapshotter.v1
ID:            overlayfs
Exports:
               enable_remote_snapshot_annotations     true
               root                                   {0}/snapshots
"""
# As in moby's daemon/containerd/service.go and daemon/info.go, and Podman's libpod/define/info.go.
CONTAINERD = {
    "Driver": "overlayfs",
    "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]],
    "Containerd": {"Address": "/run/its.sock"},
}
CLASSIC = {"Driver": "overlay2", "DriverStatus": [["Backing Filesystem", "extfs"]]}


@pytest.mark.parametrize(
    ("engine", "info", "to_pull", "to_load"),
    [
        ("docker", CLASSIC, {"data": 200}, {"data": 300}),
        ("docker", CONTAINERD, *[{"snapshots": 200, "content": 100}] * 2),
        ("podman", {}, {"data": 200, "staging": 100}, {"data": 200, "staging": 300}),
    ],
)
def test_an_image_needs_room_where_its_engine_puts_it(
    tmp_path, monkeypatch, engine, info, to_pull, to_load
):
    def ctr(argv):
        assert argv[:2] == ["ctr", "--address=/run/its.sock"]
        return {"output": PLUGINS.format(tmp_path)}

    store = {"graphRoot": f"{tmp_path}/data", "imageCopyTmpDir": f"{tmp_path}/staging"}
    said = {"store": store} if engine == "podman" else info | {"DockerRootDir": f"{tmp_path}/data"}
    monkeypatch.setattr(image_space, "run", lambda *_: json.dumps(said))
    monkeypatch.setattr(image_space, "ask", ctr)

    for is_load, wanted in ((False, to_pull), (True, to_load)):
        needs = image_space._needs(engine, 100, is_load)
        assert {need.folder.name: need.size for need in needs} == wanted


def test_needs_on_one_disk_add_up_less_the_layers_that_have_arrived(tmp_path, monkeypatch):
    layout, store = (
        Layout(tmp_path),
        {"graphRoot": f"{tmp_path}/a", "imageCopyTmpDir": f"{tmp_path}"},
    )
    monkeypatch.setattr(image_space, "run", lambda *_: json.dumps({"store": store}))
    monkeypatch.setattr(image_space.shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 10**6))

    image_space.require_room_to_pull("podman", "image-1", 10**6)
    with pytest.raises(Failure, match=r"needs about 6 MB in .* has 5 MB free.*image_copy_tmp_dir"):
        image_space.require_room_to_load(layout, "podman", "image-1", 10**6)
    (draft := draft_of(layout.stored("packages", "image-1"))).mkdir(parents=True)
    (draft / "layer").write_bytes(bytes(10**6))
    image_space.require_room_to_load(layout, "podman", "image-1", 10**6)
