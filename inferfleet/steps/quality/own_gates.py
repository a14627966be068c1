"""Tells when the code of a user's own gate has changed."""

import ast
import inspect
import site
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import inferfleet
from inferfleet.plan.ids import content_id
from inferfleet.steps.context.run import Run


def code_hash(run: Run, gate: Callable[..., object]) -> str | None:
    """Of the gate's file and of the user's modules that it imports. None for inferfleet's gates.

    Whole files count, because a limit may stand anywhere in them. Comments and layout do not.
    """
    function = inspect.unwrap(gate)
    if not inspect.isfunction(function) or _is_ours(path := function.__code__.co_filename):
        return None

    def work_out() -> str:
        files = {path}
        _add_imports(function.__globals__, files)
        return content_id(sorted(ast.unparse(ast.parse(Path(f).read_bytes())) for f in files))

    return run.call_once(work_out, key=path) if Path(path).is_file() else None


def _add_imports(names: Mapping[str, Any], files: set[str]) -> None:
    for value in list(names.values()):
        if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value):
            module = inspect.getmodule(value)
            path = getattr(module, "__file__", None) or ""
            if path.endswith(".py") and path not in files and not _is_installed(path):
                files.add(path)
                _add_imports(vars(module), files)


def _is_ours(path: str) -> bool:
    return Path(path).is_relative_to(Path(inferfleet.__file__).parent)


def _is_installed(path: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return _is_ours(path) or any(map(Path(path).is_relative_to, folders))
