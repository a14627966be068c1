"""Writes a run's run.json, and then its report."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.results.storage.folder import RESULTS, write_run
from inferfleet.steps.context.agent_client import operator
from inferfleet.steps.context.run import HostPlan, Run


def record_run(run: Run, failed: bool) -> None:
    if not run.worth_recording:
        return
    # Imported here so that a run with nothing to do does not pay for them.
    from inferfleet.results.report import write_reports
    from inferfleet.results.storage.reader import read_run

    outcome = "interrupted" if run.interrupted_by else "failed" if failed else "succeeded"
    seconds = run.clock.now
    record = {
        "inferfleet": version("inferfleet"),
        "fleet": str(run.file.path),
        "playbooks": [Path(playbook).name for playbook in run.options["operations"]],
        "operator": operator(),
        **run.provenance,
        "started": run.started.isoformat(timespec="seconds"),
        "seconds": seconds,
        "phases": run.clock.phases(until=seconds),
        "outcome": outcome,
        "hosts": {
            host: _host_record(run, host) for host in dict.fromkeys([*run.hosts, *run.failures])
        },
    }
    if run.tunings:
        record["tuning"] = [tuning.as_json() for tuning in run.tunings]
    write_run(RESULTS / run.id, record)
    try:
        write_reports(results := read_run(RESULTS / run.id), run.templates)
    except Failure as failure:
        run.warn([f"There is no report: {failure}"])
    else:
        run.results = results


def _host_record(run: Run, host: str) -> dict[str, Any]:
    plan = run.plans.get(host)
    return {
        "failure": run.failures.get(host),
        "gate": run.gates.get(host),
        "left_with": run.outcomes.get(host),
        "accelerator": run.file.fleet.hosts[host].accelerator.model_dump(mode="json"),
        "hardware": plan and _hardware(plan),
        "machine": plan and plan.seen.machine,
        "supervisor": plan and plan.seen.supervisor,
        "seconds": plan and plan.seconds,
        "timeline": plan and sorted(plan.timeline, key=lambda span: span["began"]),
        "bytes_from": plan and dict(+plan.received),
        "services": {
            result.service: {
                "state": result.state,
                "release": result.release,
                "previous": result.previous,
                "tried": result.tried,
                **{key: result.manifest.get(key) for key in ("engine", "runtime", "model")},
                "cards": result.manifest.get("cards", []),
                **({"rank": result.manifest["rank"]} if "rank" in result.manifest else {}),
                "packages": result.packages,
                "out_of_service": result.out_of_service or None,
                "results": result.results and result.results.name,
                **_settings(run, result.service, host),
            }
            for result in run.service_results.values()
            if result.host == host and not run.tunings
        },
    }


def _settings(run: Run, name: str, host: str) -> dict[str, Any]:
    """What the report and `size` need of the fleet file, which they do not read."""
    # Imported here so that planning is not loaded before the hosts are at work.
    from inferfleet.plan.workloads.benches import replica_price

    fleet = run.file.fleet
    if not (service := fleet.services.get(name)):
        return {}
    return {
        "cost_per_hour": replica_price(fleet, name, host),
        "limits": service.workload.limits.given,
        "rollout": {"canary": service.rollout.canary, "wave": service.rollout.wave},
    }


def _hardware(plan: HostPlan) -> dict[str, Any] | None:
    # Imported here so that planning is not loaded before the hosts are at work.
    from inferfleet.steps.resolve.servers import hardware_on

    with suppress(Failure):
        found = hardware_on(plan)
        return {key: getattr(found, key) for key in ("kind", "model", "cards", "driver")}
    return None
