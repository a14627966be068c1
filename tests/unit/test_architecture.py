"""The rules of docs/architecture.md that a test can hold."""

import ast
import sys

import pytest

from tests.support.controller import PROJECT

PURE = ["errors", "fleet", "accelerators", "engines", "plan", "probe", "resources"]
MAY_IMPORT = {
    "probe": ["probe"],
    "agent": ["probe", "agent"],
    "runners": [],
    "fleet": [*PURE[:2], "probe"],
    "accelerators": [*PURE[:3], "probe"],
    "engines": PURE[:4],
    "plan": PURE,
    "results": [*PURE, "results"],
    "artifacts": [*PURE, "agent", "artifacts"],
}


def imports(package):
    for path in (PROJECT / "inferfleet" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    names = [name.split(".") for name in imports(package)]
    outside = {name[0] for name in names} - {"inferfleet", *sys.stdlib_module_names}

    assert {name[1] for name in names if name[0] == "inferfleet"} <= set(MAY_IMPORT[package])
    assert "pyinfra" not in outside
    assert not outside or package not in ("probe", "agent")
