"""Standard output and error that cannot end a command by failing, as after `| head`."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Stream(io.FileIO):
    """Drops what cannot be written, and keeps the error."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if not self.error:
            try:
                return super().write(data)
            except OSError as error:
                self.error = error
        return len(data)


_streams: dict[str, _Stream] = {}


@contextmanager
def guard_streams() -> Iterator[None]:
    """Output that was lost makes the exit status 1, unless its reader had chosen to go."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _fill(number, name)
    for name in ("stdout", "stderr"):
        _replace(name)
    try:
        yield
    except SystemExit as ending:
        if not _tell_of_loss() or ending.code not in (None, 0, 3):
            raise
        raise SystemExit(1) from None
    if _tell_of_loss():
        raise SystemExit(1)


def is_output_closed() -> bool:
    return "stdout" in _streams and bool(_streams["stdout"].error)


def _fill(number: int, name: str) -> None:
    """Or the next connection would get the closed stream's number. Writing to it still fails."""
    descriptor = os.open(os.devnull, os.O_RDONLY)
    os.set_inheritable(descriptor, True)
    setattr(sys, name, io.TextIOWrapper(io.FileIO(descriptor, "w" if number else "r", False)))


def _replace(name: str) -> None:
    old = getattr(sys, name)
    _streams[name] = _Stream(old.fileno(), "w", closefd=False)
    buffer = io.BufferedWriter(_streams[name])
    setattr(sys, name, io.TextIOWrapper(buffer, old.encoding, old.errors, line_buffering=True))


def _tell_of_loss() -> bool:
    sys.stdout.flush()
    error = _streams["stdout"].error
    if not error or error.errno == errno.EPIPE:
        return False
    cause = "it is closed" if error.errno == errno.EBADF else error.strerror
    print(f"Cannot write to standard output: {cause}. The rest has run as usual.", file=sys.stderr)
    return True
