"""What the fleet file asks of a gateway, with its secrets. Only `serve` goes by it."""

from dataclasses import dataclass, field

from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import AnyGateway, SharedGateway
from inferfleet.fleet.secrets import read_secrets, read_team_keys, read_tls
from inferfleet.plan.gateway.routing import NO_KEY, Listener
from inferfleet.plan.gateway.shared import (
    Failover,
    Peer,
    Settings,
    SharedRouting,
    latest,
    settings_of,
)
from inferfleet.plan.ids import content_id
from inferfleet.probe.files import digest_of
from inferfleet.probe.host.fabric import place_beside
from inferfleet.probe.service.gateways import knock
from inferfleet.steps.context.run import Run
from inferfleet.steps.gateway.instance import Instance


@dataclass(frozen=True)
class Wanted:
    front: Listener
    key: str | None = field(repr=False)
    pem: str | None = field(repr=False)
    # The port of the hosts' watchdogs, unless they are turned off.
    watchdog: int | None = None

    @property
    def digest(self) -> str:
        return digest_of(self.key) if self.key else NO_KEY

    @property
    def keys(self) -> dict[str, str]:
        """The engines', by digest."""
        return {self.digest: self.key} if self.key else {}

    def watchdog_of(self, service: str) -> int | None:
        return self.watchdog


@dataclass(frozen=True, kw_only=True)
class WantedShared(Wanted):
    services: dict[str, Wanted]
    settings: Settings
    failover: Failover | None

    @property
    def keys(self) -> dict[str, str]:
        return {digest: key for one in self.services.values() for digest, key in one.keys.items()}

    def watchdog_of(self, service: str) -> int | None:
        return self.services[service].watchdog if service in self.services else None


def wanted_of(run: Run, name: str, gateway: AnyGateway, instances: list[Instance]) -> Wanted:
    """The keys of a SettingError begin at the gateway."""
    fleet, pem = run.file.fleet, read_tls(gateway.tls, at=()) if gateway.tls else None
    front = Listener(bind=gateway.bind, port=gateway.front_port, tls=pem and content_id(pem))
    services = {}
    for own in filter(run.selects, fleet.services_behind(name)):
        service = fleet.services[own]
        variable = ENGINES[service.engine].key_variable
        with run.file.at("services", own):
            key = read_secrets(service, variable).get(variable)
        services[own] = Wanted(front, key, pem, fleet.watchdog_port if service.watchdog else None)
    if not isinstance(gateway, SharedGateway):
        return services[name]
    record = latest(instance.seen.record for instance in instances)
    if record and record.settings.teams and not gateway.keys:
        message = (
            "without keys it would be open to anyone. Keep a team, or remove the gateway first."
        )
        raise SettingError(message)
    settings = settings_of(gateway, read_team_keys(gateway), fleet.monitoring.scrapers)
    failover = _failover(gateway, instances, record)
    return WantedShared(front, None, pem, services=services, settings=settings, failover=failover)


def _failover(
    gateway: SharedGateway, instances: list[Instance], record: SharedRouting | None
) -> Failover | None:
    if not (address := gateway.address):
        return None
    stored = record.failover if record else None
    # A host that is down keeps its place, so that the others hear it when it is back.
    known = stored.peers if stored else {}
    peers = {host: known[host] for host in gateway.hosts if host in known}
    for instance in instances:
        host = instance.plan.host.name
        if not (place := instance.plan.agent.remote(place_beside)(address)):
            message = f"{host} has no interface in this address's network. Write one that is in it."
            raise SettingError(message, "address")
        peers[host] = Peer(**place)
    gateways = (pair for instance in instances for pair in instance.plan.seen.gateways.items())
    running = (
        (name, "".join(seen.files.values())) for name, seen in gateways if seen.keepalived_runs
    )
    holders = {name for name, files in running if f" {address}/32" in files}
    if others := holders - {instances[0].name}:
        message = (
            f'gateway "{min(others)}" has this address. First take it from that one, with serve.'
        )
        raise SettingError(message, "address")
    is_ours = holders or (stored and stored.address == address)
    if not is_ours and instances[0].plan.agent.remote(knock)(address, gateway.front_port):
        raise SettingError("a machine answers at this address. Write a spare one.", "address")
    return Failover(address=address, peers=dict(sorted(peers.items())))
