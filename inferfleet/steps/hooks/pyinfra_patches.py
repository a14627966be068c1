"""Quicker equals of two things that pyinfra works out for every operation on every host."""

import inspect
import sys
from functools import cache

from pyinfra.api import State, arguments
from pyinfra.api.util import PYINFRA_INSTALL_DIR


def take_shortcuts() -> None:
    # The package has a function by this module's name.
    vars(sys.modules["pyinfra.api.operation"])["get_operation_order_from_stack"] = operation_order
    arguments.all_global_arguments = cache(arguments.all_global_arguments)


def operation_order(state: State) -> list[int]:
    """The lines that lead to this call. pyinfra searches all modules for each one's source."""
    frame = inspect.currentframe()
    calls: list[tuple[str, int]] = []
    while frame and (frame := frame.f_back):
        calls.insert(0, (frame.f_code.co_filename, frame.f_lineno))
    files = [file for file, _ in calls]
    playbook = state.current_deploy_filename
    first = files.index(playbook) if playbook in files else len(calls) * bool(playbook)
    lines = (line for file, line in calls[first:] if not file.startswith(PYINFRA_INSTALL_DIR))
    return [state.current_op_file_number, *lines]
