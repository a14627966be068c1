"""What `tune` has tried, and what it makes of that."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.table import Column
from rich.text import Text

from inferfleet.plan.workloads.tuning import Candidate
from inferfleet.results.analysis.changes import BETTER, Change, changes
from inferfleet.results.analysis.cost import cost_per_million, priced_tokens
from inferfleet.results.analysis.figures import merit
from inferfleet.results.analysis.verdicts import amount
from inferfleet.results.storage.reader import Measured
from inferfleet.results.terminal.table import new_table, one_line

# A gain beyond noise is worth a change of settings from this on.
WORTHWHILE = 0.02

_DROPPED = {
    "fit": "does not fit",
    "start": "does not start",
    "output": "answers wrongly",
    "checks": "answers wrongly",
    "requests": "fails under load",
    "latency": "too slow",
    "rate": "finds no rate",
}


@dataclass
class Trial:
    candidate: Candidate
    host: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    # Where it was dropped, and why.
    gate: str | None = None
    reason: str = ""
    folder: Path | None = None

    def drop(self, gate: str, reason: str) -> Self:
        self.figures, self.gate, self.reason = {}, gate, reason
        return self

    @property
    def outcome(self) -> str:
        if self.gate:
            cause = self.reason.partition("From its log:")[0]
            return f"{_DROPPED.get(self.gate, self.gate)}: {one_line(cause)}"
        unit = "requests/s" if self.figures.get("scenario") == "server" else "tokens/s"
        if "unmeasured" in self.figures:
            unit += " (its time per output token was not measured)"
        if (cost := cost_per_million(hosts := [Measured("", self.figures)])) is not None:
            unit += f" (a million {priced_tokens(hosts)} cost {amount(cost)})"
        return amount(merit(self.figures), unit)


@dataclass
class Tuning:
    service: str
    trials: list[Trial] = field(default_factory=list)
    # The current settings and the winner, measured again on one host.
    confirmation: tuple[Trial, Trial] | None = None

    def gain(self, trial: Trial) -> float | None:
        """Over the current settings on the same host."""
        for other in self.trials:
            if other.host == trial.host and not other.candidate.settings and other.figures:
                return merit(trial.figures) / merit(other.figures) - 1 if trial.figures else None
        return None

    def ranking(self) -> list[Trial]:
        """The candidates that have passed, the best first."""
        passed = [trial for trial in self.trials if trial.figures and trial.candidate.settings]
        if any(self.gain(trial) is None for trial in passed):
            return sorted(passed, key=lambda trial: -merit(trial.figures))
        return sorted(passed, key=lambda trial: -(self.gain(trial) or 0))

    @property
    def change(self) -> Change | None:
        if not (self.confirmation and all(trial.figures for trial in self.confirmation)):
            return None
        before, after = ([Measured("", trial.figures)] for trial in self.confirmation)
        return changes(before, after, WORTHWHILE)[0]

    @property
    def winner(self) -> Candidate | None:
        if not self.confirmation or (self.change and self.change.verdict != BETTER):
            return None
        return self.confirmation[1].candidate

    @property
    def conclusion(self) -> str:
        if not self.confirmation:
            return "No candidate was confirmed."
        current, best = self.confirmation
        said = f"Measured again on {best.host}, {best.candidate} gives {best.outcome}"
        if not (change := self.change):
            return f"{said}, and with the current settings it {current.outcome}"
        low, high = change.bounds or (0, 0)
        said += f", against {current.outcome} now: {change.share:+.1%}"
        said += f" (noise allows {low - 1:+.1%} to {high - 1:+.1%})."
        return said if self.winner else f"{said} That is no clear gain: keep the current settings."

    def rows(self) -> list[list[str]]:
        ranked = self.ranking()
        rest = sorted((one for one in self.trials if one not in ranked), key=lambda t: bool(t.gate))
        gains = ((trial, trial.candidate.settings and self.gain(trial)) for trial in ranked + rest)
        return [
            [str(one.candidate), one.host or "-", f"{gain:+.1%}" if gain else "-", one.outcome]
            for one, gain in gains
        ]

    def as_json(self) -> dict[str, Any]:
        def shown(trial: Trial) -> dict[str, Any]:
            settings = {".".join(keys): value for keys, value in trial.candidate.settings.items()}
            facts: dict[str, Any] = {
                "host": trial.host,
                "dropped": trial.gate,
                "reason": trial.reason or None,
            }
            folder = trial.folder and "/".join(trial.folder.parts[-3:])
            facts["cost_per_million_tokens"] = cost_per_million([Measured("", trial.figures)])
            return {"settings": settings, **facts, "folder": folder, "figures": trial.figures}

        return {
            "service": self.service,
            "conclusion": self.conclusion,
            "lines": self.winner.lines() if self.winner else [],
            "change": self.change and asdict(self.change),
            "table": self.rows(),
            "trials": list(map(shown, self.trials)),
            "confirmation": list(map(shown, self.confirmation or ())),
        }


def print_tuning(console: Console, tuning: Tuning) -> None:
    gain = Column("gain", justify="right", no_wrap=True)
    table = new_table(Column(tuning.service, overflow="fold"), Column("host"), gain, Column(""))
    for row in tuning.rows():
        table.add_row(*(Text(one_line(cell, most=300)) for cell in row))
    console.print("", table, "")
    console.print(one_line(tuning.conclusion, most=1000), soft_wrap=True)
    if tuning.winner:
        console.print(f"\nSet these in services.{tuning.service}, beside what is there:\n")
        console.print("".join(f"    {line}\n" for line in tuning.winner.lines()), soft_wrap=True)
