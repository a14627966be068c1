"""Builds a conda-forge environment here, for a host that may have no internet."""

import asyncio
import json
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import rattler
from rattler.install import InstallerReporter

from inferfleet.agent.rpc.wire import report
from inferfleet.agent.storage.store import list_entries
from inferfleet.artifacts.cache import cache_folder, cached
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob
from inferfleet.plan.ids import content_id

T = TypeVar("T")

CHANNEL = "conda-forge"


def solve_conda(packages: list[str], platform: str, glibc: str) -> list[dict[str, Any]]:
    records = _run(_solve(packages, platform, glibc), packages, platform)
    blobs = [
        Blob(name=one.file_name, size=one.size or 0, sha256=(one.sha256 or b"").hex(), url=one.url)
        for one in sorted(records, key=lambda record: record.file_name)
    ]
    return [blob.model_dump() for blob in blobs]


def build_environment(
    packages: list[str], platform: str, glibc: str, prefix: str, archives: list[str] | None = None
) -> str:
    """Return a folder whose files will work once they lie at `prefix` on the host.

    `archives` are the files of pinned packages. With them, nothing is solved or downloaded.
    """

    async def install(folder: Path) -> None:
        if archives:
            read = rattler.RepoDataRecord.from_package_archive
            records = [await read(archive) for archive in archives]
        else:
            records = await _solve(packages, platform, glibc)
        await rattler.install(
            records,
            target_prefix=folder,
            alternative_target_prefix=prefix,
            platform=rattler.Subdir(platform),
            execute_link_scripts=False,
            show_progress=False,
            reporter=_Counter(len(records)),  # type: ignore[abstract]
        )

    name = _cache_name(glibc, prefix)
    return str(cached("runtimes", name, lambda folder: _run(install(folder), packages, platform)))


def try_solving(packages: list[str], platform: str, glibc: str, prefix: str) -> None:
    """Fail if `build_environment` would find no such packages."""
    if not (cache_folder() / "runtimes" / _cache_name(glibc, prefix)).exists():
        solve_conda(packages, platform, glibc)


def _cache_name(glibc: str, prefix: str) -> str:
    return f"{Path(prefix).name}-{content_id([glibc, prefix])}"


def list_environment(folder: str) -> list[dict[str, Any]]:
    """The entries of a built environment. Hashing it takes seconds, so they are kept."""

    def write(target: Path) -> None:
        report("hashing")
        (target / "entries.json").write_text(json.dumps(list(list_entries(Path(folder)))))

    name = f"{Path(folder).name}-{Path(folder).stat().st_ctime_ns}"
    return list(json.loads((cached("listings", name, write) / "entries.json").read_text()))


def _run(work: Coroutine[Any, Any, T], packages: list[str], platform: str) -> T:
    try:
        return asyncio.run(work)
    except Exception as error:  # rattler's errors have no common base.
        raise Failure(
            f"cannot get {', '.join(packages)} from {CHANNEL} for {platform}: {error}\n"
            "Check the service's runtime, and this machine's access to the internet."
        ) from None


async def _solve(packages: list[str], platform: str, glibc: str) -> list[rattler.RepoDataRecord]:
    # The host's system, not this machine's. Any kernel that runs Python 3.9 will do.
    processor = {"linux-64": "x86_64"}.get(platform, platform.removeprefix("linux-"))
    traits = [("__unix", "0", "0"), ("__linux", "4.18", "0"), ("__glibc", glibc, "0")]
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
        )
        for name, version, build in [*traits, ("__archspec", "1", processor)]
    ]
    platforms = [rattler.Subdir(platform), rattler.Subdir("noarch")]
    report(f"solving {', '.join(packages)}")
    return await rattler.solve([CHANNEL], packages, platforms=platforms, virtual_packages=system)


class _Counter(InstallerReporter):
    def __init__(self, total: int) -> None:
        self.done, self.total = 0, total

    def on_transaction_operation_complete(self, operation: int) -> None:
        self.done += 1
        report("unpacking packages", self.done, self.total)
