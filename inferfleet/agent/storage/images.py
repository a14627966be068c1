"""Gets images into Podman or Docker, under a name of ours, and out again."""

from __future__ import annotations

import io
import json
import os
import subprocess
import tarfile
import tempfile
from contextlib import suppress

from inferfleet.agent.host.system import delete, run, write_file
from inferfleet.agent.storage.image_space import require_room_to_load, require_room_to_pull
from inferfleet.probe.errors import Failure
from inferfleet.probe.host.containers import container_engine, image_id, our_images
from inferfleet.probe.layout import Layout, image_tag


def engine_of(layout: Layout) -> str:
    if not (engine := container_engine(layout)):
        raise Failure("the host has neither Podman nor Docker. Install one.")
    return engine


def pull_image(
    layout: Layout, item: str, source: str, site: str | None, size: int = 0
) -> str | None:
    """Take the image from the host's own, or from the registry at `site`. Returns why not."""
    engine = _claim(layout)
    if image_id(layout, source):
        run(engine, "tag", source, image_tag(item))
    else:
        if refusal := _pull(engine, item, source, site, size):
            # Before the layers are sent, which may take an hour.
            require_room_to_load(layout, engine, item, size)
            return refusal
        # Our name alone keeps it, so that pruning frees it.
        run(engine, "tag", source, image_tag(item))
        if engine == "podman":
            run(engine, "untag", image_tag(item), source, check=False)
        else:
            run(engine, "rmi", source, check=False)
    _flush_images()
    return None


def _pull(engine: str, item: str, source: str, site: str | None, size: int) -> str | None:
    from inferfleet.agent.host.downloads import is_reachable

    if not site or not is_reachable(site):
        return "no way to its registry." if site else "it is in the bundle."
    require_room_to_pull(engine, item, size)
    plain = ["--tls-verify=false"] if engine == "podman" and site.startswith("http:") else []
    try:
        run(engine, "pull", "--quiet", *plain, source)
    except Failure as failure:
        return str(failure)
    return None


def load_image(layout: Layout, item: str, config: str, layers: list[str]) -> None:
    """Stream its files from the store as an archive, of the kind that both engines read."""
    engine, folder = _claim(layout), layout.stored("packages", item)
    index = json.dumps([{"Config": config, "RepoTags": [image_tag(item)], "Layers": layers}])
    header = tarfile.TarInfo("manifest.json")
    header.size = len(index)
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with (
            suppress(BrokenPipeError),
            subprocess.Popen([engine, "load", "--quiet"], **streams) as loader,  # type: ignore[call-overload]
            tarfile.open(fileobj=loader.stdin, mode="w|") as archive,
        ):
            archive.addfile(header, io.BytesIO(index.encode()))
            for name in dict.fromkeys([config, *layers]):
                archive.add(folder / name, name)
        if item not in our_images(layout):
            log.seek(0)
            raise Failure(f"{engine} load failed: {log.read().decode(errors='replace').strip()}")
    _flush_images()


def _flush_images() -> None:
    """Every disk, as an engine may keep an image's parts on several."""
    os.sync()


def remove_image(layout: Layout, item: str) -> None:
    """One that a container of the site's is using stays."""
    run(engine_of(layout), "rmi", image_tag(item), check=False)


def remove_images(layout: Layout) -> None:
    for item in our_images(layout):
        remove_image(layout, item)
    delete(layout.root / "images")


def _claim(layout: Layout) -> str:
    """Note the engine, so that installing the other one later does not hide our images."""
    engine = engine_of(layout)
    write_file(layout.root / "images" / engine, b"")
    return engine
