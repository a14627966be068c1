"""Whether a host can run a gateway. The keys of a SettingError begin at the gateway."""

from inferfleet.errors import SettingError
from inferfleet.fleet import AnyGateway, SharedGateway
from inferfleet.plan.gateway import haproxy
from inferfleet.plan.host.survey import ObservedGateway
from inferfleet.steps.context.run import HostPlan


def programs_of(gateway: AnyGateway) -> list[str]:
    """Each is its package's name too."""
    has_address = isinstance(gateway, SharedGateway) and gateway.address
    return ["haproxy", "keepalived"] if has_address else ["haproxy"]


def check_host(plan: HostPlan, name: str, gateway: AnyGateway) -> None:
    host, seen, fleet = plan.host.name, plan.seen, plan.run.file.fleet
    if seen.supervisor != "systemd":
        message = f"HAProxy requires root and systemd on {host}. Log in with sudo, or name another."
        raise SettingError(message)
    can_install = seen.system.manager and host in plan.run.plans
    try:
        haproxy.require_release(host, seen.system)
        for program in programs_of(gateway):
            if program not in seen.system.programs and not can_install:
                advice = "Include that host in the run." if seen.system.manager else "Install it."
                raise SettingError(f"{host} has no {program.replace('hap', 'HAP')} yet. {advice}")
        own = seen.gateways.get(name, ObservedGateway())
        # A gateway that reaches a replica shows that the site has labelled its ports.
        if not any(status.startswith("UP") for status in own.servers.values()):
            ports = [
                port for one in fleet.services_behind(name) for port in fleet.services[one].ports
            ]
            for front in gateway.ports.values():
                haproxy.require_ports(host, seen.system, front, ports)
    except SettingError as error:
        # Those of `haproxy` begin at a service.
        raise SettingError(str(error)) from None
    for key, port in gateway.ports.items():
        if (problem := seen.port_problems[port]) and not _is_ours(plan, name, port):
            by = f" by {seen.port_owners[port]}" if port in seen.port_owners else ""
            raise SettingError(f"{problem}{by} on {host}. Free it, or change this.", key)


def _is_ours(plan: HostPlan, name: str, port: int) -> bool:
    """A gateway that this run removes may have it too: two HAProxies can listen on one port."""
    listed = plan.run.file.fleet.gateways_on(plan.host.name)
    leaving = [one for one in plan.owned.chosen_gateways if one not in listed]
    names = [name, *leaving] if plan.host.name in plan.run.plans else [name]
    ours = (plan.seen.gateways.get(one, ObservedGateway()) for one in names)
    # Without its record, which is then damaged, the reload finds out whose the port is.
    has_it = any(one.running and (not one.record or port in one.record.ports) for one in ours)
    return has_it and port in plan.seen.ports_in_use
