"""`runtime.volumes`, from the fleet file to the container's command line."""

import shlex
from dataclasses import replace

import pytest

from inferfleet.errors import SettingError
from inferfleet.plan.host.questions import questions
from inferfleet.plan.release.preview import with_likely_mount
from inferfleet.plan.rollout.revisions import revision
from inferfleet.plan.software.models import Model, Selection
from inferfleet.plan.validate.volumes import check_volumes_on
from inferfleet.probe.layout import Layout
from tests.support.rendering import CPU
from tests.unit.plan.test_plan import host


def image(*volumes, **more):
    return {"image": "a/b:0.30.0", "volumes": list(volumes), **more}


def mounts(spec):
    """Those after the service's own folder, as the shell reads them."""
    script = with_likely_mount(spec).release(Layout()).files["container.sh"].content.decode()
    words = shlex.split(script.rpartition("\nexec ")[2])
    return [word.removeprefix("--volume=") for word in words if word.startswith("--volume=")][1:]


def test_volumes_are_mounted_as_docker_would_and_stay_text(render):
    runtime = image("/a", "/b/:ro", "/c://x/../d", "/it's $(id):/e f:rw")

    assert mounts(render("vllm", CPU, runtime=runtime).spec) == [
        "/models/m:/models/m:ro",
        *("/a:/a:rw", "/b:/b:ro", "/c:/d:rw", "/it's $(id):/e f:rw"),
    ]


def test_a_model_that_is_a_volume_is_mounted_once(render):
    assert mounts(render("vllm", CPU, runtime=image("/models/m")).spec) == [
        "/models/m:/models/m:rw"
    ]


@pytest.mark.parametrize(
    ("volume", "message"),
    [
        ("cache:/cache", '[0]: "cache" is a named volume. Write the path of its folder'),
        ("./data:/data", '"./data" must be an absolute path on the hosts'),
        ("/data:data", '"data" must be an absolute path in the container'),
        ("/data:/data:ro,z", '"ro,z" is not supported as an option'),
        ("/data::ro", "is not a volume. Write HOST_PATH"),
        ({"/a": "/b"}, "with no space after a colon"),
        ("/data:/", "hide the whole image"),
        ("/opt", "its own mounts in /opt/inferfleet"),
        ("/x:/opt/inferfleet/home", "its own mounts in /opt/inferfleet"),
        ("/x.json:/models/m/config.json", "inferfleet mounts /models/m itself"),
        ("/mnt/all:/models", "model: this is a path on the hosts"),
    ],
)
def test_a_volume_that_cannot_work_is_refused(render, volume, message):
    assert message in render.refusal("vllm", CPU, runtime=image(volume))


def test_volumes_need_an_image_and_a_place_each(render):
    assert "applies to an image" in render.refusal("vllm", CPU, runtime={"volumes": "/a"})
    assert "[1]: two volumes are at /a" in render.refusal("vllm", CPU, runtime=image("/a", "/b:/a"))


def test_a_volume_in_roots_home_draws_a_warning_unless_the_engine_is_root(render):
    cache = "/hf:/root/.cache/huggingface"

    assert "its home is not /root" in render("vllm", CPU, runtime=image(cache)).warnings
    assert "/root" not in render("vllm", CPU, runtime=image(cache, root=True)).warnings


def test_a_flags_path_in_a_volume_is_not_looked_for_on_the_host(render):
    args = {"chat-template": "/in/t.jinja", "lora-modules": ["a=/in/a", "b=/inside"]}

    rendered = render("vllm", CPU, runtime=image("/data:/in"), args=args)

    asked = questions({"llm": rendered.spec.service}, "cpu")
    assert (asked["paths"], asked["volumes"]) == (["/models/m", "/inside"], ["/data"])
    assert rendered.flags["--chat-template"] == "/in/t.jinja"
    assert "deliver" not in rendered.warnings


def test_a_host_is_refused_for_a_missing_path_or_a_hidden_link(render):
    spec = render("vllm", CPU, runtime=image("/data:/blobs")).spec
    linked = Model("m", Selection(()), folder="/models/m", linked=("/blobs/7f",))

    with pytest.raises(SettingError, match="/data is not on the host"):
        check_volumes_on(spec, host().model_copy(update={"missing_volumes": ["/data"]}))
    with pytest.raises(SettingError, match="inferfleet mounts /blobs/7f itself"):
        check_volumes_on(replace(spec, model=linked), host())


def test_a_volume_is_part_of_the_release_and_the_revision(render):
    specs = [render("vllm", CPU, runtime=image(*some)).spec for some in ([], ["/a"], ["/a:ro"])]

    assert len({spec.release(Layout()).id for spec in specs}) == 3
    assert len({revision(spec.service, spec, None) for spec in specs}) == 3
