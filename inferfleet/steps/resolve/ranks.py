"""Gives each host of a replica its rank, and its address on their network."""

from inferfleet.engines.base import Rank
from inferfleet.errors import Failure, SettingError
from inferfleet.plan.host.survey import Fabric
from inferfleet.probe.host.fabric import describe_fabric
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.ssh import address_of


def rank_of(plan: HostPlan, name: str) -> Rank | None:
    if not (hosts := plan.run.file.fleet.ranks_of(name, plan.host.name)):
        return None
    fabrics = fabrics_of(plan.run, hosts)
    own, addresses = fabrics[plan.host.name], tuple(one.address for one in fabrics.values())
    if len({*addresses}) < len(addresses):
        message = f"{' and '.join(hosts)} have one address. Set the group's network."
        raise SettingError(message, "hosts_per_replica")
    index = hosts.index(plan.host.name)
    return Rank(index, hosts, addresses, own.interface, own.rdma, own.named_address)


def fabrics_of(run: Run, hosts: tuple[str, ...]) -> dict[str, Fabric]:
    def ask(host: str) -> Fabric:
        return _fabric(run, host, peer=next(other for other in hosts if other != host))

    return run.call_once(lambda: dict(zip(hosts, run.each(ask, hosts), strict=True)), key=hosts)


def _fabric(run: Run, host: str, peer: str) -> Fabric:
    if not (plan := run.plans.get(host)):
        raise Failure(f"{host}, a host of its replica, is not in this run. Include it.")
    network = run.file.fleet.groups[plan.group].network
    if found := plan.agent.remote(describe_fabric)(network, address_of(peer)):
        return Fabric.model_validate(found)
    with run.file.at("groups", plan.group):
        if network:
            raise SettingError(f"{host} has no address in it. Name another.", "network")
        raise SettingError(f"{host} has no IPv4 route to {peer}. Add network: SUBNET.", "hosts")
