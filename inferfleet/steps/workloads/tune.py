"""The steps of `tune`: spreads the candidates over a group's hosts, and confirms the best."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from pyinfra.api import State
from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure, SettingError
from inferfleet.plan.workloads.tuning import Candidate, candidates
from inferfleet.results.analysis.tuning import Trial, Tuning
from inferfleet.steps.context.operations import announce, call_off_after_failure, together
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.servers import for_services, require_driver, spec_of, stage_instead
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.workloads.bench import user_samples
from inferfleet.steps.workloads.tune_host import TuneLease

# Enough to rank by. The winner is then measured with all of bench.repeats.
SCREENING_REPEATS = 2
# Where the best candidate fails when it is started again, the next best is tried.
MAX_FINALISTS = 3


@dataclass(eq=False)
class _Job:
    """One service's tuning, over all of its hosts."""

    tuning: Tuning
    leases: list[TuneLease]
    waiting: deque[Candidate] = field(default_factory=deque)
    judge: TuneLease | None = None


def check_tuning(plan: HostPlan) -> None:
    """Plan each service that has a `tune`, so that the staging steps prepare for that."""
    run = plan.run
    run.pursue("tune")

    def trial_servers() -> dict[str, list[Server]]:
        leases = [lease for job in run.call_once(_plan, run) for lease in job.leases]
        return {
            host: [lease.server(Candidate()) for lease in leases if lease.plan is other]
            for host, other in run.plans.items()
        }

    stage_instead(run, "check_tuning", trial_servers)


def tune(plan: HostPlan) -> OperationMeta:
    """Try the candidates, say which is best, and leave the hosts running what they ran."""
    check_tuning(plan)
    run, jobs = plan.run, plan.run.call_once(_plan, plan.run)
    for job in jobs:
        for lease in (lease for lease in job.leases if lease.plan is plan):
            pausing = f", stopping {lease.name} meanwhile" if lease.pauses else ""
            announce(plan, [f"try its share of {len(job.waiting)} candidates{pausing}"])
    return together(plan, "Tune", partial(_drive, run, jobs, plan.host.state))


def _plan(run: Run) -> list[_Job]:
    names = [name for name, service in run.file.fleet.services.items() if service.tune]
    by_service = [for_services(run, _lease, [name]) for name in names]
    leases = ([lease for some in by_host.values() for lease in some] for by_host in by_service)
    if not (jobs := [_plan_job(run, some) for some in leases if some]):
        raise PreflightError(
            "No service on these hosts has a tune. Add tune: {args: {FLAG: [A, B]}}."
        )
    return jobs


def _lease(plan: HostPlan, name: str) -> TuneLease:
    service, own = plan.services[name], plan.seen.service(name)
    require_driver(plan)
    seen = plan.seen.services.items()
    if busy := [other for other, one in seen if one.state == "batch running"]:
        raise Failure(f"{busy[0]} is running. Wait until it has ended.")
    if own.before:
        raise Failure(f"a {own.before.kind} of {name} was cut short. Run it again, or rollback.")
    if "rank" in own.manifest and not own.stopped:
        raise Failure(f"{name} still spans hosts here, and a rank cannot pause alone. Run serve.")
    serving = [other for other, one in seen if not (one.stopped or one.is_batch)]
    if serving and not (service.tune and service.tune.take_hosts):
        raise SettingError(
            f'the host is serving "{serving[0]}". Leave it out with --exclude, or set take_hosts: '
            f"true to stop {name} for the trials and then restart it.",
            "tune",
        )
    lease = TuneLease(plan, spec_of(plan, name, on_empty_host=True))
    lease.server(Candidate())
    candidates(service)
    user_samples(plan.run, name)
    return lease


def _plan_job(run: Run, leases: list[TuneLease]) -> _Job:
    """What does not fit the first host is dropped here, with nothing started."""
    first = leases[0]
    job = _Job(Tuning(first.name), leases)
    releases = {first.server(Candidate()).deployment.release.id}
    for candidate in candidates(first.current.service):
        try:
            release = first.server(candidate).deployment.release.id
        except SettingError as error:
            job.tuning.trials.append(Trial(candidate).drop("fit", str(error)))
            continue
        # Two spellings of one launch need one trial.
        if release not in releases:
            job.waiting.append(candidate)
        releases.add(release)
    if not job.waiting:
        why = "".join(f"\n  {one.candidate}: {one.outcome}" for one in job.tuning.trials[:10])
        raise PreflightError(f"{first.name} has no candidate but its current settings.{why}")
    if run.previews:
        for trial in job.tuning.trials:
            run.say(f"{first.name}: {trial.candidate}: {trial.outcome}")
    # A host that got no candidate would be stopped for nothing.
    del leases[len(job.waiting) :]
    return job


def _drive(run: Run, jobs: list[_Job], state: State) -> None:
    run.worth_recording = True
    if call_off_after_failure(run, state):
        return
    for job in jobs:
        run.tunings.append(job.tuning)
        run.each(partial(_screen, job), job.leases)
        # What a host that failed was trying goes to one that is left.
        while job.waiting and (able := [lease for lease in job.leases if _is_able(lease)]):
            _work_off(job, able[0])
        run.each(partial(_finish, job), job.leases)
        if not job.tuning.confirmation and not run.failures:
            # Only the best few are tried again, so the table may still show some that passed.
            what = "was confirmed" if job.tuning.ranking() else "has passed"
            run.verdicts.append(f"No candidate for {job.tuning.service} {what}.")


def _is_able(lease: TuneLease) -> bool:
    return lease.is_open and lease.plan.host.name not in lease.plan.run.failures


@contextmanager
def _failing_the_host(lease: TuneLease) -> Iterator[None]:
    try:
        yield
    except ConnectionLost as lost:
        lease.is_open = False
        lease.plan.fail(f"{lost} The host ends its trial by itself, and starts what was paused.")
    except Failure as failure:
        lease.plan.fail(f"{lease.name}: {failure}")


def _screen(job: _Job, lease: TuneLease) -> None:
    """Hosts differ, so each first measures the current settings, to hold its candidates to."""
    with _failing_the_host(lease):
        lease.open()
        job.tuning.trials.append(lease.run(Candidate(), SCREENING_REPEATS))
    _work_off(job, lease)


def _work_off(job: _Job, lease: TuneLease) -> None:
    while job.waiting and _is_able(lease):
        candidate, trial = job.waiting.popleft(), None
        with _failing_the_host(lease):
            job.tuning.trials.append(trial := lease.run(candidate, SCREENING_REPEATS))
        if trial is None:
            job.waiting.append(candidate)


def _finish(job: _Job, lease: TuneLease) -> None:
    """The first host that is still well confirms, and the others are given back meanwhile."""
    if job.judge is None and _is_able(lease):
        job.judge = lease
        with _failing_the_host(lease):
            _confirm(job.tuning, lease)
    with _failing_the_host(lease):
        try:
            lease.close()
        except ConnectionLost:
            raise
        except Failure as failure:
            lease.plan.run.failures.pop(lease.plan.host.name, None)
            raise Failure(f"it did not come back: {failure}") from None


def _confirm(tuning: Tuning, lease: TuneLease) -> None:
    """Measured afresh, as the best of many noisy figures flatters its candidate."""
    repeats = max(lease.current.service.bench.repeats, SCREENING_REPEATS)
    for finalist in tuning.ranking()[:MAX_FINALISTS]:
        if (winner := lease.run(finalist.candidate, repeats)).figures:
            tuning.confirmation = (lease.run(Candidate(), repeats), winner)
            return
        finalist.drop(winner.gate or "start", f"when it was tried again: {winner.reason}")
