"""What an engine would find to compile kernels with, as its own account and Python see it."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from inferfleet.probe.commands import ask_as_engine
from inferfleet.probe.layout import Layout

# It looks where Triton (runtime/build.py) and FlashInfer (jit/cpp_ext.py) do.
_LOOK = """
import importlib.util, json, os, shutil, sys, sysconfig
env = os.environ.get
compilers = [env("CC")] if env("CC") else ["gcc", "clang"]
cuda = env("CUDA_HOME") or env("CUDA_PATH")
nvccs = [cuda + "/bin/nvcc"] if cuda else ["nvcc", "/usr/local/cuda/bin/nvcc"]
folders = [sysconfig.get_path("include", "posix_prefix"), sysconfig.get_path("include")]
folders += ":".join([env("CPATH", ""), env("C_INCLUDE_PATH", "")]).split(":")
print(json.dumps({
    "compiler": any(map(shutil.which, compilers)),
    "headers": any(os.path.exists(folder + "/Python.h") for folder in folders),
    "python": "%d.%d" % sys.version_info[:2],
    "nvcc": any(map(shutil.which, nvccs)),
    "flashinfer_kernels": bool(importlib.util.find_spec("flashinfer_jit_cache")),
}))
"""


def describe_toolchain(
    layout: Layout, runtime: str | None, env: dict[str, str], is_built: bool
) -> dict[str, Any] | None:
    """The fields of engines/base.py's Toolchain. A runtime that `is_built` is not there yet."""
    python = base_python() if is_built else "python3"
    reply = ask_as_engine(layout, [python, "-B", "-c", _LOOK], runtime, env)
    return json.loads(reply["output"].splitlines()[-1]) if reply["status"] == 0 else None


def base_python() -> str:
    """On `@local` the agent runs in the controller's own environment, which may not last."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))
