"""Finds the engines that are hung behind a healthy route, before a run takes them for serving."""

from functools import partial

from inferfleet.fleet.schema.monitoring import Watchdog
from inferfleet.probe.jobs import progress
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.service import endpoint
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_services


def look_for_hangs(run: Run) -> None:
    """The survey has them as hung afterwards. Another run's benchmark is not disturbed."""
    plans = (plan for plan in run.plans.values() if not plan.seen.deploying)
    places = ((plan, name) for plan in plans for name in plan.services)
    serving = [(plan, name) for plan, name in places if plan.seen.service(name).state == "serving"]
    run.each(lambda work: work(), [partial(_look, *place) for place in serving])
    if run.failures.keys() & {plan.host.name for plan, _ in serving}:
        raise PreflightError("")


def _look(plan: HostPlan, name: str) -> None:
    seen = plan.seen.service(name)
    assert seen.proof, "it is serving"
    route, body = Dialect(**seen.proof["dialect"]).request(endpoint.SHORT_PROMPT, 1)
    with plan.or_fail(f"cannot ask {name}: "):
        answers = plan.agent.remote(endpoint.answer_at_once)(name, route, body)
        if slow := [replica for replica, has_answered in enumerate(answers) if not has_answered]:
            _tell_busy_from_hung(plan, name, slow)


def _tell_busy_from_hung(plan: HostPlan, name: str, replicas: list[int]) -> None:
    timeout = (plan.services[name].watchdog or Watchdog()).timeout
    with plan.progress(f"{name}: slow to answer; waiting up to {timeout:g} s for progress"):
        hung = plan.agent.remote(progress.hung_replicas)(name, replicas, timeout)
    # The watchdog may have acted meanwhile.
    seen = plan.seen.services[name] = survey_services(plan).service(name)
    for replica in hung:
        plan.host.log(f"{name}: replica {replica} has made no progress for {timeout:g} s")
        seen.replicas[replica].mark_hung()
    plan.result(name).state = seen.state
