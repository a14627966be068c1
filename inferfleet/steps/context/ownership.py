"""Keeps a run off other fleets' services, and records what a fleet has adopted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from inferfleet.errors import Problem
from inferfleet.plan.host.ownership import describe
from inferfleet.plan.host.survey import ObservedGateway
from inferfleet.probe.layout import BATCH_SUFFIX, TUNE_SUFFIX

if TYPE_CHECKING:
    from inferfleet.steps.context.run import HostPlan


@dataclass(frozen=True)
class Owned:
    """What the survey has found on one host that belongs to this fleet."""

    plan: "HostPlan"

    @property
    def services(self) -> list[str]:
        plan, rule = self.plan, self.plan.run.ownership
        seen = plan.seen.services.items()
        return [name for name, one in seen if rule.owns(plan.host.name, name, one)]

    @property
    def gateways(self) -> list[str]:
        plan, rule = self.plan, self.plan.run.ownership
        seen = plan.seen.gateways.items()
        return [name for name, one in seen if rule.owns_gateway(plan.host.name, name, one)]

    def other_owner(self, name: str) -> str | None:
        """Of a service that is another fleet's."""
        return None if name in self.services else self.plan.seen.service(name).fleet

    def other_gateway_owner(self, name: str) -> str | None:
        return None if name in self.gateways else self._gateway_owner(name)

    def barring_owner(self, name: str) -> str | None:
        """The other owner, unless neither fleet has a name."""
        owner = self.other_owner(name)
        return None if not owner or self.plan.run.ownership.may_replace(owner) else owner

    def clashes(self, goal: str | None) -> Iterator[Problem]:
        """What a run with this goal would act on, and another fleet has."""
        plan = self.plan
        for name, service in plan.services.items():
            if goal == "run a batch":
                used = [name + BATCH_SUFFIX] if service.batch else []
            elif goal == "tune":
                used = [name, name + TUNE_SUFFIX] if service.tune else []
            else:
                used = [name]
            for one in used:
                if owner := self.barring_owner(one):
                    yield self._clash(name, f'"{one}" on this host', owner)
        for name in plan.gateways if goal not in ("run a batch", "tune") else ():
            if owner := self.other_gateway_owner(name):
                yield self._clash(name, f'the gateway of "{name}" on this host', owner)

    def lookalike(self, name: str, release: str) -> Iterator[Problem]:
        """A service from another path is adopted only if it runs the very release that we want."""
        seen = self.plan.seen.service(name)
        is_doubtful = self.plan.run.ownership.only_looks_ours(seen.fleet)
        if seen.fleet and is_doubtful and seen.current != release:
            yield self._clash(name, f'"{name}" on this host', seen.fleet)

    def warn_of_replacing(self, name: str, verb: str) -> None:
        run, owner = self.plan.run, self.plan.seen.service(name).fleet
        if owner and owner != run.origin and run.ownership.may_replace(owner):
            text = f"This {verb} {name}, which was deployed from another path: {owner}."
            run.warn([f"{text} To keep fleets apart, give each fleet file a name."])

    @property
    def adoptions(self) -> tuple[list[str], list[str]]:
        """The services and gateways whose hosts do not yet know them by the fleet's name."""
        name, service = self.plan.run.file.fleet.name, self.plan.seen.service
        settled = (name, None)
        services = [one for one in self.services if service(one).fleet not in settled]
        gateways = [one for one in self.gateways if self._gateway_owner(one) not in settled]
        return (services, gateways) if name else ([], [])

    def claim(self) -> None:
        """With the lock newly taken, and before any other change."""
        plan, suffixes = self.plan, ("", BATCH_SUFFIX, TUNE_SUFFIX)
        names = [*self.services, *(name + end for name in plan.services for end in suffixes)]
        plan.agent.call(
            "require_owners",
            fleet=plan.run.origin,
            services={name: plan.seen.service(name).fleet for name in names},
            gateways={name: self._gateway_owner(name) for name in (*self.gateways, *plan.gateways)},
        )
        services, gateways = self.adoptions
        if services or gateways:
            plan.agent.call("adopt", fleet=plan.run.origin, services=services, gateways=gateways)

    def _gateway_owner(self, name: str) -> str | None:
        record = self.plan.seen.gateways.get(name, ObservedGateway()).record
        return record.fleet if record else None

    def _clash(self, service: str, subject: str, owner: str) -> Problem:
        run = self.plan.run
        cause = f"{subject} belongs to {describe(owner)}."
        cause = run.file.document.message(("services", service), cause)
        return Problem("owner", cause, run.ownership.advice(owner))
