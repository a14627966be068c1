"""The steps of status and history. They take no lock and change nothing."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from inferfleet.accelerators import ACCELERATORS
from inferfleet.errors import Failure, Problem, SettingError
from inferfleet.fleet import Accelerator
from inferfleet.fleet.schema.cards import card_name, gpu_of
from inferfleet.fleet.secrets import read_secrets
from inferfleet.plan.host.drivers import Driver
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import ObservedGateway
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.drift import Drift, file_drift, host_drift
from inferfleet.plan.rollout.rollback import kept_releases
from inferfleet.probe.jobs import live_status
from inferfleet.probe.records import Proof, hosts_in, is_worker
from inferfleet.probe.service import history
from inferfleet.probe.stats.summary import throughput
from inferfleet.results.terminal.status import (
    CardStatus,
    GatewayStatus,
    ReplicaStatus,
    Status,
)
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.context.survey import survey_fleet
from inferfleet.steps.deadline import Overdue, deadline
from inferfleet.steps.driver.upgrade import loaded_driver
from inferfleet.steps.gateway.discovery import dropped_gateways, gateway_of
from inferfleet.steps.install.watchdog import fault_of_watchdog
from inferfleet.steps.resolve.servers import missing_driver, spec_of
from inferfleet.steps.service.states import gateway_state, replica_state, watchdog_status


def report_status() -> None:
    """Ask every replica for a real answer, look for drift, and end the run with a table of both."""
    if run := Run.current:
        deadline.begin(run.data.get("timeout"), len(run.hosts))
    run = survey_fleet()
    if run.is_set("watch"):
        # Imported here so that other runs do not pay for it.
        from inferfleet.steps.service.watch import watch_fleet

        deadline.end()
        run.pursue("watch")
        run.call_once(watch_fleet, run)
        return
    run.pursue("report status")
    run.call_once(_gather, run)


def report_history() -> None:
    """End the run with what each host remembers of who has deployed what."""
    run = survey_fleet()
    run.pursue("report history")
    run.call_once(lambda: run.each(_fetch_history, run.plans.values()))


def _fetch_history(plan: HostPlan) -> None:
    with plan.or_fail():
        entries = plan.agent.remote(history.read_history)()
        own = (entry for entry in entries if plan.run.selects(str(entry.get("service"))))
        plan.run.history += [{"host": plan.host.name, **entry} for entry in own]


def _gather(run: Run) -> None:
    found = run.each(_examine, run.plans.values())
    replicas = [row for rows, _ in found for row in rows]
    cards = [card for plan in run.plans.values() for card in _cards(plan)]
    for name in filter(run.selects, run.file.fleet.services):
        spares = (run.plans[host] for host in run.file.fleet.spares_of(name) if host in run.plans)
        idle = (plan.host.name for plan in spares if name not in plan.seen.services)
        replicas += [ReplicaStatus(host, name, None, "spare", is_wanted=False) for host in idle]
    run.status = Status(replicas, [row for _, rows in found for row in rows], cards)


def _cards(plan: HostPlan) -> Iterator[CardStatus]:
    if not (vendor := ACCELERATORS[plan.accelerator.kind].vendor):
        return
    host, skipped = plan.host.name, plan.override.skip_cards
    driver = Driver(vendor, Accelerator(kind=plan.accelerator.kind), plan.seen)
    problems = [one for one in vendor.problems(driver.system) if one.check == "health"]
    ours = {name: all_cards(plan.seen.service(name).cards) for name in plan.services}
    shown: Collection[int] = ()
    with suppress(SettingError):
        shown = driver.hardware().ids
    for card in sorted({*shown, *skipped, *all_cards(ours.values())}):
        own = [one for one in problems if one.card == gpu_of(card)]
        users = [name for name, cards in ours.items() if card in cards]
        if users and card not in shown:
            own.append(Problem("health", f"the driver no longer shows card {card_name(card)}.", ""))
        state = "failed" if any(one.is_error for one in own) else "warning" if own else "healthy"
        if {card, gpu_of(card)} & {*skipped} and not users:
            state = "skipped"
        yield CardStatus(host, card_name(card), state, users, [*map(str, own)])
    if unnumbered := [str(one) for one in problems if one.card is None]:
        yield CardStatus(host, None, "warning", problems=unnumbered)


def _examine(plan: HostPlan) -> tuple[list[ReplicaStatus], list[GatewayStatus]]:
    with plan.or_fail():
        entries = plan.agent.remote(history.read_history)() if plan.seen.services else []
        names = dict.fromkeys(filter(plan.run.selects, [*plan.services, *plan.seen.services]))
        # All at once, or each service that hangs would use up the others' time.
        work: list[Callable[[], Iterator[Any]]] = [partial(_gateways, plan)]
        work += [partial(_replicas, plan, name, entries) for name in names]
        gateways, *services = plan.run.each(lambda rows: list(rows()), work)
        return [row for rows in services for row in rows], gateways
    return [], []


def _replicas(plan: HostPlan, name: str, entries: list[dict[str, Any]]) -> Iterator[ReplicaStatus]:
    seen, is_wanted = plan.seen.service(name), name in plan.services
    other_fleet = plan.owned.other_owner(name)
    proof, drift = seen.proof or seen.passed, list[Drift]()
    has_api = any(replica.answers for replica in seen.replicas) and not is_worker(seen.manifest)
    can_ask = is_wanted and not other_fleet and has_api
    with plan.run.meanwhile(lambda: drift.extend(_drift_in_time(plan, name))):
        replies = _ask(plan, name, proof) if proof and can_ask else []
    events = (one for one in reversed(entries) if one.get("service") == name)
    common: dict[str, Any] = {
        "host": plan.host.name,
        "service": name,
        "is_wanted": is_wanted,
        "release": seen.current,
        "previous": seen.previous,
        "drift": drift,
        "last_event": next(events, None),
        "deploying": plan.seen.deploying,
        "other_fleet": other_fleet,
        "rank": seen.manifest["rank"]["index"] if "rank" in seen.manifest else None,
        "head": next(iter(hosts_in(seen.manifest)), None),
        "engine": seen.versions.engine,
        "kept": [one.release for one in kept_releases(seen) if one.release != seen.current],
    }
    if is_wanted and (out := plan.why_out(name)):
        common["out"] = out.reason
        if seen.stopped:
            yield ReplicaStatus(replica=None, state=out.state, **common)
            return
    if not seen.replicas:
        yield ReplicaStatus(replica=None, state=seen.state, **common)
    figures = (seen.proof or {}).get("benchmark")
    for index, replica in enumerate(seen.replicas):
        reply = replies[index] if replica.answers and index < len(replies) else {}
        state = replica_state(seen, replica)
        state = "failing" if "error" in reply and state != "verifying" else state
        yield ReplicaStatus(
            replica=index,
            state=state,
            watchdog=watchdog_status(replica),
            uptime_seconds=replica.uptime and round(replica.uptime),
            restarts=replica.restarts,
            host_throughput=throughput(figures) if figures and state == "serving" else None,
            **reply,
            **common,
        )


def _ask(plan: HostPlan, name: str, proof: Proof) -> list[dict[str, Any]]:
    try:
        return list(plan.agent.remote(live_status.real_answers)(name=name, proof=proof))
    except Overdue as overdue:
        return [{"error": f"its answer {overdue}"}] * len(plan.seen.service(name).replicas)


def _drift_in_time(plan: HostPlan, name: str) -> list[Drift]:
    """Working out the fleet file's release may ask a hub, or hash a model."""
    found: list[Drift] = []
    try:
        with deadline.limit():
            found.extend(_drift(plan, name))
    except Overdue as overdue:
        found.append(Drift("unknown", f"comparing it with the fleet file {overdue}"))
    return found


def _drift(plan: HostPlan, name: str) -> Iterator[Drift]:
    seen = plan.seen.service(name)
    if plan.owned.other_owner(name) or plan.why_out(name):
        return
    if name in plan.dropped:
        cards = ", ".join(str(card) for replica in seen.cards for card in replica)
        holds = f"holds card {cards}" if cards else "runs"
        yield Drift("dropped", f"it has left the fleet file, and still {holds}")
    if name in plan.services and not seen.current:
        yield from (Drift("files", fault) for fault in seen.damage)
    if name not in plan.services or not seen.current:
        return
    if seen.before and not plan.seen.deploying:
        yield Drift("rollout", f"a {seen.before.kind} was cut short. Run it again, or rollback")
    yield from host_drift(seen, loaded_driver(plan), plan.seen.supervisor == "systemd")
    if not seen.stopped and (fault := fault_of_watchdog(plan, name)):
        yield Drift("watchdog", f"its watchdog {fault}")
    try:
        with plan.run.file.at("services", name):
            # A batch has its cards for now.
            spec = spec_of(plan, name, on_empty_host=bool(seen.paused_by))
            new_driver = missing_driver(plan)
    except Failure as failure:
        yield Drift("unknown", f"it cannot be compared with the fleet file: {failure}")
        return
    secrets = None
    # A cron job need not have them.
    with suppress(SettingError):
        secrets = read_secrets(spec.service, spec.engine.key_variable)
    wanted = Deployment(spec, secrets or {}, plan.seen, new_driver)
    yield from file_drift(wanted, knows_secrets=secrets is not None)


def _gateways(plan: HostPlan) -> Iterator[GatewayStatus]:
    return (_gateway(plan, name) for name in (*plan.gateways, *dropped_gateways(plan)))


def _gateway(plan: HostPlan, name: str) -> GatewayStatus:
    seen = plan.seen.gateways.get(name) or ObservedGateway()
    is_wanted = name in plan.gateways
    row = GatewayStatus(plan.host.name, name, is_wanted, *gateway_state(plan.seen, name))
    if owner := plan.owned.other_gateway_owner(name):
        return replace(row, other_fleet=owner)
    try:
        faults = _gateway_faults(plan, name) if is_wanted else ["it has left the fleet file"]
    except Overdue as overdue:
        faults = [f"comparing it with the fleet file {overdue}"]
    return replace(row, drift=[Drift("gateway", fault) for fault in faults if seen.running])


def _gateway_faults(plan: HostPlan, name: str) -> list[str]:
    def find() -> dict[HostPlan, list[str]]:
        try:
            gateway = gateway_of(plan.run, name, follows_file=True)
        except Failure:
            # Most likely for lack of its secrets, without which the rest can still be compared.
            gateway = gateway_of(plan.run, name, follows_file=False)
        return gateway.faults_by_host() if gateway else {}

    return plan.run.call_once(find, key=name).get(plan, [])
