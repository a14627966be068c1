"""What a run has been asked to do: its fleet file, its hosts and its command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from inferfleet.fleet import FleetFile
from inferfleet.fleet.access import Access
from inferfleet.plan.templates import Templates
from inferfleet.probe.commands import ask
from inferfleet.probe.layout import BATCH_SUFFIX, TUNE_SUFFIX
from inferfleet.results.storage.folder import new_run_id
from inferfleet.results.terminal.grouping import FEW_HOSTS


@dataclass(eq=False)
class RunConfig:
    file: FleetFile
    # pyinfra's command line, by the names of its options.
    options: dict[str, Any]
    # The hosts that --limit leaves, in the fleet file's order.
    hosts: list[str]
    id: str = field(default_factory=new_run_id)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    access: dict[str, Access] = field(default_factory=dict, kw_only=True)
    # Those that --limit would leave, and that the fleet file has as out, each with the reason.
    out: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def dry(self) -> bool:
        return any(self.options[name] for name in ("dry", "debug_facts", "debug_operations"))

    @property
    def will_prompt(self) -> bool:
        never_asks = self.options["operations"][0] in ("debug-inventory", "exec", "fact")
        return not (self.options["yes"] or self.dry or never_asks)

    @property
    def previews(self) -> bool:
        """Whether it says what it will change, before it does."""
        return self.dry or self.will_prompt

    @property
    def is_crowded(self) -> bool:
        """Whether equal hosts are shown as one."""
        return len(self.hosts) > FEW_HOSTS and not self.options["verbosity"]

    @property
    def origin(self) -> str:
        """Tells this fleet's services from others on a host. Many files are named fleet.yaml."""
        return self.file.fleet.name or str(self.file.path.resolve())

    @cached_property
    def templates(self) -> Templates:
        return Templates.of(self.file.path)

    @property
    def data(self) -> dict[str, str]:
        """What --data has set."""
        return data_of(self.options)

    @cached_property
    def chosen_services(self) -> list[str]:
        """Empty for all."""
        return services_of(self.options)

    def selects(self, name: str) -> bool:
        """Whether --service leaves this service, or the one whose batch or trial it is."""
        names = {name, name.removesuffix(BATCH_SUFFIX), name.removesuffix(TUNE_SUFFIX)}
        return not self.chosen_services or not names.isdisjoint(self.chosen_services)

    def selects_gateway(self, name: str) -> bool:
        """Whether --service leaves one of its services."""
        return any(map(self.selects, self.file.fleet.services_behind(name)))

    def is_set(self, switch: str) -> bool:
        return self.data.get(switch, "").lower() in ("true", "yes", "1")

    @cached_property
    def provenance(self) -> dict[str, str | None]:
        """For the hosts' history."""
        return {"commit": git_commit(self.file.path.parent), "message": self.data.get("message")}

    def asks_for(self, report: str) -> str | None:
        """The form, "table" or "json", that --data has named for a report."""
        return chosen if (chosen := self.data.get(report)) in ("table", "json") else None


def data_of(options: Mapping[str, Any]) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in options["data"] or ())


def services_of(options: Mapping[str, Any]) -> list[str]:
    return data_of(options).get("service", "").replace(",", " ").split()


def git_commit(folder: Path) -> str | None:
    """It ends in -dirty if a tracked file has been edited since. None outside a repository."""
    outcome = ask(
        ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"], cwd=folder
    )
    return str(outcome["output"]).strip() if outcome["status"] == 0 else None
