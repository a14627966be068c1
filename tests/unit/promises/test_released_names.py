"""Programs that were written against a release keep working.

released_names.txt lists commit 35e0682, as tests/support/names.py prints it. Add to it at a
release, and never edit a line.
"""

import inspect
import pickle
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from inferfleet._compat import MOVED
from inferfleet.resources import PACKAGE
from tests.support.controller import PROJECT

_TEXT = Path(__file__).with_name("released_names.txt").read_text()
RELEASED = {
    module: re.findall(r"  ([\w.]+)(?:\((.*)\))?", names)
    for module, names in re.findall(r"^(\S+)\n((?:  .*\n)*)", _TEXT, re.MULTILINE)
}
GONE = object()


def find(module, path):
    """A field without a default, or one that __init__ sets, is not on the class. It gives None."""
    owner, _, name = path.rpartition(".")
    cls = find(module, owner) if owner else module
    if cls is GONE or hasattr(cls, name):
        return getattr(cls, name, GONE)
    if not owner:
        return GONE
    is_field = any(name in inspect.get_annotations(base) for base in cls.__mro__)
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)
    return None if is_field or (code and name in code.co_names) else GONE


def accepts(function, released):
    """Whether each parameter can still be given by name and by place, and no more is due."""
    target = function.__init__ if inspect.isclass(function) else function
    # The wrappers of _compat.py, outermost first.
    renamed, order = {}, ""
    while getattr(target, "__closure__", None) and "_compat" in target.__code__.co_filename:
        words = inspect.getclosurevars(target).nonlocals
        order = words.get("order", order)
        renamed[words.get("old")], target = words.get("new"), target.__wrapped__
    took_any = released.endswith("**")
    by_position, _, by_name = re.sub(r"\b_\w+|\*\*", "", released).partition("*")
    by_position, by_name = ([renamed.get(n, n) for n in s.split()] for s in (by_position, by_name))
    now = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    due = {one.name for one in now if one.default is one.empty and "VAR" not in one.kind.name}
    # A base class has a line of its own.
    inherited = {
        name
        for base in getattr(function, "__bases__", ())
        for name in inspect.get_annotations(base)
    }
    places = order.split() or [one.name for one in now if "POSITIONAL_O" in one.kind.name]
    return (
        [name for name in places if name[0] != "_"][: len(by_position)] == by_position
        and {*by_position, *by_name} <= {one.name for one in now}
        and (took_any or due - inherited <= {*by_position, *by_name})
    )


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_module_has_all_its_names_and_parameters(name):
    module = import_module(name)
    found = {(path, parameters): find(module, path) for path, parameters in RELEASED[name]}

    assert [path for (path, _), it in found.items() if it is GONE] == []
    assert [
        f"{path}({parameters})"
        for (path, parameters), it in found.items()
        if parameters
        and inspect.isroutine(it) | inspect.isclass(it)
        and not accepts(it, parameters)
    ] == []


def test_an_old_path_is_the_same_module():
    from inferfleet.steps import door
    from inferfleet.steps.gateway import controller

    assert door is controller
    assert controller.__name__ == "inferfleet.steps.gateway.controller"


def test_the_project_itself_uses_no_old_path():
    old = re.compile(rf"\binferfleet\.({'|'.join(map(re.escape, MOVED))})\b")
    folders = [PACKAGE, *(PROJECT / name for name in ("benchmarks", "deploys", "tests"))]
    files = [path for folder in folders for path in folder.rglob("*.py") if path != Path(__file__)]

    assert [path for path in files if old.search(path.read_text())] == []


def test_old_names_and_keywords_make_todays_objects():
    from inferfleet.results.standing import Standing

    from inferfleet.engines.base import Launch
    from inferfleet.results.service_result import ServiceResult

    launch = Launch(("serve",), {}, doubts=[(("port",), "odd")])

    assert Standing is ServiceResult
    assert launch.doubts == launch.warnings == [(("port",), "odd")]
    assert replace(launch, doubts=()).warnings == ()


def test_a_subclass_may_override_a_method_by_its_old_name():
    from inferfleet.steps.turns import Move

    class Mine(Move):
        slot = description = "mine"

        def bring_back(self):
            return "started"

    assert (Mine().control, Mine().start()) == ("mine", "started")


def test_an_old_pickle_opens():
    assert pickle.loads(b"cinferfleet.probe.measuring\nRig\n.").__name__ == "LoadRunner"


def test_a_star_import_of_an_old_path_has_the_old_names():
    names = {}
    exec("from inferfleet.steps.slot import *", names)

    assert {"Slot", "open_slots", "slot_of"} <= names.keys()
