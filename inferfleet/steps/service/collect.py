"""The step of `collect`: fetches the logs and the latest measurement from the hosts."""

import shutil
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.probe.service import evidence
from inferfleet.results.storage.folder import RESULTS, earlier_folder, service_folder, write_summary
from inferfleet.results.storage.receiver import Receiver
from inferfleet.results.terminal.table import one_line
from inferfleet.steps.context.operations import announce, together
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.service.evidence import fetch


def collect_all(plan: HostPlan) -> OperationMeta:
    """Fetch each service's logs and results, in any state. It takes no lock and changes no host."""
    plan.run.pursue("collect")
    announce(plan, [f"collect the logs and results of {name}" for name in _installed(plan)])
    return together(plan, "Collect logs and results", partial(_drive, plan.run))


def _installed(plan: HostPlan) -> list[str]:
    """By the fleet file's names, since a name becomes a path here."""
    return [name for name in plan.services if plan.seen.service(name).current]


def _drive(run: Run) -> None:
    receivers = [one for some in run.each(_from_host, run.plans.values()) for one in some]
    earlier = {receiver.earlier and receiver.earlier.parents[1] for receiver in receivers}
    if receivers and len(earlier) == 1 and not run.failures and all(r.is_same for r in receivers):
        shutil.rmtree(RESULTS / run.id)
        run.worth_recording = False
        for result in filter(lambda one: one.results, run.service_results.values()):
            result.results = next(iter(earlier))
        run.notes.append("Nothing is new.")
    elif receivers:
        sent, held = (sum(getattr(r, key) for r in receivers) / 1e3 for key in ("sent", "held"))
        run.notes.append(f"{sent:,.1f} kB travelled, for {held:,.1f} kB of files.")


def _from_host(plan: HostPlan) -> list[Receiver]:
    receivers = []
    for name in _installed(plan):
        with plan.or_fail(f"cannot collect {name}: "):
            receivers.append(_of_service(plan, name))
    return receivers


def _of_service(plan: HostPlan, name: str) -> Receiver:
    run, result = plan.run, plan.result(name)
    found = plan.agent.remote(evidence.measurements)(name=name)
    proof, bench = found["proof"], found["bench"]
    is_bench = bench.get("release") == result.release and bench["run"] > proof.get("run", "")
    result.proof = bench if is_bench else proof
    folder = service_folder(run.id, result)
    receiver = Receiver(folder, earlier_folder(result))
    fetch(plan, name, receiver, proof=proof.get("key"), bench=is_bench, failure=True)
    write_summary(folder, result)
    receiver.compare("summary.json")
    result.results = RESULTS / run.id
    if failure := found["failure"]:
        what = f'release {failure.get("release")} failed gate "{failure.get("gate")}"'
        where = f"in run {failure.get('measured_in')}: {folder / 'failed'}"
        run.notes.append(one_line(f"{plan.host.name}: {what} {where}", most=400))
    return receiver
