"""Has uv work out which wheels a runtime is made of, for hosts that are unlike this machine."""

import os
import re
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferfleet.agent.host.downloads import explained, open_url
from inferfleet.agent.rpc.wire import report
from inferfleet.artifacts.files import measure, netrc_headers
from inferfleet.artifacts.sdists import build_wheel, run_uv
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob, Target
from inferfleet.fleet.versions import parse_version
from inferfleet.plan.software.wheels import file_name, rank

# The minor releases of glibc that uv can resolve for.
_GLIBCS = (17, 28, *range(31, 41))

# uv names the package that stops it only in words. pyproject.toml pins the series that uses these.
_WANTS_A_BUILD = re.compile(r"Wheels are required for `([\w.-]+)`")
_NOT_FOLLOWED = re.compile(r"Consider adding `([\w.-]+)\S* @ (https?://[^`\s]+)")
_BAD_URL = re.compile(r"(?:Failed to [a-z ]+|conflicting URLs for package) `([\w.-]+)(?: @ |`:)")
_ABSENT = re.compile(
    r"([\w.-]+) was not found in the package registry|there is no version of ([\w.-]+)"
    r"|(?:Wheels are available|we only found wheels) for `([\w.-]+)`"
)
_FIX = (
    "Check the runtime's names, versions, indexes and URLs. For a package that cannot be had, list "
    "a wheel of it under wheels; or put what asks for it under no_deps, and list what that needs."
)


class _Unresolved(Failure):
    """In uv's words."""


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
    search = _Search(requirements, indexes, python, Target(**target), preferred or {})
    alone = [line for name, line in requirements.items() if name in no_deps]
    together = [line for name, line in requirements.items() if name not in no_deps]
    packages = search.resolve(together, no_deps) + search.resolve(alone, [], "--no-deps")
    if search.lacking or search.conflicts:
        raise Failure(search.complaint())
    ours = {name for name, line in requirements.items() if " @ file:" in line}
    return {one["name"]: search.wheel_of(one) for one in packages if one["name"] not in ours}


@dataclass
class _Search:
    """uv stops at the first package that it cannot have. This fixes or notes that, and goes on.

    The first try takes published wheels alone, so nothing is built where those will do.
    """

    listed: Mapping[str, str]
    indexes: Sequence[str]
    python: str
    target: Target
    preferred: Mapping[str, str]
    # Lines for uv, by name: where a package is, and the user's choice against a dependency's URL.
    constraints: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)
    # uv also asks for the oldest source of a package whose wheels conflict with others. So it first
    # tries without that package's needs. If it asks again, a source is really wanted.
    suspects: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    # Why each suspect gave no wheel, if it is to blame.
    examined: dict[str, str | None] = field(default_factory=dict)
    built: dict[str, Blob] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)

    def resolve(self, lines: Sequence[str], excluded: Sequence[str], *options: str) -> list[Any]:
        while lines:
            report("resolving")
            try:
                packages = self._try(lines, excluded, options)
            except _Unresolved as refusal:
                if self._learn(str(refusal)):
                    continue
                self.conflicts.append(str(refusal))
                break
            if not self.suspects:
                return packages
            for package in (package for package in packages if package["name"] in self.suspects):
                is_due = package["name"] in self.sources
                self.examined[package["name"]] = self._build(package) if is_due else None
            self.suspects, self.sources = set(), set()
        return []

    def wheel_of(self, package: Mapping[str, Any]) -> dict[str, Any]:
        blob = self.built.get(package["name"]) or _best_wheel(package, self.python, self.target)
        return blob.model_dump()

    def complaint(self) -> str:
        names = f" These cannot be had: {', '.join(sorted(self.lacking))}." if self.lacking else ""
        reasons = dict.fromkeys(self.lacking[name] for name in sorted(self.lacking))
        return "\n".join([f"uv finds no set of wheels.{names}", *reasons, *self.conflicts, _FIX])

    @property
    def _options(self) -> list[str]:
        return [f"--python-version={self.python}", *(f"--index={url}" for url in self.indexes)]

    def _try(
        self, lines: Sequence[str], excluded: Sequence[str], options: Sequence[str]
    ) -> list[Any]:
        newest = parse_version(self.target.glibc)
        glibc = max((minor for minor in _GLIBCS if (2, minor) <= newest), default=17)
        settled = {*self.overrides, *self.lacking}
        files = {
            "excluded.in": [*excluded, *self.lacking],
            "constraints.in": [line for n, line in self.constraints.items() if n not in settled],
            "overrides.in": [*self.overrides.values()],
            # Told that a package needs nothing, uv picks its version without running its source.
            "uv.toml": [f'[[dependency-metadata]]\nname = "{name}"' for name in self.suspects],
            "pylock.toml": [_pylock(self.preferred)],
        }
        options = [
            *self._options,
            *options,
            f"--python-platform={self.target.arch}-manylinux_2_{glibc}",
            *("--excludes=excluded.in", "--constraints=constraints.in", "--overrides=overrides.in"),
            *(f"--no-binary={name}" for name in self.sources),
        ]
        return _compile(lines, options, files)

    def _learn(self, said: str) -> bool:
        """Whether there is something new to try."""
        unbuilt, by_url = set(_WANTS_A_BUILD.findall(said)), set(_BAD_URL.findall(said))
        by_url |= {name for name, line in self.constraints.items() if line.split()[-1] in said}
        if new := unbuilt - self.sources - self.examined.keys():
            if again := new & self.suspects:
                self.sources |= again
            else:
                # One at a time, as the needs that one suspect is spared may be another.
                self.suspects.add(min(new))
            return True
        # uv does not follow a URL that a package from an index names, until it is told to.
        named = _NOT_FOLLOWED.findall(said)
        if urls := {name: f"{name} @ {url}" for name, url in named if name not in self.constraints}:
            self.constraints |= urls
            return True
        if own := by_url & self.listed.keys() - self.overrides.keys():
            self.overrides |= {name: self.listed[name] for name in own}
            return True
        cause = said.replace("error: No solution found when resolving dependencies\n  cause: ", "")
        absent = ["".join(groups) for groups in _ABSENT.findall(said)]
        found = dict.fromkeys([*by_url, *absent], cause.replace("\n\n", "\n"))
        found |= {name: why for name in unbuilt if (why := self.examined.get(name))}
        is_new = bool(found.keys() - self.lacking.keys())
        self.lacking = found | self.lacking
        return is_new

    def _build(self, package: Mapping[str, Any]) -> str | None:
        """Returns why not."""
        name, wanted = package["name"], f"{package['name']}=={package['version']}"
        if published := self._published_wheels(wanted):
            return (
                f"{wanted} has wheels such as {published[0]}, but none for Python {self.python} "
                f"on {self.target.arch} with glibc {self.target.glibc}."
            )
        try:
            self.built[name], path = build_wheel(_blob(package["sdist"]), self.indexes)
        except Failure as failure:
            return f"{wanted} is published only as source, and {failure}"
        self.constraints[name] = f"{name} @ {path.as_uri()}"
        return None

    def _published_wheels(self, wanted: str) -> list[str]:
        """For any platform. A package that has some is compiled, and no build here can stand in."""
        try:
            (package,) = _compile([wanted], [*self._options, "--universal", "--no-deps"], {})
        except _Unresolved as refusal:
            if _WANTS_A_BUILD.search(str(refusal)):
                return []
            raise
        return [file_name(file["url"]) for file in package["files"]]


def _pylock(versions: Mapping[str, str]) -> str:
    """uv keeps the versions that its output file already has."""
    packages = ", ".join(f'{{name = "{n}", version = "{v}"}}' for n, v in versions.items())
    return f'lock-version = "1.0"\ncreated-by = "uv"\npackages = [{packages}]\n'


def _compile(
    lines: Sequence[str], options: Sequence[str], files: Mapping[str, Sequence[str]]
) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"wanted.in": lines, **files}.items():
            Path(folder, name).write_text("\n".join(content))
        arguments = [
            # Hosts compile nothing, and a build by uv would be for this machine.
            *("pip", "compile", "wanted.in", "--only-binary=:all:", *options),
            *("--format=pylock.toml", "--output-file=pylock.toml", "--quiet"),
            # Or a wheel that was rebuilt at its URL would keep the hash in uv's cache.
            "--refresh",
        ]
        done = run_uv(arguments, folder, UV_NO_WRAP="1")
        if done.returncode:
            raise _Unresolved(done.stderr.decode(errors="replace").strip())
        packages = tomllib.loads(Path(folder, "pylock.toml").read_text()).get("packages", [])
        for package in packages:
            package["files"] = [*package.get("wheels", []), *filter(None, [package.get("archive")])]
            for file in filter(None, [*package["files"], package.get("sdist")]):
                if "url" not in file:
                    file["url"] = Path(os.path.normpath(Path(folder, file["path"]))).as_uri()
    return list(packages)


def _best_wheel(package: Mapping[str, Any], python: str, target: Target) -> Blob:
    files = {file_name(file["url"]): file for file in package["files"]}
    ranks = {name: rank(name, python, target) for name in files if name.endswith(".whl")}
    usable = sorted((place, name) for name, place in ranks.items() if place is not None)
    if not usable:
        raise Failure(f"{package['name']} has no wheel for these hosts. Build one, and list it.")
    return _blob(files[usable[0][1]])


def _blob(file: Mapping[str, Any]) -> Blob:
    name, url = file_name(file["url"]), file["url"].partition("#")[0]
    digest = file.get("hashes", {}).get("sha256")
    if not (digest and (size := file.get("size") or _size_at(url))):
        return measure(name, url)
    return Blob(name=name, size=size, sha256=digest, url=url)


def _size_at(url: str) -> int:
    with explained(url), open_url(url, netrc_headers(url)) as reply:
        return int(reply.headers.get("Content-Length") or 0)
