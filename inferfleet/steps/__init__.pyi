from inferfleet.errors import Failure
from inferfleet.steps.batching import check_batch, run_batch
from inferfleet.steps.benching import run_bench
from inferfleet.steps.checking import check, report_problems
from inferfleet.steps.collecting import collect_all
from inferfleet.steps.drivers import install_driver, stage_driver
from inferfleet.steps.inventory import load_inventory
from inferfleet.steps.lifecycle import remove, require_serving, stop
from inferfleet.steps.preparing import stage
from inferfleet.steps.proving import benchmark, check_answers, warm_up
from inferfleet.steps.pruning import prune
from inferfleet.steps.restarting import restart, roll_back
from inferfleet.steps.results import collect
from inferfleet.steps.rollout import roll_out
from inferfleet.steps.run import HostPlan
from inferfleet.steps.server import Server
from inferfleet.steps.staging import fetch_models, install_runtimes, write_releases
from inferfleet.steps.status import report_history, report_status
from inferfleet.steps.surveying import survey
from inferfleet.steps.tuning import check_tuning, tune

__all__ = [
    "Failure",
    "HostPlan",
    "Server",
    "benchmark",
    "check",
    "check_answers",
    "check_batch",
    "check_tuning",
    "collect",
    "collect_all",
    "fetch_models",
    "install_driver",
    "install_runtimes",
    "load_inventory",
    "prune",
    "remove",
    "report_history",
    "report_problems",
    "report_status",
    "require_serving",
    "restart",
    "roll_back",
    "roll_out",
    "run_batch",
    "run_bench",
    "stage",
    "stage_driver",
    "stop",
    "survey",
    "tune",
    "warm_up",
    "write_releases",
]
