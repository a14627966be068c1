"""Finds each service's gateway and the route from it to the hosts, before anything is changed."""

import ipaddress
from collections.abc import Iterator

from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, Problem, SettingError
from inferfleet.fleet import LOCAL, Gateway
from inferfleet.fleet.secrets import read_secrets, read_tls
from inferfleet.plan.gateway import haproxy
from inferfleet.plan.gateway.routing import Listener
from inferfleet.plan.host.ownership import describe
from inferfleet.plan.ids import content_id
from inferfleet.probe.service import gateways as host_gateways
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_outsider
from inferfleet.steps.gateway.controller import GatewayController, Route, Wanted
from inferfleet.steps.ssh import address_of


def gateways(run: Run) -> dict[str, GatewayController]:
    """By service, for the gateways that this run's hosts stand behind or hold."""
    return run.call_once(lambda: dict(_controllers(run)))


def gateway_of(run: Run, name: str, follows_file: bool) -> GatewayController | None:
    """Unless it `follows_file`, a gateway is taken as it is, and is None when it does not run."""
    service = run.file.fleet.services[name]
    hosts = [plan for plan in run.plans.values() if name in (*plan.services, *plan.dropped)]
    gateway = service.gateway if run.selects(name) else None
    if not gateway or not (hosts or (gateway.host in run.plans and not run.undrains)):
        return None
    # Only a host that may be sent requests needs a route.
    hosts = [one for one in hosts if one.may_serve(name) and (follows_file or name in one.listed)]
    with run.file.at("services", name):
        plan = _host_of(run, gateway)
        if owner := plan.owned.other_gateway_owner(name):
            cause = f"the one on {gateway.host} belongs to {describe(owner)}."
            raise SettingError(f"{cause} {run.ownership.advice(owner)}", "gateway")
        seen = plan.seen.gateways.get(name)
        if not follows_file and not (seen and seen.record and seen.running):
            return None
        wanted = _wanted(plan, name, gateway) if follows_file else None
        return GatewayController(plan, name, _routes(plan, gateway, service.bind, hosts), wanted)


def gateway_problems(run: Run) -> Iterator[tuple[str, Problem]]:
    """Each with the host that it is to be reported for."""
    for name, service in run.file.fleet.services.items():
        try:
            _planned_gateway(run, name)
        except Failure as failure:
            assert service.gateway, "only a gateway can fail here"
            own = [h for h, plan in run.plans.items() if name in (*plan.services, *plan.dropped)]
            host = service.gateway.host if service.gateway.host in run.plans else own[0]
            yield host, Problem.of("gateway", str(failure))


def dropped_gateways(plan: HostPlan) -> list[str]:
    """Those that this fleet file has set up on the host, and no longer has there."""
    ours = (name for name in plan.owned.gateways if plan.seen.gateways[name].record)
    return [name for name in ours if name not in plan.gateways and plan.run.selects(name)]


def _planned_gateway(run: Run, name: str) -> GatewayController | None:
    return run.call_once(lambda: gateway_of(run, name, follows_file=True), key=name)


def _controllers(run: Run) -> Iterator[tuple[str, GatewayController]]:
    for name, service in run.file.fleet.services.items():
        try:
            gateway = _planned_gateway(run, name) if run.serves else gateway_of(run, name, False)
        except Failure as failure:
            # In an emergency, a gateway that is down must not stand in the way of a rollback.
            is_needed = service.gateway and service.gateway.host in run.hosts
            if run.serves or (is_needed and run.goal in ("restart", "roll back")):
                raise PreflightError(str(failure)) from None
            run.warn([f"{failure} Going on without draining."])
        else:
            if gateway:
                yield name, gateway


def _host_of(run: Run, gateway: Gateway) -> HostPlan:
    """A gateway takes part even when --limit leaves its host out."""
    plan = run.plans.get(gateway.host)
    if not plan and gateway.host not in run.hosts:
        plan = survey_outsider(run, gateway.host)
    if not plan:
        message = (
            f"{gateway.host} does not answer. A rollout needs the gateway, so restore that host."
        )
        raise SettingError(message, "gateway")
    return plan


def _wanted(plan: HostPlan, name: str, gateway: Gateway) -> Wanted:
    _check_host(plan, name, gateway)
    service = plan.run.file.fleet.services[name]
    variable = ENGINES[service.engine].key_variable
    key = read_secrets(service, variable).get(variable)
    pem = read_tls(gateway.tls) if gateway.tls else None
    front = Listener(bind=gateway.bind, port=gateway.front_port, tls=pem and content_id(pem))
    return Wanted(front, key, pem, plan.run.file.fleet.watchdog_port if service.watchdog else None)


def _check_host(plan: HostPlan, name: str, gateway: Gateway) -> None:
    host, seen, port = plan.host.name, plan.seen, gateway.front_port
    if seen.supervisor != "systemd":
        message = f"HAProxy requires root and systemd on {host}. Log in with sudo, or name another."
        raise SettingError(message, "gateway")
    haproxy.require_release(host, seen.system)
    can_install = seen.system.manager and host in plan.run.plans
    if "haproxy" not in seen.system.programs and not can_install:
        advice = "Include that host in the run." if seen.system.manager else "Install it."
        raise SettingError(f"{host} has no HAProxy yet. {advice}", "gateway")
    problem, own = seen.port_problems[port], seen.gateways.get(name)
    # A gateway that reaches a replica shows that the site has labelled its ports.
    if not (own and any(status.startswith("UP") for status in own.servers.values())):
        haproxy.require_ports(host, seen.system, port, plan.run.file.fleet.services[name].ports)
    # Without its record, which is then damaged, the reload finds out whose the port is.
    is_own = own and own.running and (not own.record or own.record.front.port == port)
    if problem and not (is_own and port in seen.ports_in_use):
        by = f" by {seen.port_owners[port]}" if port in seen.port_owners else ""
        raise SettingError(f"{problem}{by} on {host}. Free it, or change this.", "gateway", "port")


def _routes(plan: HostPlan, gateway: Gateway, bind: str, hosts: list[HostPlan]) -> dict[str, Route]:
    family = ipaddress.ip_address(bind).version
    names = plan.run.each(lambda host: _name_of(host, gateway, family), hosts)
    found = plan.agent.remote(host_gateways.routes)(names=names, family=family)
    routes = {}
    for host, name in zip(hosts, names, strict=True):
        route = Route(*addresses) if (addresses := found[name]) else None
        if not route or (ipaddress.ip_address(route.address).is_loopback and host is not plan):
            message = f"{gateway.host} has no IPv{family} route to {name}. "
            raise SettingError(f"{message}Name the network that joins them.", "gateway", "network")
        routes[host.host.name] = route
    return routes


def _name_of(host: HostPlan, gateway: Gateway, family: int) -> str:
    """What the gateway is to connect to."""
    if not gateway.network:
        return "localhost" if host.host.name == LOCAL else address_of(host.host.name)
    network = ipaddress.ip_network(gateway.network)
    (route,) = host.agent.remote(host_gateways.routes)([str(network[1])], family).values()
    if not route or ipaddress.ip_address(route[1]) not in network:
        message = f"{host.host.name} has no IPv{family} address in it. Name another."
        raise SettingError(message, "gateway", "network")
    return str(route[1])
