"""Gets a parcel to each host by the cheapest way: its own download, another host, the controller.

The controller sends one copy. Each host that has the parcel then serves one other at a time, so
the number of copies doubles with each round.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gevent.event import Event

from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.steps.console import progress
from inferfleet.steps.credential import new_credential
from inferfleet.steps.link import LinkLost
from inferfleet.steps.run import HostPlan
from inferfleet.steps.ssh import address_of
from inferfleet.steps.transfer import Parcel, upload

# After so many hosts have failed to serve it, a host turns to the controller.
MAX_REFUSALS = 2


def deliver(plan: HostPlan, service: str, parcel: Parcel) -> None:
    """`service` is the one that needs it, by which pruning knows whose it is."""
    missing = plan.agent.call("begin", **parcel.where, service=service, entries=parcel.entries)
    if missing is None:
        return
    relay = plan.run.once(("relay", parcel), partial(_Relay.among, plan, parcel))
    if any(entry.get("url") for entry in parcel.entries if entry["name"] in missing):
        _try(plan, parcel, "the internet", "download", headers=parcel.headers)
    relay.complete(plan)


@dataclass(eq=False)
class _Relay:
    parcel: Parcel
    # The hosts that have it, and those of them that are sending it now.
    holders: list[HostPlan]
    sending: set[HostPlan] = field(default_factory=set)
    uploads: int = 0
    changed: Event = field(default_factory=Event)

    @classmethod
    def among(cls, plan: HostPlan, parcel: Parcel) -> "_Relay":
        others = (one for one in plan.run.plans.values() if one.host.name != LOCAL)
        return cls(parcel, [one for one in others if parcel.item in one.seen.stores[parcel.store]])

    def complete(self, plan: HostPlan) -> None:
        refused: set[HostPlan] = set()
        while plan.agent.call("finish", **self.parcel.where):
            holder = self._wait_for_source(plan, refused)
            if holder is None:
                return self._upload(plan)
            refused.add(holder)
            self._pull(plan, holder)
        return self._enrol(plan)

    def _enrol(self, plan: HostPlan) -> None:
        # Other hosts may have no way back to the controller.
        if plan.host.name != LOCAL:
            self.holders.append(plan)
        self._wake()

    def _wait_for_source(self, plan: HostPlan, refused: set[HostPlan]) -> HostPlan | None:
        """A host that is free to send, or None for the controller."""
        while plan.host.name != LOCAL and len(refused) < MAX_REFUSALS:
            able = [holder for holder in self.holders if holder not in refused]
            if free := [holder for holder in able if holder not in self.sending]:
                return free[-1]
            if not able and not self.uploads:
                break
            self.changed.wait()
        return None

    def _pull(self, plan: HostPlan, holder: HostPlan) -> None:
        run, name = plan.run, holder.host.name
        self.sending.add(holder)
        try:
            credential = run.once("credential", new_credential)
            if port := run.once(("share", name), partial(_share, holder, credential)):
                source = {"address": address_of(name), "port": port, "credential": credential}
                _try(plan, self.parcel, name, "pull", **source)
        finally:
            self.sending.remove(holder)
            self._wake()

    def _upload(self, plan: HostPlan) -> None:
        self.uploads += 1
        try:
            upload(plan, self.parcel)
            plan.agent.call("finish", **self.parcel.where)
            self._enrol(plan)
        finally:
            self.uploads -= 1
            self._wake()

    def _wake(self) -> None:
        waiting, self.changed = self.changed, Event()
        waiting.set()


def _share(holder: HostPlan, credential: str) -> int | None:
    try:
        return int(holder.agent.call("share", credential=credential))
    except Failure as failure:
        holder.host.log(f"cannot pass files on: {failure}")
        return None


def _try(plan: HostPlan, parcel: Parcel, source: str, verb: str, **arguments: Any) -> None:
    """A source that fails is no fault, as long as there is another."""
    try:
        with progress(f"[{plan.host.name}] {parcel.item}") as report:
            size = plan.agent.call(verb, report=report, **parcel.where, **arguments)
    except LinkLost:
        raise
    except Failure as failure:
        plan.host.log(f"did not get {parcel.item} from {source}: {failure}")
    else:
        plan.received["internet" if verb == "download" else "hosts"] += size
