"""Hashes a runtime or a model after an engine has failed. A survey compares only sizes."""

from collections.abc import Iterable

from inferfleet.agent.storage import store
from inferfleet.probe.records import items_of
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.resolve.servers import servers

# An engine with a damaged file does not start, or gives nonsense.
_GATES = ("start", "output", "checks", "requests", "verification")


def look_for_damage(plan: HostPlan) -> None:
    """After the host has been reverted, since hashing a large model takes minutes."""
    wanted = {s.name: s.deployment for s in servers(plan)} if plan.run.serves else {}
    suspects = []
    for result in (one for one in map(plan.result, plan.services) if one.gate in _GATES):
        name, own = result.service, items_of(result.manifest)
        tried = items_of(wanted[name].spec.manifest()) if name in wanted else []
        is_back = result.state == "serving"
        # A model that has just passed with the earlier release is whole.
        cleared = [item for item in own if is_back and item[0] == "models"]
        suspects += [item for item in (*tried, *own) if item not in cleared]
    if damage := find_damage(plan, suspects):
        plan.run.outcomes.setdefault(plan.host.name, []).append(damage)


def find_damage(plan: HostPlan, items: Iterable[tuple[str, str]]) -> str | None:
    """The host remembers what is found. Items that this run has brought were hashed on arrival."""
    old = sorted({(s, item) for s, item in items if s != "images" and item in plan.seen.stores[s]})
    if not old:
        return None
    with plan.progress("looking for damaged files"):
        faults = plan.agent.remote(store.verify)(items=old)
    return f"{'; '.join(faults)}. Run serve, which repairs that." if faults else None
