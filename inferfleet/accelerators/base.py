"""What every kind of accelerator provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inferfleet.fleet import Accelerator


@dataclass(frozen=True)
class Hardware:
    """One host's accelerators: what the fleet file says, filled in from the survey."""

    kind: str
    model: str | None = None
    cards: int = 0
    driver: str | None = None


@dataclass(frozen=True)
class AcceleratorKind:
    # Takes the survey's `machine` section, empty when no host was asked. Raises SettingError.
    hardware: Callable[[Accelerator, Mapping[str, Any]], Hardware]
