"""The steps that playbooks are made of. They mix freely with stock pyinfra operations.

__init__.pyi lists them. Each is imported at its first use, so that a run pays for its own alone.
"""

import gc
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_IMPORTS = re.findall(r"from (\S+) import (.+)", Path(__file__).with_suffix(".pyi").read_text())
_MODULES = {name: module for module, names in _IMPORTS for name in names.split(", ")}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    was_collecting, wrote_none = gc.isenabled(), sys.dont_write_bytecode
    # Imports leave no garbage to find. And pyinfra turns bytecode off, so after an installer that
    # compiles none, every run would.
    gc.disable()
    sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
    try:
        globals()[name] = getattr(import_module(_MODULES[name]), name)
    finally:
        sys.dont_write_bytecode = wrote_none
        if was_collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
