"""What keeps a run's start short changes nothing else."""

import ast
from importlib import import_module
from types import SimpleNamespace

import pyinfra
import pytest
from pyinfra.api.util import get_operation_order_from_stack

from inferfleet import steps
from inferfleet.resources import PACKAGE
from inferfleet.steps.hooks.pyinfra_patches import operation_order


def test_editors_are_told_of_the_steps_that_there_are():
    stub = ast.parse((PACKAGE / "steps/__init__.pyi").read_text()).body
    homes = {alias.name: line.module for line in stub[:-1] for alias in line.names}

    assert sorted(homes) == steps.__all__
    for name, module in homes.items():
        assert getattr(steps, name) is getattr(import_module(module), name)
    assert ast.literal_eval(stub[-1].value) == steps.__all__
    assert steps.__getattr__("planning").servers
    assert not hasattr(steps, "no_such_step")


@pytest.mark.parametrize("playbook", [__file__, "elsewhere.py", None])
def test_operations_are_ordered_as_pyinfra_would(monkeypatch, playbook):
    monkeypatch.setattr(pyinfra, "is_cli", True)
    state = SimpleNamespace(current_deploy_filename=playbook, current_op_file_number=2)

    def order(work_out):
        return work_out(state)

    ours, theirs = map(order, (operation_order, get_operation_order_from_stack))

    assert ours == theirs
