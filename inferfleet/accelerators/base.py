"""What every kind of accelerator provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferfleet.accelerators.vendor import Vendor
from inferfleet.fleet import Accelerator

# The cards of one replica, by the numbers that select them.
Cards = tuple[int, ...]


@dataclass(frozen=True)
class Hardware:
    """One host's accelerators: what the fleet file says, filled in from the survey."""

    kind: str
    model: str | None = None
    # How many; 0 when there are none, or when neither the file nor a host has said.
    cards: int = 0
    driver: str | None = None
    # The bytes of the smallest card, or of the host when it has none.
    memory: int | None = None
    # The numbers that select the cards, and those of cards that some process is using.
    ids: Cards = ()
    busy: Cards = ()
    # CUDA's compute capability.
    capability: str | None = None
    # Whether the card has no memory of its own, so that `memory` is all that the host has.
    shares_memory: bool = False


@dataclass(frozen=True)
class AcceleratorKind:
    # Takes the survey's `machine` section, empty when no host was asked. Raises SettingError.
    hardware: Callable[[Accelerator, Mapping[str, Any]], Hardware]
    # Lists a host's cards; `machine["cards"]` holds its outcome. Empty for a kind without cards.
    query: tuple[str, ...] = ()
    # Finds a group of so many cards among free ones.
    choose: Callable[[Sequence[int], int], Cards | None] = lambda free, size: ()
    # The sizes that such a group can have; empty for any.
    group_sizes: tuple[int, ...] = ()
    # The variables that show a process these cards alone.
    select: Callable[[Cards], dict[str, str]] = lambda cards: {}
    # Every variable by which an engine would pick other cards.
    card_variables: tuple[str, ...] = ()
    # A glob of the vendor's shell files that a login would read, and a service would not.
    profiles: str | None = None
    vendor: Vendor | None = None
    # The arguments of probe/devices/cards.py's CardMeter, for telemetry.
    meter: Mapping[str, Any] | None = None
    # The fleet file's name for a card that the vendor's tool or the PCI bus calls so.
    model_of: Callable[[str], str | None] = lambda name: None
    # By a card's name: what else than a program can make it seem busy, and what to do about that.
    busy_advice: Callable[[str], str] = lambda name: ""

    @property
    def has_cards(self) -> bool:
        return bool(self.query)


def listed(cards: Sequence[int]) -> str:
    return ",".join(map(str, cards))
