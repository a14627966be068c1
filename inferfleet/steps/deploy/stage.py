"""All of the staging as one operation, since pyinfra has every host wait at the end of each."""

from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.steps.context.operations import add_operation, announce, make
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.driver.upgrade import driver_changes
from inferfleet.steps.install.staging import model_changes, release_changes, runtime_changes


def stage(plan: HostPlan) -> OperationMeta:
    """The driver, then the runtimes beside the models, then the releases: each host at its pace."""
    driver, runtimes = driver_changes(plan), runtime_changes(plan)
    models, releases = model_changes(plan), release_changes(plan)
    changes = [*driver, *runtimes, *models, *releases]
    announce(plan, [change.description for change in changes])
    plan.may_reboot = bool(driver)

    def work() -> None:
        make(plan, "stage the driver", driver)
        plan.may_reboot = False
        with plan.run.meanwhile(partial(make, plan, "fetch models", models)):
            make(plan, "install runtimes", runtimes)
        make(plan, "write releases", releases)

    return add_operation(plan, "Stage", lambda: [work] if changes else [])
