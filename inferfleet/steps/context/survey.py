"""The first step of every playbook: one look at every host."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyinfra import host, logger, state
from pyinfra.api import Host, State
from pyinfra.api.state import BaseStateCallback

from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.plan.host.questions import questions
from inferfleet.plan.host.survey import Survey
from inferfleet.probe import survey as host_survey
from inferfleet.probe.host.servers import running_servers
from inferfleet.probe.layout import SYSTEM_ROOT
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import find_results
from inferfleet.steps.context.agent_client import Agent
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.ssh import reconnect


def survey() -> HostPlan:
    """Return the current host's plan. The first host to get here surveys them all."""
    run = survey_fleet()
    if host.name not in run.plans:
        raise PreflightError("")
    return run.plans[host.name]


def survey_fleet() -> Run:
    run = Run.current
    if run is None:
        raise PreflightError(
            "This playbook needs a fleet file: run it with inferfleet's inventory.py."
        )
    for option in ("serial", "no_wait"):
        if run.options[option]:
            flag = "--" + option.replace("_", "-")
            raise PreflightError(
                f"Leave out {flag}: hosts must all be staged before any is switched."
            )
    run.call_once(_survey_all, run)
    run.call_once(_refuse_unknown_services, run)
    return run


def tell_surveys(path: Path, kinds: Sequence[str]) -> None:
    """Write each host's survey to a file, and after it one as if the host were of each kind."""
    run = survey_fleet()

    def ask(plan: HostPlan) -> tuple[str, list[Any]]:
        more = [plan.agent.remote(host_survey.survey)(**questions({}, kind)) for kind in kinds]
        return plan.host.name, [plan.seen.model_dump(mode="json"), *more]

    run.call_once(lambda: path.write_text(json.dumps(dict(run.each(ask, run.plans.values())))))


def tell_servers(path: Path) -> None:
    """Write the servers that users have started on each host to a file."""
    run = survey_fleet()

    def ask(plan: HostPlan) -> tuple[str, list[Any]]:
        return plan.host.name, plan.agent.remote(running_servers)()

    run.call_once(lambda: path.write_text(json.dumps(dict(run.each(ask, run.plans.values())))))


def survey_again(plan: HostPlan) -> Survey:
    """For a step that has changed the host in ways that it cannot foretell."""
    return _look(plan.run, plan.agent)


def survey_services(plan: HostPlan) -> Survey:
    """The survey, with its services and gateways as they are now."""
    now = plan.agent.remote(host_survey.survey_services)()
    return Survey.model_validate({**dict(plan.seen), **now})


def survey_outsider(run: Run, name: str) -> HostPlan | None:
    """A host that pyinfra has left out of the run. None if it does not answer."""

    def visit() -> HostPlan | None:
        target = state.inventory.get_host(name)
        target.connect(reason="for its gateway")
        try:
            run.outsiders.append(_first_look(run, target))
        except Failure:
            return None
        return run.outsiders[-1]

    return run.call_once(visit, key=name)


def survey_afresh(run: Run, name: str) -> HostPlan:
    """A host that was unreachable, on a new connection."""
    reconnect(target := state.inventory.get_host(name))
    run.plans[name] = _first_look(run, target)
    run.failures.pop(name, None)
    return run.plans[name]


def _first_look(run: Run, target: Host) -> HostPlan:
    agent = Agent(target, run.id, run.access.get(target.name))
    return HostPlan(run, target, agent, _look(run, agent))


def _look(run: Run, agent: Agent) -> Survey:
    fleet, name = run.file.fleet, agent.host.name
    kind = fleet.groups[fleet.group_of(name)].accelerator.kind
    services = {key: one.for_replica(name) for key, one in fleet.services_on(name).items()}
    asked = questions(services, kind, fleet.gateways_on(name).values())
    asked["names"] = list(filter(run.selects, asked["names"]))
    return Survey.model_validate(agent.remote(host_survey.survey)(**asked))


class _Timekeeper(BaseStateCallback):
    """Each operation is a phase of the run, a playbook's own too."""

    @staticmethod
    def operation_start(state: State, op_hash: str) -> None:
        assert Run.current
        Run.current.clock.begin(min(state.get_op_meta(op_hash).names).lower())


def _survey_all(run: Run) -> None:
    run.clock.begin("survey")
    state.add_callback_handler(_Timekeeper())
    for name in run.hosts:
        for service in filter(run.selects, run.file.fleet.services_on(name)):
            run.service_results[name, service] = ServiceResult(name, service)
    connected = [target for target in state.inventory if target in state.active_hosts]
    plans = run.each(lambda target: _survey(run, target), connected)
    run.plans = {plan.host.name: plan for plan in plans if plan}
    run.clock.begin("plan and confirm" if run.will_prompt else "plan")


def _refuse_unknown_services(run: Run) -> None:
    """One that has left the fleet file can still be named, while a host has it."""
    found = (name for plan in run.plans.values() for name in plan.seen.services)
    known = dict.fromkeys([*run.file.fleet.services, *found])
    for name in (name for name in run.chosen_services if name not in known):
        advice = f"Choose from: {', '.join(known)}."
        raise PreflightError(f'There is no service "{name}". {advice}')


def _survey(run: Run, target: Host) -> HostPlan | None:
    began = run.clock.now
    try:
        plan = _first_look(run, target)
        seen = plan.seen
        if hidden := [name for name in seen.system_services if name in plan.listed]:
            raise Failure(
                f"{hidden[0]} runs under systemd from {SYSTEM_ROOT}, which requires root. "
                "Log in as root, or as a user with passwordless sudo, or set ssh.sudo_password."
            )
    except Failure as failure:
        run.failures[target.name] = f"cannot survey it: {failure}"
        return None
    plan.note_time("survey", began)
    for name in filter(run.selects, [*plan.listed, *seen.services]):
        _note_result(plan, name)
    if seen.supervisor != "systemd" and target.name != LOCAL and not seen.installed:
        logger.warning(
            f"{target.print_prefix}No systemd, or no root or passwordless sudo: services here run "
            f"under supervisord from {seen.root}. "
            "If sudo asks for a password, set ssh.sudo_password."
        )
    return plan


def _note_result(plan: HostPlan, name: str) -> None:
    seen, result = plan.seen.service(name), plan.result(name)
    result.state, result.release, result.previous = seen.state, seen.current, seen.previous
    result.manifest, result.proof = seen.manifest, seen.proof or {}
    result.results = find_results(result)
    if seen.stopped and name in plan.listed and (out := plan.why_out(name)):
        result.state = out.state
