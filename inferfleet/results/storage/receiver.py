"""Writes the files that a host sends. Whatever it sends, they stay inside one folder."""

import base64
import filecmp
import hashlib
import os
import re
import shutil
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

from inferfleet.errors import Failure
from inferfleet.probe.service.evidence import BLOCK
from inferfleet.results.storage.folder import writing

MAX_FILES = 10_000
MAX_BYTES = 16 << 30

_PART = r"(?!\.\.?(/|$))[^/\\\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}"
_NAME = re.compile(
    rf"failed/summary\.json|(incidents|(failed/)?replica-\d{{1,2}})(/{_PART}){{1,12}}"
)


class Receiver:
    """Takes the pieces of agent/service/evidence.py. `earlier` is a folder with older copies."""

    def __init__(self, folder: Path, earlier: Path | None = None) -> None:
        self.folder, self.earlier = folder, earlier
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        """Begins afresh, as after a lost connection the host sends everything again."""
        # Bytes that travelled, and bytes of the files.
        self.sent = self.held = 0
        self.is_same = self.earlier is not None
        self._names: set[str] = set()
        self._file: BinaryIO | None = None
        # A file that begins with so many bytes of its earlier copy, and is not yet written.
        self._pending: tuple[str, int] | None = None
        self._fault: Failure | None = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with writing():
            self._close()
        if self._fault and not kind:
            raise self._fault

    @cached_property
    def known(self) -> dict[str, tuple[int, str]]:
        if not self.earlier:
            return {}
        known = {}
        for path in self.earlier.rglob("*"):
            with suppress(OSError), path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                known[path.relative_to(self.earlier).as_posix()] = (file.tell(), digest)
        return known

    def take(self, piece: Any) -> None:
        """A fault is raised at the end, since the connection must be read up to there."""
        try:
            with writing():
                if self._fault:
                    return
                if "file" in piece:
                    self._begin(piece["file"], piece["keeps"])
                else:
                    self._append(base64.b64decode(piece["data"]))
        except Failure as failure:
            self._fault = failure
        except (ValueError, TypeError, KeyError, zlib.error):
            self._fault = Failure("the host has sent something other than its files.")

    def compare(self, name: str) -> None:
        """Count a file that was written here among those that may have changed."""
        self.is_same &= name in self.known and filecmp.cmp(
            self.folder / name, Path(self.earlier or "", name), shallow=False
        )

    def _begin(self, name: str, keeps: int) -> None:
        self._close()
        if not _NAME.fullmatch(name) or len(name.encode()) > 1000:
            if len(self.notes) < 5:
                self.notes.append(f"{name[:80]!a} is no name for a result, and is left out.")
            return
        if keeps and keeps != self.known.get(name, (0, ""))[0]:
            raise ValueError(keeps)
        self._names.add(name)
        if len(self._names) > MAX_FILES:
            raise Failure(f"it has more than {MAX_FILES:,} files. Collect fewer.")
        self._pending, self.held = (name, int(keeps)), self.held + keeps

    def _append(self, packed: bytes) -> None:
        unpacker = zlib.decompressobj()
        data = unpacker.decompress(packed, BLOCK + 1)
        if not unpacker.eof or len(data) > BLOCK:
            raise ValueError("more than a block")
        self.sent, self.held = self.sent + len(packed), self.held + len(data)
        if self.held > MAX_BYTES:
            raise Failure(f"its files hold more than {MAX_BYTES >> 30} GiB. Collect fewer.")
        if self._pending:
            self._file, self.is_same = self._place(may_link=False).open("ab"), False
        if self._file:
            self._file.write(data)

    def _close(self) -> None:
        if self._pending:
            self.is_same &= self._pending[0] in self.known
            self._place(may_link=True)
        if self._file:
            file, self._file = self._file, None
            file.close()

    def _place(self, may_link: bool) -> Path:
        """Make the pending file, with what it keeps. One that has not changed is a hard link."""
        (name, keeps), self._pending = self._pending or ("", 0), None
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Writing to it could reach an earlier run, through a link.
        path.unlink(missing_ok=True)
        if not keeps:
            path.touch()
            return path
        copy = Path(self.earlier or "", name)
        with suppress(OSError):
            if may_link:
                os.link(copy, path)
                return path
        shutil.copyfile(copy, path)
        return path
