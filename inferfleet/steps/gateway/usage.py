"""The step of `usage`. It takes no lock and changes nothing."""

import re
from datetime import UTC, datetime, timedelta

from inferfleet.errors import Failure
from inferfleet.probe.service.usage import sum_usage
from inferfleet.results.terminal.usage import Usage
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_fleet

_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


def report_usage() -> None:
    """End the run with the requests of each team and model, from the shared gateways' logs."""
    run = survey_fleet()
    run.pursue("report usage")
    run.call_once(_gather, run)


def time_of(text: str, now: datetime) -> datetime:
    """A time without a zone is UTC."""
    try:
        if span := re.fullmatch(r"(\d+) ?([mhd])", text.strip().lower()):
            time = now - timedelta(**{_UNITS[span[2]]: int(span[1])})
        else:
            time = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        advice = "Write 30m, 24h, 7d, 2026-12-01 or 2026-12-01T09:00+01:00."
        raise Failure(f'--since "{text[:60]}" is not a time. {advice}') from None
    return time.replace(tzinfo=time.tzinfo or UTC)


def _gather(run: Run) -> None:
    fleet = run.file.fleet
    if not any(host in run.hosts for one in fleet.gateways.values() for host in one.hosts):
        raise PreflightError("These hosts have no shared gateway, and only that logs the teams.")
    run.usage = usage = Usage(time_of(run.data.get("since", "24h"), run.started))

    def fetch(plan: HostPlan) -> None:
        for name in plan.gateways.keys() & fleet.gateways.keys() & {*plan.owned.gateways}:
            with plan.or_fail():
                since = max(0, int(usage.since.timestamp()))
                usage.add(name, plan.host.name, **plan.agent.remote(sum_usage)(name, since))

    run.each(fetch, run.plans.values())
