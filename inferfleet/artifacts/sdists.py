"""Builds the wheel of a package that is published only as source, if it is pure Python.

A lock file pins that wheel's hash, so all that would differ between controllers is taken out of it.
"""

import base64
import csv
import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from email.parser import BytesHeaderParser
from functools import partial
from pathlib import Path
from typing import Any

import uv
from packaging.requirements import Requirement

from inferfleet.agent.rpc.wire import report
from inferfleet.artifacts.cache import cached
from inferfleet.artifacts.files import fetch
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob
from inferfleet.plan.software.wheels import built_url, read_name, source_of
from inferfleet.probe.service.damage import file_digest

SHOWN_LINES = 6

# What is compiled here would be for this machine. An optional extension, like crcmod's, drops out.
_NO_COMPILERS = dict.fromkeys(("CC", "CXX", "FC", "RUSTC", "CARGO"), "false")
# How programs and libraries begin on Linux and on macOS.
_MACHINE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe")
# What uv adds to the build's own last words.
_WRAPPING = re.compile("^error: Failed to build|cause: The build backend|cause: Call to")
_REPIN = (
    "Run inferfleet bundle on the controller that pinned it, and bring the bundle here; "
    "or pin this machine's build with inferfleet lock --update."
)
_WHEEL = b"Wheel-Version: 1.0\nGenerator: inferfleet\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel(source: Blob, indexes: Sequence[str]) -> tuple[Blob, Path]:
    """`indexes` give the tools that it is built with."""
    (path,) = cached("wheels", source.sha256, partial(_build, source, indexes)).glob("*.whl")
    size, digest = path.stat().st_size, file_digest(path)
    return Blob(name=path.name, size=size, sha256=digest, url=built_url(source)), path


def rebuild_wheels(blobs: Sequence[Mapping[str, Any]], indexes: Sequence[str]) -> list[str]:
    """The path of each pinned wheel, which another controller may have built."""
    paths = []
    for pinned in (Blob(**blob) for blob in blobs):
        try:
            built, path = build_wheel(source_of(pinned), indexes)
        except Failure as failure:
            raise Failure(f"cannot build {pinned.name} again: {failure}\n{_REPIN}") from None
        if built.sha256 != pinned.sha256:
            message = f"{pinned.name}, as built here, is not the wheel that is pinned."
            raise Failure(f"{message} {_REPIN}")
        paths.append(str(path))
    return paths


def run_uv(arguments: Sequence[str], folder: str, **env: str) -> subprocess.CompletedProcess[bytes]:
    options = ["--color=never", "--no-python-downloads", f"--python={sys.executable}"]
    argv, env = [uv.find_uv_bin(), *arguments, *options], {**os.environ, **env}
    return subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)


def _build(source: Blob, indexes: Sequence[str], folder: Path) -> None:
    (archive,) = fetch([source.model_dump()])
    report(f"building {source.name}")
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--wheel", "--out-dir=.", *(f"--index={url}" for url in indexes)]
        done = run_uv(["build", archive, *options], scratch, PYTHONHASHSEED="0", **_NO_COMPILERS)
        if done.returncode:
            said = done.stderr.decode(errors="replace").partition("\nhint:")[0].splitlines()
            told = (line for line in said if line.strip() and not _WRAPPING.search(line))
            lines = [f"  | {line}" for line in told][-SHOWN_LINES:]
            raise Failure("\n".join(["its build fails, given no compiler.", *lines]))
        (wheel,) = Path(scratch).glob("*.whl")
        _repack(wheel, folder)


def _repack(wheel: Path, folder: Path) -> None:
    """Without times, modes, order, compression, or the marks of the build tool's release."""
    name, version, tags = read_name(wheel.name)
    if "py3-none-any" not in map(str, tags):
        raise Failure(f"it builds {wheel.name}, which is for this machine alone.")
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(wheel) as archive:
        members = {_place(m.filename, stem): m for m in archive.infolist() if not m.is_dir()}
        files = {path: archive.read(member) for path, member in members.items()}
    if compiled := [path for path, content in files.items() if content.startswith(_MACHINE_CODE)]:
        raise Failure(f"it holds {compiled[0]}, which is compiled for one kind of machine.")
    info = f"{stem}.dist-info"
    files[f"{info}/METADATA"] = _metadata(name, version, files[f"{info}/METADATA"])
    files[f"{info}/WHEEL"] = _WHEEL
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for path in sorted(files):
            member = zipfile.ZipInfo(path)
            is_program = path in members and members[path].external_attr >> 16 & 0o100
            member.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(member, files[path])


def _place(path: str, stem: str) -> str:
    """Releases of setuptools differ in how they spell these folders, and where licences go."""
    path = re.sub(r"^[^/]+\.dist-info/(licenses/)?", f"{stem}.dist-info/", path)
    return re.sub(r"^[^/]+\.data/", f"{stem}.data/", path)


def _metadata(name: str, version: str, original: bytes) -> bytes:
    """What a resolver reads, in one spelling."""
    fields = BytesHeaderParser().parsebytes(original)
    needs = sorted(str(Requirement(text)) for text in fields.get_all("Requires-Dist", []))
    lines = [
        *("Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"),
        *(f"Provides-Extra: {extra}" for extra in sorted(fields.get_all("Provides-Extra", []))),
        *(f"Requires-Dist: {text}" for text in needs),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _record(files: Mapping[str, bytes], own: str) -> bytes:
    rows: list[tuple[object, ...]] = []
    for path in sorted(files.keys() - {own}):
        digest = base64.urlsafe_b64encode(hashlib.sha256(files[path]).digest()).rstrip(b"=")
        rows.append((path, f"sha256={digest.decode()}", len(files[path])))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*rows, (own, "", "")])
    return text.getvalue().encode()
