"""Stops services for a batch or a trial, with a mark by which any later run can start them."""

from __future__ import annotations

from inferfleet.agent.host.system import delete, write_json
from inferfleet.agent.process.supervision import start, supervisor
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.records import Job
from inferfleet.probe.service.supervisors import process_state


def pause(service: ServiceFolder, batch: str) -> None:
    """It stays enabled, so a reboot brings it back too."""
    mark(service, batch)
    supervisor(service.layout).stop(service)
    # Whoever resumes it verifies it, and the watchdog is not to take that start for a crash.
    delete(service.verdicts)


def resume(layout: Layout, batch: str) -> list[ServiceFolder]:
    paused = paused_by(layout, batch)
    for service in paused:
        if not all(process_state(service, replica).running for replica in service.replicas()):
            supervisor(layout).stop(service)
            start(service)
        mark(service, None)
    return paused


def verification(layout: Layout, name: str, job_id: str) -> Job | None:
    """The job that verifies a resumed service. Its proof stands, as it does after a reboot."""
    service = layout.service(name)
    if not (proof := service.current_proof()):
        return None
    return Job(
        id=job_id,
        task="verify",
        arguments={"proof": proof},
        restarts=[process_state(service, replica).restarts for replica in service.replicas()],
        timeout=proof.get("ready_timeout", 3600),
        failures={},
    )


def paused_by(layout: Layout, batch: str) -> list[ServiceFolder]:
    return [one for one in layout.services() if one.state().get("paused_by") == batch]


def mark(service: ServiceFolder, batch: str | None) -> None:
    state = service.state()
    if state.get("paused_by") != batch:
        write_json(service.state_file, {**state, "paused_by": batch})
