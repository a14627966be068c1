"""Packs the probe and the agent into a zipapp, and says how a host starts that."""

import hashlib
import io
import marshal
import zipfile
from collections.abc import Iterable
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from inferfleet.agent.rpc.registry import FIRST_MODULES
from inferfleet.resources import PACKAGE

# Reads the zipapp from standard input into a file with no name, so that it leaves nothing behind.
_BOOTSTRAP = "; ".join(
    [
        "import gc, os, sys",
        # Imports make many objects and no garbage.
        "gc.set_threshold(50_000)",
        "sys.version_info >= (3, 9) or sys.exit('inferfleet needs Python 3.9 or newer on a host.')",
        "sys.platform == 'linux' or sys.exit('inferfleet serves on Linux hosts only.')",
        "app = open(os.memfd_create('inferfleet'), 'wb') if hasattr(os, 'memfd_create') "
        "else __import__('tempfile').TemporaryFile()",
        "app.write(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))",
        "app.flush()",
        "sys.path.insert(0, '/proc/self/fd/%d' % app.fileno())",
        "from inferfleet.agent.main import main",
        "main()",
    ]
)
PYTHON_OPTIONS = ["-I", "-S", "-c", _BOOTSTRAP]
# The head of a .pyc that is not held against its source. See PEP 552.
_UNCHECKED_BYTECODE = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


@cache
def zipapp() -> bytes:
    """The probe and the agent, as one file that Python can run."""
    return _pack(_host_files("*.py"))


@cache
def first_zipapp() -> bytes:
    """As much as a survey needs."""
    modules = [PACKAGE / f"{module.replace('.', '/')}.py" for module in FIRST_MODULES]
    return _pack([*modules, *_host_files("__init__.py")])


@cache
def code_version() -> str:
    """Changes with the code that runs on hosts, and not with the Python that packs it."""
    sources = (path.read_bytes() for path in sorted(_host_files("*.py")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]


def _host_files(pattern: str) -> list[Path]:
    return [path for package in ("agent", "probe") for path in (PACKAGE / package).rglob(pattern)]


def _pack(paths: Iterable[Path]) -> bytes:
    """A host with this Python's version takes the bytecode, and any other compiles the source."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", "from inferfleet.agent.main import main\nmain()\n")
        archive.writestr("inferfleet/__init__.py", "")
        for path in sorted(paths):
            name = str(path.relative_to(PACKAGE.parent))
            code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
            archive.writestr(name, path.read_bytes())
            archive.writestr(f"{name}c", _UNCHECKED_BYTECODE + marshal.dumps(code))
    return buffer.getvalue()
