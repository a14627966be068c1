"""Builds a conda-forge environment here, for a host that may have no internet."""

import asyncio
from pathlib import Path

import rattler
from rattler.install import InstallerReporter

from inferfleet.agent.wire import report
from inferfleet.artifacts.cache import cached
from inferfleet.errors import Failure
from inferfleet.plan.ids import content_id

CHANNEL = "conda-forge"


def build_environment(packages: list[str], platform: str, glibc: str, prefix: str) -> str:
    """Return a folder whose files will work once they lie at `prefix` on the host."""

    def build(folder: Path) -> None:
        try:
            asyncio.run(_install(packages, platform, glibc, prefix, folder))
        except Exception as error:  # rattler's errors have no common base.
            raise Failure(
                f"cannot get {', '.join(packages)} from {CHANNEL} for {platform}: {error}\n"
                "Check the service's runtime, and this machine's access to the internet."
            ) from None

    name = f"{Path(prefix).name}-{content_id([glibc, prefix])}"
    return str(cached("runtimes", name, build))


async def _install(packages: list[str], platform: str, glibc: str, prefix: str, to: Path) -> None:
    # The host's system, not this machine's. Any kernel that runs Python 3.9 will do.
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {"__unix": "0", "__linux": "4.18", "__glibc": glibc}.items()
    ]
    subdir = rattler.Subdir(platform)
    report(f"solving {', '.join(packages)}")
    records = await rattler.solve(
        [CHANNEL], packages, platforms=[subdir, rattler.Subdir("noarch")], virtual_packages=system
    )
    await rattler.install(
        records,
        target_prefix=to,
        alternative_target_prefix=prefix,
        platform=subdir,
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Counter(len(records)),  # type: ignore[abstract]
    )


class _Counter(InstallerReporter):
    def __init__(self, total: int) -> None:
        self.done, self.total = 0, total

    def on_transaction_operation_complete(self, operation: int) -> None:
        self.done += 1
        report("downloading packages", self.done, self.total)
