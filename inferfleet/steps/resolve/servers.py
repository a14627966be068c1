"""Works out every host's servers at once, so that any fault is found before any change."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.artifacts.local import attachments
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, Problem, SettingError
from inferfleet.fleet import Accelerator
from inferfleet.fleet.schema.cards import gpu_of
from inferfleet.fleet.secrets import read_secret_variables, read_secrets
from inferfleet.plan.host.drivers import Driver
from inferfleet.plan.host.placement import Placing, all_cards, place, uses_cards
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.preview import hardware_of
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.rollout.questions import QuestionSet, questions_of
from inferfleet.plan.rollout.revisions import revision
from inferfleet.plan.software.runtimes import plan_environment
from inferfleet.plan.validate import checks
from inferfleet.plan.validate.cards import crowding_warnings
from inferfleet.plan.validate.toolchain import check_toolchain, toolchain_for
from inferfleet.plan.validate.volumes import check_volumes_on
from inferfleet.probe.records import Manifest
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.lockfile import accelerator_of, locked_pins, runtime_pin
from inferfleet.steps.resolve.models import find_companions, find_model
from inferfleet.steps.resolve.ranks import rank_of

T = TypeVar("T")

_ALL_MUST_ANSWER = (
    "Every host must answer. Leave one out with --exclude HOST, or set out in its overrides."
)
_TOO_MANY_ABSENT = "More hosts are unreachable than rollout.max_unreachable allows."


@dataclass
class Planned:
    """The servers that could be planned for a host, and what stood in the way of the others."""

    servers: list[Server] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def servers(plan: HostPlan) -> list[Server]:
    """Those that the steps prepare for: the serving ones, unless `stage_instead` came first."""
    return _to_stage(plan.run, partial(serving, plan.run))[plan.host.name]


def serving(run: Run) -> dict[str, list[Server]]:
    return run.call_once(_plan_fleet, run)


def stage_instead(run: Run, step: str, find: Callable[[], dict[str, list[Server]]]) -> None:
    """Have the staging steps prepare for the servers of a batch or of a trial."""
    wanted = run.call_once(lambda: find(), key=step)
    if _to_stage(run, lambda: wanted) is not wanted:
        raise PreflightError(
            f"Call {step} before the steps that stage, or they stage the wrong release."
        )


def _to_stage(run: Run, find: Callable[[], dict[str, list[Server]]]) -> dict[str, list[Server]]:
    """The first `find` of the run decides."""
    return run.call_once(lambda: find())


def planned(run: Run) -> dict[str, Planned]:
    return run.call_once(lambda: {host: _plan_host(p) for host, p in run.plans.items()})


def _plan_fleet(run: Run) -> dict[str, list[Server]]:
    if not any(plan.listed or plan.gateways or plan.dropped for plan in run.plans.values()):
        raise PreflightError("The fleet file gives these hosts no service.")
    require_hosts(run)
    refuse(run, {host: found.problems for host, found in planned(run).items()})
    return {host: found.servers for host, found in planned(run).items()}


def refuse(run: Run, problems: Mapping[str, Sequence[Problem]]) -> None:
    """Show the warnings, and end the run if there is an error."""
    for host, found in problems.items():
        prefix = run.plans[host].host.print_prefix
        # Those about a setting are the same on every host, and are shown once.
        run.warn(
            str(p) if p.check == "service" else f"{prefix}{p}" for p in found if not p.is_error
        )
        if errors := [str(problem) for problem in found if problem.is_error]:
            run.plans[host].fail("\n".join(errors))
    require_hosts(run)
    if run.failures:
        raise PreflightError("")


def require_hosts(run: Run) -> None:
    """Refuse the run if more of a service's replicas have unreachable hosts than it allows."""
    fleet, absent = run.file.fleet, _missed(run)
    for host in absent:
        names = filter(run.selects, fleet.services_on(host))
        allowed = {name: fleet.services[name].rollout.max_unreachable for name in names}
        if not any(allowed.values()):
            raise PreflightError(_ALL_MUST_ANSWER)
        for name, most in allowed.items():
            if sum(not {*absent}.isdisjoint(hosts) for hosts in fleet.replicas_of(name)) > most:
                raise PreflightError(_TOO_MANY_ABSENT)
    if absent:
        run.warn([f"Going on without {name_hosts(absent)}, as rollout.max_unreachable allows."])


def _missed(run: Run) -> list[str]:
    """The hosts that do not answer, less those that are only one of a gateway's several."""
    fleet = run.file.fleet

    def is_spare(host: str) -> bool:
        gateways = fleet.gateways_on(host).values()
        has_others = gateways and all(len(gateway.hosts) > 1 for gateway in gateways)
        return bool(has_others) and not any(map(run.selects, fleet.services_on(host)))

    return [host for host in run.hosts if host not in run.plans and not is_spare(host)]


def _plan_host(plan: HostPlan) -> Planned:
    run, found = plan.run, Planned()
    if plan.is_passed_over:
        return found
    try:
        hardware = hardware_on(plan)
    except Failure as failure:
        found.problems.append(Problem.of("cards", str(failure)))
        # So that the services' own problems come out in the same pass.
        hardware = hardware_of(run.file, plan.group, {})
    for name in plan.services:
        try:
            with run.file.at("services", name):
                spec = _spec(plan, name, hardware)
                with run.file.at("services"):
                    checks.check_sharing([*(one.deployment.spec for one in found.servers), spec])
                checks.check_gateway_ports(spec.service, run.file.fleet.gateways_on(plan.host.name))
                server, warnings = _server(plan, name, spec)
        except Failure as failure:
            found.problems.append(Problem.of("service", str(failure)))
        else:
            found.servers.append(server)
            found.problems += plan.owned.lookalike(name, server.deployment.release.id)
            found.problems += [Problem.of("service", text, is_error=False) for text in warnings]
    crowding = crowding_warnings(run.file, [one.deployment.spec for one in found.servers])
    found.problems += [Problem.of("service", text, is_error=False) for text in crowding]
    return found


def replan(plan: HostPlan) -> None:
    """Now that the host has its driver, go by the cards that it shows and not by a forecast."""
    run = plan.run
    if not run.serves:
        return
    for server in servers(plan):
        with run.file.at("services", server.name):
            hardware = hardware_on(plan)
            with run.file.at("services"):
                cards = _place(plan, hardware)[server.name]
            spec = replace(server.deployment.spec, service=plan.services[server.name])
            spec = spec.on_cards(hardware, cards)
            server.become(server_of(plan, server.name, spec))


def for_services(
    run: Run, step: Callable[[HostPlan, str], T], names: Collection[str]
) -> dict[str, list[T]]:
    """Take `step` for each of the named services on each host, and refuse if any of them fails."""
    if _missed(run):
        raise PreflightError(_ALL_MUST_ANSWER)
    results: dict[str, list[T]] = {host: [] for host in run.plans}
    for host, plan in run.plans.items():
        for name in (name for name in plan.services if name in names):
            with plan.or_fail(), run.file.at("services", name):
                results[host].append(step(plan, name))
    if run.failures:
        raise PreflightError("")
    return results


def driver_of(plan: HostPlan, accelerator: Accelerator | None = None) -> Driver | None:
    accelerator = accelerator or accelerator_of(plan)
    if plan.is_passed_over or not (vendor := ACCELERATORS[accelerator.kind].vendor):
        return None
    on_cards = (s for s in plan.listed.values() if uses_cards(s, accelerator.kind))
    uses_image = any(service.runtime.image for service in on_cards)
    return Driver(vendor, accelerator, plan.seen, uses_image, plan.override.skip_cards)


def require_driver(plan: HostPlan) -> None:
    if wanted := missing_driver(plan):
        raise Failure(f"it does not have driver {wanted}. Run drivers or serve first.")


def missing_driver(plan: HostPlan) -> str | None:
    driver = driver_of(plan)
    return driver.wanted if driver and driver.needs_install else None


def is_serving(plan: HostPlan) -> bool:
    """Or was, until a rollout that has yet to end stopped it."""
    own = map(plan.seen.service, plan.listed)
    has_own = any(not seen.stopped or (seen.before and seen.before.running) for seen in own)
    return has_own or bool(plan.dropped) or is_taken_over(plan)


def is_taken_over(plan: HostPlan) -> bool:
    services = plan.services.items()
    return any(checks.takes_over(service, plan.seen.service(name)) for name, service in services)


def _place(plan: HostPlan, hardware: Hardware) -> Placing:
    """On the cards that are free once the rollout has stopped what is to go."""
    held = plan.seen.held_cards
    freed = {card for name in plan.dropped for cards in held.pop(name, ()) for card in cards}
    busy = () if is_taken_over(plan) else tuple(set(hardware.busy) - freed)
    untouched = plan.listed.keys() - plan.services.keys()
    return place(plan.listed, replace(hardware, busy=busy), held, plan.seen.held_shares, untouched)


def has_room(plan: HostPlan) -> bool:
    """Whether its services can do without its failed cards."""
    try:
        if (hardware := hardware_on(plan)).failed:
            _place(plan, hardware)
    except (Failure, SettingError):
        return False
    return True


def hardware_on(plan: HostPlan) -> Hardware:
    if not (driver := driver_of(plan)):
        return hardware_of(plan.run.file, plan.group, plan.seen.machine)
    with plan.run.file.at("groups", plan.group, "accelerator"):
        return driver.hardware()


def unfit_cards(plan: HostPlan, manifest: Manifest) -> list[int]:
    """A release's cards that are failed or skipped. In an emergency no lock file has a say."""
    vendor = ACCELERATORS[plan.accelerator.kind].vendor
    problems = vendor.problems(plan.seen.system) if vendor else ()
    failed = (one.card for one in problems if one.is_error and one.card is not None)
    unfit, cards = {*failed, *plan.override.skip_cards}, all_cards(manifest.get("cards", []))
    return sorted(card for card in cards if {card, gpu_of(card)} & unfit)


def spec_of(plan: HostPlan, name: str, on_empty_host: bool = False) -> ReleaseSpec:
    """With `on_empty_host`, it gets the cards that it would get if nothing were running."""
    return _spec(plan, name, hardware_on(plan), on_empty_host)


def _spec(
    plan: HostPlan, name: str, hardware: Hardware, on_empty_host: bool = False
) -> ReleaseSpec:
    run, service, seen = plan.run, plan.services[name], plan.seen
    checks.check_runtime(service, seen)
    with run.file.at("services"):
        if on_empty_host:
            placing = place(plan.listed, replace(hardware, busy=()), held={})
        else:
            placing = _place(plan, hardware)
    engine, pin = ENGINES[service.engine], runtime_pin(plan, name)
    machine = seen.machine | {"images": seen.images}
    environment = plan_environment(service, engine, machine, seen.queries.get(name), pin)
    files = run.call_once(attachments, service, key=name)
    model, container = find_model(plan, name), seen.system.chosen_engine
    parts = (name, service, hardware, environment, model, files, placing[name], container)
    toolchain = toolchain_for(environment, seen.toolchains.get(name))
    own = ReleaseSpec(
        *parts, run.templates, find_companions(plan, name), toolchain, rank_of(plan, name)
    )
    own = own.on_cards(hardware, own.cards)
    # A candidate of tune may name the host, though the service does not.
    if service.names_host or service.tune:
        own = replace(own, host=plan.host.name)
    # Equal hosts share one, and so what is worked out from it.
    known: list[ReleaseSpec] = run.call_once(lambda: [], key=name)
    if own not in known:
        known.append(own)
    return known[known.index(own)]


def question_set(run: Run, name: str) -> QuestionSet | None:
    def read() -> QuestionSet | None:
        with run.file.at("services", name):
            return questions_of(run.file.fleet.services[name])

    return run.call_once(read, key=name)


def revision_of(server: Server) -> str | None:
    run, spec = server.plan.run, server.deployment.spec
    if spec.name not in server.plan.listed:
        return None
    return revision(run.file.fleet.services[spec.name], spec, locked_pins(run, spec.name))


def server_of(plan: HostPlan, name: str, spec: ReleaseSpec) -> Server:
    server, warnings = _server(plan, name, spec)
    plan.run.warn(warnings)
    return server


def _server(plan: HostPlan, name: str, spec: ReleaseSpec) -> tuple[Server, list[str]]:
    run, variable = plan.run, spec.engine.key_variable
    host, own_env = plan.host.name, plan.override.env
    with run.file.at("groups", plan.group, "overrides", host):
        read_secret_variables(own_env)
    secrets = run.call_once(
        read_secrets, spec.service, variable, key=(name, host if own_env else "")
    )
    check_volumes_on(spec, plan.seen)
    warnings = [*checks.check_spec(spec), *checks.check_ports(spec, plan.seen, plan.dropped)]
    warnings += check_toolchain(spec, plan.seen)
    # So that a fault in that file is found before any change.
    question_set(run, name)
    deployment = Deployment(spec, secrets, plan.seen, missing_driver(plan))
    if spec.name in plan.listed:
        warnings += checks.shrinking_warnings(deployment)
    return Server(plan, deployment), run.file.warnings(name, warnings)
