"""Finds each gateway's hosts and their routes to the replicas, before anything is changed."""

import ipaddress
from collections.abc import Iterator
from functools import partial

from inferfleet.errors import Failure, Problem, SettingError
from inferfleet.fleet import LOCAL, AnyGateway, SharedGateway
from inferfleet.plan.gateway.shared import SharedRouting, latest
from inferfleet.plan.host.ownership import describe
from inferfleet.probe.service import gateways as host_gateways
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_outsider
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.gateway.host_checks import check_host
from inferfleet.steps.gateway.instance import Instance, Route
from inferfleet.steps.gateway.shared import SharedGatewayController
from inferfleet.steps.gateway.wanted import wanted_of
from inferfleet.steps.ssh import address_of


def gateways(run: Run) -> dict[str, GatewayController]:
    """By service, for the gateways that this run's hosts stand behind or hold."""

    def by_service() -> dict[str, GatewayController]:
        fleet = run.file.fleet
        pairs = [(service, one) for one in controllers(run) for service in one.served]
        # A service that is leaving a gateway is drained there, unless it has another.
        pairs.sort(key=lambda pair: pair[0] in fleet.services_behind(pair[1].name))
        return dict(pairs)

    return run.call_once(by_service)


def controllers(run: Run) -> list[GatewayController]:
    return run.call_once(lambda: list(_controllers(run)))


def gateway_of(run: Run, name: str, follows_file: bool) -> GatewayController | None:
    """Unless it `follows_file`, a gateway is taken as it is, and is None when it does not run."""
    gateway = run.file.fleet.all_gateways.get(name)
    if not (gateway and _is_concerned(run, name, gateway)):
        return None
    with run.file.at(*run.file.fleet.gateway_keys(name)):
        instances = [Instance(plan, name, {}) for plan in _hosts_of(run, name, gateway)]
        is_shared = isinstance(gateway, SharedGateway)
        if not follows_file:
            running = (one for one in instances if one.seen.running)
            running = (one for one in running if one.seen.record or is_shared)
            instances = [one for one in running if one.seen.is_shared == is_shared]
        if not instances:
            return None
        for instance in instances if follows_file else ():
            check_host(instance.plan, name, gateway)
        wanted = wanted_of(run, name, gateway, instances) if follows_file else None
        record = latest(instance.seen.record for instance in instances) if is_shared else None
        if not record and any(one.seen.is_shared for one in instances) and is_shared:
            _require_whole_run(run, follows_file)
        served = _served(run, name, record, follows_file)
        _find_routes(instances, gateway, served, record)
    first = instances[0]
    if not is_shared:
        return GatewayController(first.plan, name, first.routes, wanted)
    present = {instance.plan.host.name for instance in instances}
    absent = [host for host in gateway.hosts if host not in present]
    shared = SharedGatewayController(
        first.plan, name, first.routes, wanted, instances=instances, served=served, absent=absent
    )
    if not follows_file and shared.is_stale:
        cause = f"{name_hosts(absent)} does not answer, and the other hosts have missed a change."
        raise Failure(run.file.document.message(("gateways", name), f"{cause} Run serve."))
    return shared


def gateway_problems(run: Run) -> Iterator[tuple[str, Problem]]:
    """Each with the host that it is to be reported for."""
    for name, gateway in run.file.fleet.all_gateways.items():
        try:
            _planned_gateway(run, name)
        except Failure as failure:
            behind = (plan.host.name for plan in _behind(run, run.file.fleet.services_behind(name)))
            host = next(host for host in (*gateway.hosts, *behind, *run.plans) if host in run.plans)
            yield host, Problem.of("gateway", str(failure))


def undrained_gateway(run: Run, service: str, host: str) -> str | None:
    """One that the service is leaving, and that still sends requests to this host."""
    if not (gateway := gateways(run).get(service)):
        return None
    is_shared = isinstance(gateway, SharedGatewayController)
    for plan in (*run.plans.values(), *run.outsiders):
        for name in plan.owned.gateways:
            seen = plan.seen.gateways[name]
            leads_there = seen.record and seen.running and host in seen.record.hosts_of(service)
            is_other = not (name == gateway.name and plan in gateway.plans)
            if leads_there and is_other and (seen.is_shared or (is_shared and name == service)):
                return f"gateway {name} on {plan.host.name}"
    has_route = is_shared and host in gateway.served[service]
    return "its earlier gateway" if has_route and gateway.admits_another(service, host) else None


def dropped_gateways(plan: HostPlan) -> list[str]:
    """Those that this fleet file has set up on the host, and no longer has there."""
    ours = (name for name in plan.owned.chosen_gateways if plan.seen.gateways[name].record)
    return [name for name in ours if name not in plan.run.file.fleet.gateways_on(plan.host.name)]


def _planned_gateway(run: Run, name: str) -> GatewayController | None:
    return run.call_once(lambda: gateway_of(run, name, follows_file=True), key=name)


def _controllers(run: Run) -> Iterator[GatewayController]:
    for name, settings in run.file.fleet.all_gateways.items():
        try:
            gateway = _planned_gateway(run, name) if run.serves else gateway_of(run, name, False)
        except Failure as failure:
            # In an emergency, a gateway that is down must not stand in the way of a rollback.
            is_needed = any(host in run.hosts for host in settings.hosts)
            if run.serves or (is_needed and run.goal in ("restart", "roll back")):
                raise PreflightError(str(failure)) from None
            run.warn([f"{failure} Going on without draining."])
        else:
            if gateway:
                yield gateway


def _require_whole_run(run: Run, follows_file: bool) -> None:
    """For a gateway whose record is damaged, as its other routes would be lost."""
    if not follows_file or run.chosen_services or run.options["limit"] or run.options["exclude"]:
        raise SettingError("its record on the hosts is damaged. Run serve on the whole fleet.")


def _behind(run: Run, services: list[str]) -> list[HostPlan]:
    plans = run.plans.values()
    return [plan for plan in plans if not {*plan.services, *plan.dropped}.isdisjoint(services)]


def _is_concerned(run: Run, name: str, gateway: AnyGateway) -> bool:
    is_in_run = any(host in run.plans for host in gateway.hosts) and not run.undrains
    # A shared one may still lead to a service that has left the fleet file.
    has_left = isinstance(gateway, SharedGateway) and any(p.dropped for p in run.plans.values())
    has_hosts = _behind(run, run.file.fleet.services_behind(name))
    return has_left or (run.selects_gateway(name) and bool(has_hosts or is_in_run))


def _hosts_of(run: Run, name: str, gateway: AnyGateway) -> list[HostPlan]:
    """Those that answer. A gateway takes part even when --limit leaves its hosts out."""

    def plan_of(host: str) -> HostPlan | None:
        return run.plans.get(host) if host in run.hosts else survey_outsider(run, host)

    hosts = [host for host in gateway.hosts if host not in run.file.fleet.out]
    if not (plans := list(filter(None, run.each(plan_of, hosts)))):
        who = (
            f"{hosts[0]} does not answer"
            if len(hosts) == 1
            else f"none of {name_hosts(hosts)} answers"
        )
        raise SettingError(f"{who}. A rollout needs the gateway, so restore that host.")
    for plan in plans:
        if owner := plan.owned.other_gateway_owner(name):
            cause = f"the one on {plan.host.name} belongs to {describe(owner)}."
            raise SettingError(f"{cause} {run.ownership.advice(owner)}")
    return plans


def _served(
    run: Run, name: str, record: SharedRouting | None, follows_file: bool
) -> dict[str, list[str]]:
    """Only a host that may be sent requests needs a route."""
    listed = run.file.fleet.services_behind(name)
    served: dict[str, list[str]] = {}
    if record:
        # One that is leaving the gateway is drained there, and a revert brings it back.
        for service in filter(run.selects, record.services):
            served[service] = [host for host in record.hosts_of(service) if host in run.plans]
    for service in filter(run.selects, listed):
        plans = (plan for plan in _behind(run, [service]) if plan.may_serve(service))
        served[service] = [one.host.name for one in plans if follows_file or service in one.listed]
    return served


def _find_routes(
    instances: list[Instance],
    gateway: AnyGateway,
    served: dict[str, list[str]],
    record: SharedRouting | None,
) -> None:
    run = instances[0].plan.run
    families: dict[str, int] = {}
    for name, hosts in served.items():
        service = run.file.fleet.services.get(name)
        for host in hosts:
            bind = (
                service.bind if service else run.plans[host].seen.service(name).manifest.get("bind")
            )
            version = ipaddress.ip_address(bind or "0.0.0.0").version
            if families.setdefault(host, version) != version:
                raise SettingError(
                    f"its services on {host} listen on IPv4 and on IPv6. Give them one bind."
                )
    for family in {*families.values()}:
        hosts = [host for host in families if families[host] == family]
        names = dict(
            zip(hosts, run.each(partial(_name_of, run, gateway, family), hosts), strict=True)
        )
        if len(gateway.hosts) > 1:
            names = _common_addresses(instances, names, family, record)
        for instance in instances:
            instance.routes |= _routes(instance.plan, names, family, len(gateway.hosts) == 1)


def _common_addresses(
    instances: list[Instance], names: dict[str, str], family: int, record: SharedRouting | None
) -> dict[str, str]:
    """For all of a gateway's hosts, though one may know its own name as a loopback address."""
    services = record.services if record else ()
    found = {h: one.address for s in services if record for h, one in record.hosts_of(s).items()}
    for instance in reversed(instances):
        routes = instance.plan.agent.remote(host_gateways.routes)([*names.values()], family)
        for host, name in names.items():
            if (route := routes[name]) and not ipaddress.ip_address(route[0]).is_loopback:
                found[host] = route[0]
    return {host: found.get(host, name) for host, name in names.items()}


def _routes(plan: HostPlan, names: dict[str, str], family: int, is_alone: bool) -> dict[str, Route]:
    found = plan.agent.remote(host_gateways.routes)(names=[*names.values()], family=family)
    routes = {}
    for host, name in names.items():
        route = Route(*addresses) if (addresses := found[name]) else None
        may_be_loopback = is_alone and host == plan.host.name
        if not route or (ipaddress.ip_address(route.address).is_loopback and not may_be_loopback):
            message = f"{plan.host.name} has no IPv{family} route to {name}. "
            raise SettingError(f"{message}Name the network that joins them.", "network")
        routes[host] = route
    return routes


def _name_of(run: Run, gateway: AnyGateway, family: int, host: str) -> str:
    """What the gateway is to connect to."""
    if not gateway.network:
        return "localhost" if host == LOCAL else address_of(host)
    network, routes = ipaddress.ip_network(gateway.network), host_gateways.routes
    (route,) = run.plans[host].agent.remote(routes)([str(network[1])], family).values()
    if not route or ipaddress.ip_address(route[1]) not in network:
        raise SettingError(f"{host} has no IPv{family} address in it. Name another.", "network")
    return str(route[1])
