"""The switch: takes the whole fleet to its new releases, in waves, and verifies them."""

from collections.abc import Sequence
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.plan.host.placement import all_cards, shares_of
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.drift import differences
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.table import plain
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.deploy.coordinator import coordinate
from inferfleet.steps.deploy.host_update import HostUpdate
from inferfleet.steps.deploy.start import Decommission, Deploy, Gate
from inferfleet.steps.driver.upgrade import swap_driver
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.service.control import control_of
from inferfleet.steps.service.hangs import look_for_hangs
from inferfleet.steps.service.lifecycle import adopt


def roll_out(plan: HostPlan, prove: Sequence[Gate] = ()) -> OperationMeta:
    """Start what has changed, wait until it generates, and pass it through `prove` in order.

    If any host fails, all that were switched are reverted.
    """
    run = plan.run
    run.pursue("serve")
    if not all(getattr(step, "__name__", "").isidentifier() for step in prove):
        raise PreflightError(
            "Write each gate in prove with def, not lambda or partial. Hosts record gates by name."
        )
    adopt(plan)
    run.call_once(look_for_hangs, run, _is_kept)
    added = coordinate(plan, "Roll out", "serve", partial(_update, prove))
    if run.previews:
        run.call_once(_show_differences, run)
    return added


def _is_kept(plan: HostPlan, name: str) -> bool:
    return any(one.name == name and not one.deployment.start_reason for one in servers(plan))


def _update(prove: Sequence[Gate], plan: HostPlan) -> HostUpdate:
    deploys = [deploy for server in servers(plan) if (deploy := Deploy(server, prove)).is_due]
    # First, as the others may need their cards and ports.
    leaving = [Decommission(control_of(plan, name)) for name in plan.dropped]
    swaps = any(deploy.server.deployment.new_driver for deploy in deploys)
    # With work to do in between, all stop before any starts.
    stops_all = swaps or _trade_cards([deploy.server.deployment for deploy in deploys])
    return HostUpdate(
        plan, [*leaving, *deploys], partial(_swap_if_due, plan) if stops_all else None
    )


def _trade_cards(deployments: Sequence[Deployment]) -> bool:
    """Whether one is to get room on a card that another gives up."""
    for one in deployments:
        had = shares_of(one.seen.cards, one.seen.card_share)
        has = shares_of(one.spec.cards, one.spec.service.card_share)
        wanted = all_cards(*(other.spec.cards for other in deployments if other is not one))
        if any(had[card] > has.get(card, 0) for card in wanted & had.keys()):
            return True
    return False


def _swap_if_due(plan: HostPlan) -> None:
    """An idle host has had its driver while it was staged."""
    if any(server.deployment.new_driver for server in servers(plan)):
        swap_driver(plan)


def _show_differences(run: Run) -> None:
    hosts: dict[tuple[str, str], list[str]] = {}
    for plan in run.plans.values():
        for server in servers(plan):
            if lines := "".join(f"\n  {line}" for line in differences(server.deployment)):
                hosts.setdefault((server.name, lines), []).append(plan.host.name)
    for (name, lines), some in hosts.items():
        run.say(plain(f"{name} on {name_hosts(some)} changes:{lines}"))
