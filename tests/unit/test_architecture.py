"""The rules of docs/architecture.md that .importlinter cannot hold."""

import ast
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import pytest

from inferfleet.resources import PACKAGE
from tests.support.controller import PROJECT

# A package that runs on hosts may import the standard library alone.
ON_HOSTS = ("agent", "probe")
MOST_ENTRIES = 15
MODULES = {
    ".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@cache
def imports(module):
    """Those in functions too, and those that only a type checker reads."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
        elif isinstance(node, ast.Constant) and node.value in MODULES and "." in node.value:
            # As given to import_module.
            found.add(node.value)
    return found


def importers(package):
    return {
        module.split(".")[1]
        for module in MODULES
        if "." in module and any(f"{name}.".startswith(f"{package}.") for name in imports(module))
    }


@pytest.mark.parametrize("package", ON_HOSTS)
def test_code_on_hosts_imports_the_standard_library_alone(package):
    modules = [name for name in MODULES if name.split(".")[1:2] == [package]]
    imported = {name.partition(".")[0] for module in modules for name in imports(module)}

    assert imported - sys.stdlib_module_names == {"inferfleet"}


def test_only_steps_import_pyinfra():
    assert importers("pyinfra") == {"steps"}


def test_pure_code_keeps_away_from_the_hosts_code():
    assert importers("inferfleet.agent") == {"agent", "artifacts", "cli", "steps"}
    assert "engines" not in importers("inferfleet.probe")
    assert importers("inferfleet.runners") == set()


def test_a_folder_can_be_taken_in_at_a_glance():
    entries = Counter(name.rpartition(".")[0] for name in MODULES)

    assert [folder for folder, count in entries.items() if count > MOST_ENTRIES] == []


def test_no_module_imports_itself_by_way_of_others():
    order = TopologicalSorter({name: imports(name) for name in MODULES}).static_order()

    assert set(order) >= set(MODULES)
