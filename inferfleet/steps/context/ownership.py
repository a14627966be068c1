"""Keeps a run off other fleets' services, and records what a fleet has adopted."""

from collections.abc import Iterator
from dataclasses import dataclass

from inferfleet.agent.service import ownership
from inferfleet.errors import Problem
from inferfleet.plan.host.ownership import Ownership, describe
from inferfleet.plan.host.survey import ObservedGateway, Survey
from inferfleet.probe.layout import BATCH_SUFFIX, TUNE_SUFFIX
from inferfleet.steps.context.agent_client import Agent
from inferfleet.steps.context.config import RunConfig


@dataclass(frozen=True)
class Owned:
    """What the survey has found on one host that belongs to this fleet."""

    config: RunConfig
    rule: Ownership
    host: str
    seen: Survey

    @property
    def services(self) -> list[str]:
        seen = self.seen.services.items()
        return [name for name, one in seen if self.rule.owns(self.host, name, one)]

    @property
    def gateways(self) -> list[str]:
        seen = self.seen.gateways.items()
        return [name for name, one in seen if self.rule.owns_gateway(self.host, name, one)]

    @property
    def chosen_gateways(self) -> list[str]:
        """Those that a run may stop or remove. --service leaves a shared one to the others."""
        config, seen = self.config, self.seen.gateways
        own = (
            name for name in self.gateways if not (config.chosen_services and seen[name].is_shared)
        )
        return list(filter(config.selects, own))

    def other_owner(self, name: str) -> str | None:
        """Of a service that is another fleet's."""
        return None if name in self.services else self.seen.service(name).fleet

    def other_gateway_owner(self, name: str) -> str | None:
        return None if name in self.gateways else self._gateway_owner(name)

    def barring_owner(self, name: str) -> str | None:
        """The other owner, unless neither fleet has a name."""
        owner = self.other_owner(name)
        return None if not owner or self.rule.may_replace(owner) else owner

    def clashes(self, goal: str | None) -> Iterator[Problem]:
        """What a run with this goal would act on, and another fleet has."""
        fleet = self.config.file.fleet
        for name, service in fleet.services_on(self.host).items():
            if not self.config.selects(name):
                continue
            if goal == "run a batch":
                used = [name + BATCH_SUFFIX] if service.batch else []
            elif goal == "tune":
                used = [name, name + TUNE_SUFFIX] if service.tune else []
            else:
                used = [name]
            for one in used:
                if owner := self.barring_owner(one):
                    yield self._clash(name, f'"{one}" on this host', owner)
        if goal in ("run a batch", "tune"):
            return
        for name in filter(self.config.selects_gateway, fleet.gateways_on(self.host)):
            if owner := self.other_gateway_owner(name):
                yield self._clash(name, f'the gateway of "{name}" on this host', owner)

    def lookalike(self, name: str, release: str) -> Iterator[Problem]:
        """A service from another path is adopted only if it runs the very release that we want."""
        seen = self.seen.service(name)
        is_uncertain = self.rule.only_looks_ours(seen.fleet)
        if seen.fleet and is_uncertain and seen.current != release:
            yield self._clash(name, f'"{name}" on this host', seen.fleet)

    def replacing_warnings(self, name: str, verb: str) -> Iterator[str]:
        owner = self.seen.service(name).fleet
        if owner and owner != self.config.origin and self.rule.may_replace(owner):
            text = f"This {verb} {name}, which was deployed from another path: {owner}."
            yield f"{text} To keep fleets apart, give each fleet file a name."

    @property
    def adoptions(self) -> tuple[list[str], list[str]]:
        """The services and gateways whose hosts do not yet know them by the fleet's name."""
        name, service = self.config.file.fleet.name, self.seen.service
        settled = (name, None)
        services = [one for one in self.services if service(one).fleet not in settled]
        gateways = [one for one in self.gateways if self._gateway_owner(one) not in settled]
        return (services, gateways) if name else ([], [])

    def claim(self, agent: Agent) -> None:
        """With the lock newly taken, and before any other change."""
        fleet, origin = self.config.file.fleet, self.config.origin
        suffixes = ("", BATCH_SUFFIX, TUNE_SUFFIX)
        wanted = [name + end for name in fleet.services_on(self.host) for end in suffixes]
        owners = {name: self.seen.service(name).fleet for name in (*self.services, *wanted)}
        gateway_names = (*self.gateways, *fleet.gateways_on(self.host))
        gateway_owners = {name: self._gateway_owner(name) for name in gateway_names}
        agent.remote(ownership.require_owners)(origin, owners, gateway_owners)
        services, gateways = self.adoptions
        if services or gateways:
            agent.remote(ownership.adopt)(origin, services, gateways)

    def _gateway_owner(self, name: str) -> str | None:
        record = self.seen.gateways.get(name, ObservedGateway()).record
        return record.fleet if record else None

    def _clash(self, service: str, subject: str, owner: str) -> Problem:
        cause = f"{subject} belongs to {describe(owner)}."
        file = self.config.file
        section = "services" if service in file.fleet.services else "gateways"
        cause = file.document.message((section, service), cause)
        return Problem("owner", cause, self.rule.advice(owner))
