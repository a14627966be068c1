"""Has uv work out which wheels a runtime is made of, for hosts that are unlike this machine."""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import uv

from inferfleet.agent.downloads import explained, open_url
from inferfleet.agent.wire import report
from inferfleet.artifacts.files import measure, netrc_headers
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob, Target
from inferfleet.fleet.versions import parse_version
from inferfleet.plan.wheels import file_name, rank

# The minor releases of glibc that uv can resolve for.
_GLIBCS = (17, 28, *range(31, 41))


def resolve_wheels(
    requirements: dict[str, str],
    no_deps: list[str],
    indexes: list[str],
    python: str,
    target: dict[str, str],
    preferred: dict[str, str] | None = None,
) -> dict[str, dict[str, Any]]:
    """Each package's wheel, by its name. Those on this machine are left out.

    `requirements` go by name too, and `no_deps` names those whose dependencies are not wanted.
    A `preferred` version is kept where the requirements allow it.
    """
    place = Target(**target)
    glibc = max(
        (minor for minor in _GLIBCS if (2, minor) <= parse_version(place.glibc)), default=17
    )
    options = [
        *(f"--python-version={python}", f"--python-platform={place.arch}-manylinux_2_{glibc}"),
        *(f"--index={url}" for url in indexes),
    ]
    alone = [line for name, line in requirements.items() if name in no_deps]
    together = [line for name, line in requirements.items() if name not in no_deps]
    report("resolving")
    earlier = _pylock(preferred or {})
    packages = _compile(together, no_deps, options, earlier)
    packages += _compile(alone, [], [*options, "--no-deps"], earlier)
    ours = {name for name, line in requirements.items() if " @ file:" in line}
    return {
        package["name"]: _best_wheel(package, python, place).model_dump()
        for package in packages
        if package["name"] not in ours
    }


def _pylock(versions: Mapping[str, str]) -> str:
    """uv keeps the versions that its output file already has."""
    packages = ", ".join(f'{{name = "{n}", version = "{v}"}}' for n, v in versions.items())
    return f'lock-version = "1.0"\ncreated-by = "uv"\npackages = [{packages}]\n'


def _compile(
    lines: Sequence[str], excluded: Sequence[str], options: Sequence[str], earlier: str
) -> list[Any]:
    if not lines:
        return []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "wanted.in").write_text("\n".join(lines))
        Path(folder, "excluded.in").write_text("\n".join(excluded))
        Path(folder, "pylock.toml").write_text(earlier)
        argv = [
            *(uv.find_uv_bin(), "pip", "compile", "wanted.in", "--excludes=excluded.in", *options),
            # Hosts compile nothing, and a build here would be for this machine.
            *("--only-binary=:all:", "--format=pylock.toml", "--quiet", "--color=never"),
            *("--output-file=pylock.toml", "--no-python-downloads", f"--python={sys.executable}"),
            # Or a wheel that was rebuilt at its URL would keep the hash in uv's cache.
            "--refresh",
        ]
        done = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise Failure(
                f"uv finds no set of wheels:\n{done.stderr.decode(errors='replace').strip()}\n"
                "Check the runtime's names, versions and URLs. For a package that is published "
                "only as source, build a wheel and list it under wheels."
            )
        packages = tomllib.loads(Path(folder, "pylock.toml").read_text()).get("packages", [])
        for package in packages:
            package["files"] = [*package.get("wheels", []), *filter(None, [package.get("archive")])]
            for file in (file for file in package["files"] if "url" not in file):
                file["url"] = Path(os.path.normpath(Path(folder, file["path"]))).as_uri()
    return list(packages)


def _best_wheel(package: Mapping[str, Any], python: str, target: Target) -> Blob:
    files = {file_name(file["url"]): file for file in package["files"]}
    ranks = {name: rank(name, python, target) for name in files if name.endswith(".whl")}
    usable = sorted((place, name) for name, place in ranks.items() if place is not None)
    if not usable:
        raise Failure(f"{package['name']} has no wheel for these hosts. Build one, and list it.")
    name = usable[0][1]
    file, url = files[name], files[name]["url"].partition("#")[0]
    digest = file.get("hashes", {}).get("sha256")
    if not (digest and (size := file.get("size") or _size_at(url))):
        return measure(name, url)
    return Blob(name=name, size=size, sha256=digest, url=url)


def _size_at(url: str) -> int:
    with explained(url), open_url(url, netrc_headers(url)) as reply:
        return int(reply.headers.get("Content-Length") or 0)
