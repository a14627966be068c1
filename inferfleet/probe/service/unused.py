"""What no current or kept release needs any more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from inferfleet.probe.files import draft_of, finished_items, link_name, read_json, read_manifest
from inferfleet.probe.host.containers import our_images
from inferfleet.probe.layout import CACHES, LAST, MARKER, OPEN, Layout, ServiceFolder
from inferfleet.probe.records import item_paths
from inferfleet.probe.service.checkpoints import read_checkpoint


def leftovers(
    layout: Layout, names: Sequence[str], held_images: Sequence[str] | None = None
) -> list[str]:
    """Paths below the root folder, and images as images/ITEM. Releases come last.

    Only what the services `names` have used or staged counts: an item that nothing uses may be
    another fleet's, staged for its next run.
    """
    needed: set[str] = set()
    dropped: set[str] = set()
    old: list[Path] = []
    for service in layout.services():
        kept = {link_name(service.current), link_name(service.previous)}
        kept |= {read_checkpoint(service, OPEN).get(key) for key in ("release", "previous")}
        kept |= {read_checkpoint(service, w).get("release") for w in service.older_checkpoints()}
        for release in finished_items(service.path / "releases"):
            is_old = service.name in names and release not in kept
            (dropped if is_old else needed).update(_uses(service, release))
            old += [service.release(release)] if is_old else []
        needed |= _caches(service)
        proofs = service.path.glob("proofs/*") if service.name in names else ()
        old = [p for p in proofs if read_json(p / "proof.json").get("release") not in kept] + old
    # A release whose description is damaged may need any item.
    if any(one.current.is_symlink() and not one.manifest() for one in layout.services()):
        return []
    ours = {item for item in _stored(layout, names, dropped) if _name(item) not in needed}
    held_images = our_images(layout) if held_images is None else held_images
    staged = dropped | set(map(_name, ours))
    ours |= {f"images/{item}" for item in held_images} & (staged - needed)
    return [*sorted(ours), *(str(path.relative_to(layout.root)) for path in old)]


def _uses(service: ServiceFolder, release: str) -> Iterator[str]:
    is_current = release == link_name(service.current)
    manifest = service.manifest() if is_current else read_manifest(service.release(release))
    yield from item_paths(manifest)
    yield f"{CACHES}/{manifest.get('cache')}"
    # A fleet file may name another service's item by its path.
    for path in (manifest.get("model", {}).get("folder"), manifest.get("runtime", {}).get("path")):
        with suppress(ValueError):
            yield "/".join(Path(path or "").relative_to(service.layout.root).parts[:2])


def _stored(layout: Layout, names: Sequence[str], dropped: set[str]) -> Iterator[str]:
    for store in ("runtimes", "models", "packages"):
        for marker in (layout.root / store).glob(f"*/{MARKER}"):
            item = f"{store}/{marker.parent.name}"
            if _name(item) in dropped or read_json(marker).get("service") in names:
                yield item
    # No cache is staged for a later run, so one that nothing names is nobody's.
    for cache in (layout.root / CACHES).glob("*") if names else ():
        yield f"{CACHES}/{cache.name}"


def _caches(service: ServiceFolder) -> set[str]:
    """Those that it was started with, now and at each checkpoint."""
    records = (read_checkpoint(service, w) for w in (OPEN, LAST, *service.older_checkpoints()))
    states = (service.state(), *(record.get("state", {}) for record in records))
    folders = [Path(CACHES, name) for state in states if (name := state.get("cache"))]
    return {str(path) for folder in folders for path in (folder, draft_of(folder))}


def _name(item: str) -> str:
    """Packages stay as long as the runtime or image that was made of them."""
    store, _, name = item.partition("/")
    if store == "packages":
        store = "images" if name.startswith("image-") else "runtimes"
    return f"{store}/{name}"
