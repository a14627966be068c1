"""Compile caches: where an engine keeps them, and how one gets from host to host.

The engine's account owns a cache, and we may be root. So no link in a cache is ever followed.
"""

from __future__ import annotations

import base64
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from inferfleet.agent.host.account import make_private_folder
from inferfleet.agent.host.system import commit, delete, flush_disk, write_json
from inferfleet.agent.storage.store import check_name, list_entries, require_room
from inferfleet.probe.files import draft_of
from inferfleet.probe.layout import CACHES, MARKER, Layout, ServiceFolder
from inferfleet.probe.service.engine_logs import own_logs
from inferfleet.probe.service.logs import likely_cause
from inferfleet.probe.service.supervisors import engine_log

# A cache travels as an item of this store that holds one file.
STORE, PACK = "packages", "cache.tar"
PAGE_BYTES = 1 << 22

# Each compiler's variable, and its folder. Gaudi's recipes are named by the launch itself.
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "SGLANG_CACHE_DIR": "sglang",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def cache_folder(service: ServiceFolder) -> Path | None:
    """None for a start that shares no cache."""
    name = service.state().get("cache")
    return service.layout.stored(CACHES, name) if name else None


def cache_variables(service: ServiceFolder) -> dict[str, str]:
    """They are no part of a release, and the service's own `env` overrides them."""
    folder = cache_folder(service)
    return {variable: str(folder / name) for variable, name in _FOLDERS.items()} if folder else {}


def pack_cache(layout: Layout, name: str, item: str, cache: str) -> list[dict[str, Any]]:
    """Make `item` of the service's cache, and return its entries: none for an empty cache."""
    import tarfile

    source, folder = layout.stored(CACHES, cache), layout.stored(STORE, item)
    if not (size := sum(status.st_size for _, status, _ in _files(source))):
        return []
    draft = draft_of(folder)
    for path in (draft, folder):
        delete(path)
    draft.mkdir(parents=True)
    try:
        require_room(folder, 2 * size)
        with tarfile.open(draft / PACK, "w") as pack:
            for below, status, file in _files(source):
                member = tarfile.TarInfo(below)
                member.size, member.mode, member.mtime = (
                    status.st_size,
                    status.st_mode,
                    status.st_mtime,
                )
                pack.addfile(member, file)
        entries = list(list_entries(draft))
        write_json(draft / MARKER, {"service": name, "entries": entries})
        commit(draft, folder)
    finally:
        delete(draft)
    return entries


def read_pack(layout: Layout, item: str, offset: int) -> str:
    """For hosts that cannot reach each other. In base64, and empty at the end."""
    with (layout.stored(STORE, item) / PACK).open("rb") as pack:
        pack.seek(offset)
        return base64.b64encode(pack.read(PAGE_BYTES)).decode()


def unpack_cache(layout: Layout, item: str, cache: str) -> int:
    """Add the files that the cache lacks, and count them. The old release may be using it."""
    import tarfile

    source, folder = layout.stored(STORE, item) / PACK, layout.stored(CACHES, cache)
    make_private_folder(layout, folder)
    require_room(folder, 2 * source.stat().st_size)
    with tarfile.open(source) as pack:
        files = ((member, pack.extractfile(member)) for member in pack if member.isfile())
        added = sum(_add(folder, m.name, m.mode, m.mtime, file) for m, file in files if file)
    flush_disk(folder)
    return added


def set_cache_aside(layout: Layout, name: str, failures: Sequence[str]) -> bool:
    """After a failed start. False if the cache is empty, or the log matches one of `failures`."""
    service = layout.service(name)
    if not (cache := cache_folder(service)) or not any(_files(cache)):
        return False
    for replica in service.replicas():
        logs = [engine_log(service, replica), *own_logs(service, replica).values()]
        if likely_cause("\n".join(logs), dict.fromkeys(failures, "")):
            return False
    aside = draft_of(cache)
    aside.mkdir(mode=0o700, exist_ok=True)
    # The folder itself stays, as a container may have mounted it.
    for path in list(cache.iterdir()):
        if os.path.lexists(aside / path.name):
            # What was set aside earlier is the fuller copy.
            delete(path)
        else:
            path.rename(aside / path.name)
    return True


def settle_cache(layout: Layout, name: str, was_at_fault: bool) -> None:
    """Delete what was set aside, or put it back: an earlier release may need it."""
    if not (cache := cache_folder(layout.service(name))) or not draft_of(cache).exists():
        return
    for path in [] if was_at_fault else list(draft_of(cache).iterdir()):
        delete(cache / path.name)
        path.rename(cache / path.name)
    delete(draft_of(cache))


def _files(cache: Path) -> Iterator[tuple[str, os.stat_result, IO[bytes]]]:
    """Each plain file: its path below `cache`, and the file, open."""
    for parent, _, names, descriptor in os.fwalk(cache) if cache.is_dir() else ():
        for name in sorted(names):
            try:
                opened = os.open(name, _NO_LINK, dir_fd=descriptor)
            except OSError:
                continue
            with open(opened, "rb") as file:
                if stat.S_ISREG((status := os.fstat(opened)).st_mode):
                    yield os.path.relpath(f"{parent}/{name}", cache), status, file


def _add(cache: Path, path: str, mode: int, mtime: float, content: IO[bytes]) -> bool:
    check_name(path)
    *folders, name = path.split("/")
    owner, draft = cache.stat(), f".{name[:200]}.part"
    with ExitStack() as stack:
        stack.callback(os.close, parent := os.open(cache, os.O_RDONLY))
        for folder in folders:
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=parent)
                os.chown(folder, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
            parent = os.open(folder, _NO_LINK | os.O_DIRECTORY, dir_fd=parent)
            stack.callback(os.close, parent)
        if os.access(name, os.F_OK, dir_fd=parent):
            return False
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=parent)
        new = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o755, dir_fd=parent)
        with open(new, "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fchown(new, owner.st_uid, owner.st_gid)
            # Build tools go by these.
            os.utime(new, (mtime, mtime))
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    return True
