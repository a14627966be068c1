"""Gets an artifact to each host from the cheapest source: the internet, a peer, the controller.

The controller sends one copy. Each host that has the artifact then serves one other at a time,
so the number of copies doubles with each round. A source that is kept busy takes on a second host.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate

from gevent.event import Event

from inferfleet.agent.storage import peers, store
from inferfleet.agent.storage.store import download
from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.plan.software.wheels import is_built
from inferfleet.probe.layout import Layout
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.install.transfer import Artifact, upload
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.typed import P
from inferfleet.steps.ssh import address_of

# After so many hosts have failed to serve it, a host turns to the controller.
MAX_REFUSALS = 2
# After so long without a free source, a host shares one.
PATIENCE_SECONDS = 10
# A second copy from the controller would only halve the speed of the first, unless that crawls.
CRAWL_BYTES_PER_SECOND = 10**6


def deliver(plan: HostPlan, service: str, artifact: Artifact) -> None:
    """`service` is the one that needs it, by which pruning knows whose it is."""
    # The URL of a wheel that the controller has built gives only its source.
    entries = [one | {"url": None} if is_built(one.get("url")) else one for one in artifact.entries]
    missing = plan.agent.remote(store.begin)(**artifact.where, service=service, entries=entries)
    if missing is None:
        return
    distribution = plan.run.call_once(_Distribution.among, plan, artifact, key=artifact)
    if any(entry.get("url") for entry in entries if entry["name"] in missing):
        size = _try(plan, artifact, "the internet", download, artifact.headers)
        plan.received["internet"] += size
    distribution.complete(plan)


@dataclass(eq=False)
class _Distribution:
    artifact: Artifact
    # The hosts that have it, and to how many each is sending it now.
    holders: list[HostPlan]
    sending: Counter[HostPlan] = field(default_factory=Counter)
    # The hosts that the controller is sending it to, each with its count of bytes at the start.
    uploads: dict[HostPlan, int] = field(default_factory=dict)
    changed: Event = field(default_factory=Event)

    @classmethod
    def among(cls, plan: HostPlan, artifact: Artifact) -> "_Distribution":
        others = (one for one in plan.run.plans.values() if one.host.name != LOCAL)
        holders = [one for one in others if artifact.item in one.seen.stores[artifact.store]]
        return cls(artifact, holders)

    def complete(self, plan: HostPlan) -> None:
        refused: set[HostPlan] = set()
        while plan.agent.remote(store.finish)(**self.artifact.where):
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
        is_impatient = crawls = False
        while plan.host.name != LOCAL and len(refused) < MAX_REFUSALS:
            able = [one for one in self.holders if one not in refused and not one.may_reboot]
            if free := [holder for holder in able if self.sending[holder] <= is_impatient]:
                return free[-1]
            if not able and len(self.uploads) <= crawls:
                break
            sent = self._uploaded()
            is_impatient = not self.changed.wait(PATIENCE_SECONDS)
            # Before its first byte, the controller may still be downloading the artifact.
            speed = (self._uploaded() - sent) / PATIENCE_SECONDS
            crawls = is_impatient and sent > 0 and speed < CRAWL_BYTES_PER_SECOND
        return None

    def _uploaded(self) -> int:
        return sum(plan.received["controller"] - start for plan, start in self.uploads.items())

    def _pull(self, plan: HostPlan, holder: HostPlan) -> None:
        run, name = plan.run, holder.host.name
        self.sending[holder] += 1
        try:
            credential = run.call_once(_new_credential)
            if port := run.call_once(_share, holder, credential):
                address = address_of(name)
                size = _try(plan, self.artifact, name, peers.pull, address, port, credential)
                plan.received["hosts"] += size
        finally:
            self.sending[holder] -= 1
            self._wake()

    def _upload(self, plan: HostPlan) -> None:
        self.uploads[plan] = plan.received["controller"]
        try:
            upload(plan, self.artifact)
            plan.agent.remote(store.finish)(**self.artifact.where)
            self._enrol(plan)
        finally:
            del self.uploads[plan]
            self._wake()

    def _wake(self) -> None:
        waiting, self.changed = self.changed, Event()
        waiting.set()


def _new_credential() -> str:
    # Imported here so that a run with nothing to pass on does not pay for X.509.
    from inferfleet.steps.install.peer_tls import new_credential

    return new_credential()


def _share(holder: HostPlan, credential: str) -> int | None:
    try:
        return int(holder.agent.remote(peers.share)(credential=credential))
    except Failure as failure:
        holder.host.log(f"cannot pass files on: {failure}")
        return None


def _try(
    plan: HostPlan,
    artifact: Artifact,
    source: str,
    get: Callable[Concatenate[Layout, str, str, P], int],
    *arguments: P.args,
    **keywords: P.kwargs,
) -> int:
    """Returns the bytes received. A source that fails is no fault, as long as there is another."""
    try:
        with plan.progress(artifact.item) as report:
            fetch = plan.agent.remote(get, report)
            return fetch(artifact.store, artifact.item, *arguments, **keywords)
    except ConnectionLost:
        raise
    except Failure as failure:
        plan.host.log(f"did not get {artifact.item} from {source}: {failure}")
        return 0
