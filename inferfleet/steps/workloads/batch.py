"""The steps of batch: works out what is missing, and spreads that over the hosts."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from pyinfra.api import State
from pyinfra.api.operation import OperationMeta

from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.fleet.inputs.prompts import batch_notes
from inferfleet.plan.workloads.batches import BatchSpec, find_room, prompts_of
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.results.storage.batch_outputs import Outputs
from inferfleet.steps.context.operations import announce, call_off_after_failure, together
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.resolve import servers
from inferfleet.steps.workloads.batch_host import BatchShard


@dataclass(eq=False)
class _Job:
    """One service's batch, over all of its hosts."""

    outputs: Outputs
    shards: list[BatchShard] = field(default_factory=list)
    # Hosts that still hold an earlier run's batch, of which nothing is needed any more.
    leftovers: list[HostPlan] = field(default_factory=list)


def check_batch(plan: HostPlan) -> None:
    """Plan each service that has a `batch`, so that the staging steps prepare for that."""
    run = plan.run
    run.pursue("run a batch")
    shards = [shard for job in run.call_once(_plan, run) for shard in job.shards]
    by_host = {host: [s.server for s in shards if s.plan.host.name == host] for host in run.plans}
    servers.stage_instead(run, "check_batch", lambda: by_host)


def run_batch(plan: HostPlan) -> OperationMeta:
    """Run the prompts that have no output yet, and write all outputs in the input's order."""
    check_batch(plan)
    run, jobs = plan.run, plan.run.call_once(_plan, plan.run)
    announce(plan, [s.description for job in jobs for s in job.shards if s.plan is plan])
    announce(plan, ["remove what an earlier batch left" for job in jobs if plan in job.leftovers])
    return together(plan, "Run the batch", partial(_drive, run, jobs, plan.host.state), bool(jobs))


def _plan(run: Run) -> list[_Job]:
    def spec(plan: HostPlan, name: str) -> BatchSpec:
        servers.require_driver(plan)
        return BatchSpec.of(servers.spec_of(plan, name, on_empty_host=True))

    names = [name for name, service in run.file.fleet.services.items() if service.batch]
    by_service = {name: servers.for_services(run, spec, [name]) for name in names}
    if not any(found for by_host in by_service.values() for found in by_host.values()):
        raise PreflightError(
            "No service on these hosts has a batch. Add batch: {input: FILE} to one."
        )
    run.service_results.clear()
    jobs = (_plan_job(run, name, by_host) for name, by_host in by_service.items())
    return list(filter(None, jobs))


def _plan_job(run: Run, name: str, by_host: dict[str, list[BatchSpec]]) -> _Job | None:
    specs = {host: found[0] for host, found in by_host.items() if found}
    if not specs:
        return None
    any_one = next(iter(specs.values()))
    try:
        with run.file.at("services", name):
            prompts = prompts_of(any_one.service, any_one.batch)
    except Failure as failure:
        raise PreflightError(str(failure)) from None
    run.warn(f"{name}: {note}" for note in batch_notes(prompts))
    outputs = Outputs(name, prompts, [spec.recipe for spec in specs.values()])
    outputs.adopt_earlier()
    if outputs.complete_file:
        run.notes.append(f"{name}: nothing is missing from {outputs.complete_file}")
    if not outputs.missing_count:
        plans = (run.plans[host] for host in specs)
        leftovers = [plan for plan in plans if plan.seen.service(any_one.name).is_batch]
        is_settled = outputs.complete_file and not leftovers
        return None if is_settled else _Job(outputs, leftovers=leftovers)

    def shard(plan: HostPlan, name: str) -> BatchShard:
        spec, pausing = find_room(specs[plan.host.name], plan.seen)
        return BatchShard(servers.server_of(plan, name, spec), outputs, pausing)

    shards = servers.for_services(run, shard, [name]).values()
    return _Job(outputs, list(chain.from_iterable(shards)))


def _drive(run: Run, jobs: list[_Job], state: State) -> None:
    run.worth_recording = True
    if call_off_after_failure(run, state):
        return
    for job in jobs:
        if not job.outputs.complete_file:
            _run_job(run, job)
        run.each(partial(_clear_leftover, job.outputs.service + BATCH_SUFFIX), job.leftovers)


def _clear_leftover(name: str, plan: HostPlan) -> None:
    with plan.or_fail(f"cannot remove {name}: "):
        plan.agent.lock()
        plan.agent.remote(lifecycle.remove)(name)


def _run_job(run: Run, job: _Job) -> None:
    outputs = job.outputs
    run.each(BatchShard.catch_up, job.shards)
    missing, able = outputs.missing, [shard for shard in job.shards if shard.is_reachable]
    # Round-robin, so that long prompts that lie together do not all go to one host.
    for index, shard in enumerate(able):
        shard.keys = missing[index :: len(able)]
    run.each(BatchShard.work, able)
    figures = {shard.plan.host.name: shard.figures for shard in job.shards if shard.figures}
    path = outputs.write(run.id, {"hosts": figures})
    # Only now that the outputs are safe here may the hosts forget them.
    run.each(BatchShard.clear_away, able)
    total, lacking = len(outputs.prompts), outputs.missing_count
    note = f"{outputs.service}: {total - lacking:,} of {total:,} outputs are in {path}"
    run.notes.append(note + (f"\nRun again for the other {lacking:,}." if lacking else ""))
