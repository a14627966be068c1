"""The state and the results of one service on one host."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferfleet.probe.records import Manifest, Proof

# A benchmark keeps this among its warnings, and a verdict does not say it twice.
UNDER_OTHER_TRAFFIC = "it was measured under other traffic, so its figures are no baseline."


@dataclass
class ServiceResult:
    host: str
    service: str
    state: str = "unreachable"
    release: str | None = None
    previous: str | None = None
    # The release that this run started and then reverted, and the gate that it failed here.
    tried: str | None = None
    gate: str | None = None
    # The release's description of itself: engine, runtime, model and ports.
    manifest: Manifest = field(default_factory=Manifest)
    packages: list[str] = field(default_factory=list)
    # What the gates found, in this run or in the one that verified the release.
    proof: Proof = field(default_factory=Proof)
    # The run's folder that holds this service's results.
    results: Path | None = None
    # Seconds for which this run kept it from requests: "until_ready" and "until_proved".
    out_of_service: dict[str, float] = field(default_factory=dict)

    @property
    def figures(self) -> dict[str, Any]:
        return dict(self.proof.get("benchmark", {}))

    @property
    def is_measured(self) -> bool:
        """A bench that was cut short may have a part of its sweep, and nothing more."""
        return "completed" in self.figures or "output_throughput" in self.figures
