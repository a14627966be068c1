"""The preflight checks of a replica that spans hosts."""

import re
from collections.abc import Iterator, Sequence
from itertools import permutations

from inferfleet.agent.storage.runtimes import try_runtime
from inferfleet.errors import Failure, Problem
from inferfleet.plan.validate.ranks import (
    FELL_BACK,
    fabric_problems,
    unlike_problems,
    weights_problem,
)
from inferfleet.probe.host import fabric, weights
from inferfleet.probe.records import hosts_in
from inferfleet.probe.service.ranks import OVER_TCP
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.ranks import fabrics_of
from inferfleet.steps.resolve.servers import planned

ALL_REDUCE_MIB = 32
# Each problem with the host that it is reported for.
Found = Iterator[tuple[str, Problem]]

_REACH = {
    "connect": ("cannot connect to", "Let the hosts reach each other on every TCP port."),
    "carry": ("connects, but large packets do not get to", "See the MTU of hosts and switches."),
}


def rank_problems(plan: HostPlan) -> Iterator[Problem]:
    run, host = plan.run, plan.host.name
    yield from _left_behind(plan)
    for server in planned(run)[host].servers:
        if rank := server.deployment.spec.rank:
            here = (one for h in rank.hosts for one in planned(run)[h].servers)
            ranks = tuple(one for one in here if one.name == server.name)
            # A rank that could not be planned has a problem of its own.
            found = run.call_once(_examine, ranks) if len(ranks) == len(rank.hosts) else []
            yield from (problem for where, problem in found if where == host)


def _left_behind(plan: HostPlan) -> Iterator[Problem]:
    """A run goes by the fleet file's replicas, and what runs may be paired otherwise."""
    run, fleet = plan.run, plan.run.file.fleet
    for name in (*plan.services, *plan.dropped):
        seen = plan.seen.service(name)
        peers = [] if seen.stopped else hosts_in(seen.manifest)
        left = [h for h in peers if h in fleet.hosts and h not in (*run.hosts, *fleet.out)]
        left += [one.host.name for one in plan.partners(name) if not one.acts_on(name)]
        if left:
            cause = (
                f"{name} runs as one replica with {name_hosts(left)}, which this run leaves out."
            )
            yield Problem(
                "ranks", cause, "Include that, or keep them together in the list of hosts."
            )


def _examine(ranks: Sequence[Server]) -> list[tuple[str, Problem]]:
    head, run = ranks[0], ranks[0].plan.run
    spec, hosts = head.deployment.spec, tuple(one.host for one in ranks)
    found = [(one.host, p) for one in ranks[1:] for p in unlike_problems(spec, one.deployment.spec)]
    found += [(head.host, one) for one in fabric_problems(spec, fabrics_of(run, hosts))]
    try:
        # These take time, and a replica that goes on serving has shown that they hold.
        if run.goal == "check" or any(one.deployment.start_reason for one in ranks):
            found += [*_unreachable(ranks), *_other_weights(ranks)]
        if run.is_set("all_reduce") and not any(problem.is_error for _, problem in found):
            found += _all_reduce(ranks)
    except Failure as failure:
        found.append((head.host, Problem.of("ranks", str(failure))))
    return found


def _unreachable(ranks: Sequence[Server]) -> Found:
    run = ranks[0].plan.run
    fabrics = fabrics_of(run, tuple(one.host for one in ranks))
    addresses = {one: fabrics[one.host].address for one in ranks}

    def listen(server: Server) -> int:
        others = [address for one, address in addresses.items() if one is not server]
        return server.plan.agent.remote(fabric.await_peers)(addresses[server], others)

    def reach(pair: tuple[Server, Server]) -> str | None:
        source, target = pair
        try_peer = source.plan.agent.remote(fabric.try_peer)
        return try_peer(addresses[source], addresses[target], ports[target])

    ports = dict(zip(ranks, run.each(listen, ranks), strict=True))
    pairs = list(permutations(ranks, 2))
    for (source, target), fault in zip(pairs, run.each(reach, pairs), strict=True):
        if fault:
            what, fix = _REACH[fault]
            cause = f"it {what} {target.host}, at {addresses[target]}."
            yield source.host, Problem("network", cause, fix)


def _other_weights(ranks: Sequence[Server]) -> Found:
    """A model that inferfleet delivers has had its hashes checked on each host."""

    def read(server: Server, by_content: bool) -> dict[str, str]:
        model, agent = server.deployment.spec.model, server.plan.agent
        reader = agent.remote(weights.hash_weights if by_content else weights.stamp_weights)
        with server.plan.progress(f"{server.name}: comparing the weights"):
            return reader(str(model.folder), list(model.selection.files))

    if not ranks[0].deployment.spec.model.folder:
        return
    each = ranks[0].plan.run.each
    first, *others = each(lambda one: read(one, by_content=False), ranks)
    if any(stamps != first for stamps in others):
        first, *others = each(lambda one: read(one, by_content=True), ranks)
    for worker, digests in zip(ranks[1:], others, strict=True):
        if problem := weights_problem(worker.deployment.spec, first, digests):
            yield worker.host, problem


def _all_reduce(ranks: Sequence[Server]) -> Found:
    head, hosts = ranks[0], name_hosts([one.host for one in ranks])
    if not all(map(_has_runtime, ranks)):
        cause = f"the all-reduce needs the runtime of {head.name} on {hosts}."
        yield head.host, Problem("all-reduce", cause, "Run it after serve.", is_error=False)
        return
    port = head.plan.agent.remote(fabric.free_port)()

    def take_part(server: Server) -> str:
        deployment = server.deployment
        script = deployment.spec.all_reduce(deployment.host.layout, port, ALL_REDUCE_MIB)
        return server.plan.agent.remote(try_runtime)(server.name, deployment.release.id, script)

    outputs = head.plan.run.each(take_part, ranks)
    for server, output in zip(ranks, outputs, strict=True):
        rank = server.deployment.spec.rank
        if "all-reduce has no PyTorch" in output:
            cause = f"the all-reduce needs PyTorch, which the runtime of {server.name} lacks."
            yield server.host, Problem("all-reduce", cause, "Use the vendor's test.", False)
        elif not (speed := re.search(r"all-reduce: (\S+) Gb/s", output)):
            last = (output.strip().splitlines() or ["it did not end"])[-1]
            cause = f"the all-reduce has failed: {last}"
            yield server.host, Problem("all-reduce", cause, "See the group's network.")
        elif server is head:
            server.plan.run.say(f"{head.name}: all-reduce over {hosts}: {speed[1]} Gb/s")
        if rank and rank.rdma and OVER_TCP in output:
            yield server.host, Problem.of("all-reduce", FELL_BACK, is_error=False)


def _has_runtime(server: Server) -> bool:
    deployment = server.deployment
    if deployment.spec.environment.image and not deployment.release_is_in_place:
        return False
    return all(store == "models" for store, _ in deployment.lacking)
