"""Repositories and holds: what pyinfra's apt and dnf operations leave to be done."""

from __future__ import annotations

import base64
import os
import re
from pathlib import Path

from inferfleet.agent.host.system import delete, run, write_file
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_text
from inferfleet.probe.host.packages import VERSION_LOCKS, installed_packages
from inferfleet.probe.layout import DRIVER_HEADER, Layout

MAX_KEY_BYTES = 1 << 20

_APT = Path("/etc/apt")


def fetch_key(layout: Layout, url: str) -> str:
    from inferfleet.agent.host.downloads import explained, is_reachable, open_url

    if url.startswith("http") and not is_reachable(url):
        raise Failure(f"cannot reach {url}.")
    with explained(url), open_url(url, {}) as reply:
        return base64.b64encode(reply.read(MAX_KEY_BYTES)).decode()


def add_repository(
    layout: Layout, manager: str | None, name: str, url: str, suite: str, keys: list[str]
) -> None:
    """`keys` are in base64. The repository is trusted with these, and nothing else is."""
    contents = [base64.b64decode(key) for key in keys]
    if manager == "dnf":
        paths = [Path(f"/etc/pki/rpm-gpg/inferfleet-{name}-{n}") for n in range(len(keys))]
        for path, content in zip(paths, contents):
            write_file(path, content)
        lines = [
            *(f"[inferfleet-{name}]", f"name={name}", f"baseurl={url}", "gpgcheck=1"),
            "gpgkey=" + " ".join(path.as_uri() for path in paths),
            # So that any version can be named, without a module stream for each branch.
            *("module_hotfixes=1", "skip_if_unavailable=0", ""),
        ]
        text = DRIVER_HEADER + "\n".join(lines)
        write_file(Path(f"/etc/yum.repos.d/inferfleet-{name}.repo"), text.encode())
        return
    ours = _APT / f"sources.list.d/inferfleet-{name}.list"
    # apt refuses to work when one repository is listed with two keys.
    others = [_APT / "sources.list", *(_APT / "sources.list.d").glob("*.[ls]*")]
    lines = [line for path in others if path != ours for line in read_text(path).splitlines()]
    if any(url in map(_plain, line.partition("#")[0].split()) for line in lines):
        delete(ours)
        return
    key = _APT / f"keyrings/inferfleet-{name}.{'asc' if b'BEGIN PGP' in contents[0] else 'gpg'}"
    write_file(key, contents[0])
    write_file(ours, f"{DRIVER_HEADER}deb [signed-by={key}] {url} {suite}\n".encode())


def _plain(url: str) -> str:
    return url.rstrip("/")


def offered(
    layout: Layout, manager: str | None, names: list[str], repository: str | None = None
) -> dict[str, list[str]]:
    """The versions of each package. `repository` is a URL for apt, and our name for it for dnf."""
    if manager == "apt":
        rows = re.findall(
            r"(\S+) \| +(\S+) \| (\S+) .*Packages", run("apt-cache", "madison", *names)
        )
        found = [(n, version) for n, version, url in rows if repository in (None, _plain(url))]
    else:
        only = [f"--repo=inferfleet-{repository}", "--refresh"] if repository else []
        options = ["--quiet", "--assumeyes", "--disableplugin=versionlock", *only]
        listing = run("dnf", *options, "repoquery", "--queryformat=|%{name}|%{evr}", *names)
        found = re.findall(r"^\|(\S+)\|(\S+)$", listing, re.MULTILINE)
    return {name: [version for other, version in found if other == name] for name in names}


def prefer(layout: Layout, name: str, patterns: list[str], versions: list[str]) -> str:
    """Write apt's preferences for one command, and return their path.

    With them, the packages that the named ones bring along get the same version.
    """
    path = _APT / f"inferfleet-{name}.preferences"
    stanzas = (
        f"Package: {' '.join(patterns)}\nPin: version {version}\nPin-Priority: {1010 - place}\n"
        for place, version in enumerate(versions)
    )
    write_file(path, (DRIVER_HEADER + "\n".join(stanzas)).encode())
    return str(path)


def finish_installing(layout: Layout) -> None:
    """apt does nothing until what an earlier run left half done is configured, if it can be."""
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    run("dpkg", "--configure", "--pending", "--force-confold", check=False, env=env)


def hold(layout: Layout, manager: str | None, names: list[str], release: list[str]) -> None:
    """Keep upgrades away from `names`, and no longer from `release`."""
    if manager == "apt":
        for action, some in (("unhold", release), ("hold", names)):
            if some:
                run("apt-mark", action, *some, check=action == "hold")
        return
    # dnf's own command would first fetch every repository's metadata.
    lines = read_text(VERSION_LOCKS).splitlines()
    kept = [line for line in lines if re.sub(r"-\d+:.*", "", line) not in (*names, *release)]
    held = installed_packages(manager, names) if names else {}
    for name, package in held.items():
        epoch = "" if ":" in package["version"] else "0:"
        kept.append(f"{name}-{epoch}{package['version']}.*")
    write_file(VERSION_LOCKS, "".join(f"{line}\n" for line in kept).encode())
