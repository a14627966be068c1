"""Finds the engines that are hung behind a healthy route, before a run takes them for serving."""

from collections.abc import Callable

from inferfleet.errors import Failure
from inferfleet.fleet.schema.monitoring import Watchdog
from inferfleet.probe.jobs import progress
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.records import is_worker
from inferfleet.probe.service import endpoint
from inferfleet.probe.service.watchdog import OK
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_services


def look_for_hangs(run: Run, is_kept: Callable[[HostPlan, str], bool]) -> None:
    """The survey has them as hung afterwards. Another run's benchmark is not disturbed.

    A service with no watchdog is never restarted for this, so it is asked only if it `is_kept`.
    """
    plans = [plan for plan in run.plans.values() if not plan.seen.deploying]
    places = ((plan, name, one) for plan in plans for name, one in plan.services.items())
    asked = [(plan, name) for plan, name, one in places if one.watchdog or is_kept(plan, name)]
    run.each(lambda place: _look(*place), asked)
    if run.failures.keys() & {plan.host.name for plan in plans}:
        raise PreflightError("")


def _look(plan: HostPlan, name: str) -> None:
    seen = plan.seen.service(name)
    # One that does not answer may be loading, unless it is the very process that has passed.
    up = [
        n
        for n, one in enumerate(seen.replicas)
        if one.verdict == OK and (one.answers or one.watchdog)
    ]
    if not (seen.proof and seen.running and up) or is_worker(seen.manifest):
        return
    route, body = Dialect(**seen.proof["dialect"]).request(endpoint.SHORT_PROMPT, 1)
    with plan.or_fail():
        answers = plan.agent.remote(endpoint.answer_at_once)(name, route, body)
        if slow := [replica for replica in up if not answers[replica]]:
            _tell_busy_from_hung(plan, name, slow)


def _tell_busy_from_hung(plan: HostPlan, name: str, replicas: list[int]) -> None:
    watchdog = plan.services[name].watchdog
    timeout = (watchdog or Watchdog()).timeout
    with plan.progress(f"{name}: slow to answer; waiting up to {timeout:g} s for progress"):
        hung = plan.agent.remote(progress.hung_replicas)(name, replicas, timeout)
    # The watchdog may have acted meanwhile.
    seen = plan.seen.services[name] = survey_services(plan).service(name)
    for replica in hung:
        plan.host.log(f"{name}: replica {replica} has made no progress for {timeout:g} s")
        seen.replicas[replica].mark_hung()
    plan.result(name).state = seen.state
    if hung and not watchdog:
        restart = f"inferfleet restart --now --limit {plan.host.name} --service {name}"
        raise Failure(f"{name} seems hung, and has watchdog: false. If it is, run: {restart}")
