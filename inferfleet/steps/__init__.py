"""The steps that playbooks are made of. They mix freely with stock pyinfra operations.

Each is imported when it is first used, so that a run pays for its own steps alone. __init__.pyi
lists them again, for editors and mypy.
"""

import gc
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_BY_MODULE = {
    "errors": "Failure",
    "steps.workloads.batch": "check_batch run_batch",
    "steps.workloads.bench": "run_bench",
    "steps.preflight": "check report_problems",
    "steps.service.collect": "collect_all",
    "steps.driver.upgrade": "install_driver stage_driver",
    "steps.hooks.inventory": "load_inventory",
    "steps.service.lifecycle": "remove require_serving stop",
    "steps.deploy.stage": "stage",
    "steps.quality.gates": "benchmark check_answers warm_up",
    "steps.install.pruning": "prune",
    "steps.deploy.restart": "restart roll_back",
    "steps.service.evidence": "collect",
    "steps.deploy.serve": "roll_out",
    "steps.context.run": "HostPlan",
    "steps.context.server": "Server",
    "steps.install.staging": "fetch_models install_runtimes write_releases",
    "steps.service.status": "report_history report_status",
    "steps.context.survey": "survey",
    "steps.workloads.tune": "check_tuning tune",
}
_MODULES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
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
        globals()[name] = getattr(import_module(f"inferfleet.{_MODULES[name]}"), name)
    finally:
        sys.dont_write_bytecode = wrote_none
        if was_collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
