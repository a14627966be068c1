from inferfleet.errors import Failure
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.context.survey import survey
from inferfleet.steps.deploy.restart import restart
from inferfleet.steps.deploy.rollback import roll_back
from inferfleet.steps.deploy.serve import roll_out
from inferfleet.steps.deploy.stage import stage
from inferfleet.steps.driver.upgrade import install_driver, stage_driver
from inferfleet.steps.gateway.usage import report_usage
from inferfleet.steps.hooks.inventory import load_inventory
from inferfleet.steps.install.pruning import prune
from inferfleet.steps.install.staging import fetch_models, install_runtimes, write_releases
from inferfleet.steps.preflight import check, report_problems
from inferfleet.steps.quality.gates import benchmark, check_answers, warm_up
from inferfleet.steps.service.collect import collect_all
from inferfleet.steps.service.evidence import collect
from inferfleet.steps.service.lifecycle import remove, require_serving, stop
from inferfleet.steps.service.maintenance import begin_undrain, drain, end_undrain
from inferfleet.steps.service.status import report_history, report_status
from inferfleet.steps.workloads.batch import check_batch, run_batch
from inferfleet.steps.workloads.bench import run_bench
from inferfleet.steps.workloads.evaluate import evaluate
from inferfleet.steps.workloads.tune import check_tuning, tune

__all__ = [
    "Failure",
    "HostPlan",
    "Server",
    "begin_undrain",
    "benchmark",
    "check",
    "check_answers",
    "check_batch",
    "check_tuning",
    "collect",
    "collect_all",
    "drain",
    "end_undrain",
    "evaluate",
    "fetch_models",
    "install_driver",
    "install_runtimes",
    "load_inventory",
    "prune",
    "remove",
    "report_history",
    "report_problems",
    "report_status",
    "report_usage",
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
