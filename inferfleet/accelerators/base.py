"""What every kind of accelerator provides."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from inferfleet.accelerators.vendor import Vendor
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator
from inferfleet.fleet.schema.cards import card_name, gpu_of, is_instance

# The cards of one replica, by the numbers that select them.
Cards = tuple[int, ...]


@dataclass(frozen=True)
class Card:
    id: int
    name: str | None
    driver: str | None
    memory: int | None
    busy: bool
    capability: str | None = None
    # What selects it in place of its number, for a MIG instance.
    selector: str | None = None


def small_cards(cards: Sequence[Card]) -> set[int]:
    """Those with less than half the memory of the largest, such as a card for the display."""
    sizes = {card.id: card.memory for card in cards if card.memory and not is_instance(card.id)}
    return {card for card, size in sizes.items() if 2 * size < max(sizes.values())}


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
    # Each card, where a host has listed them, and the cause for each that has failed.
    found: tuple[Card, ...] = ()
    failed: tuple[tuple[int, str], ...] = ()

    def with_cards(self, cards: Sequence[Card]) -> Self:
        ids = tuple(card.id for card in cards)
        busy = tuple(card.id for card in cards if card.busy)
        hardware = replace(self, cards=len(ids), ids=ids, busy=busy, found=tuple(cards))
        return hardware.seen_from(set(ids) - small_cards(cards))

    def seen_from(self, cards: Collection[int]) -> Self:
        """With the model, the memory and the capability of these cards alone."""
        if not (own := [card for card in self.found if card.id in cards]):
            return self
        memory = min((card.memory for card in own if card.memory), default=self.memory)
        model = own[0].name or self.model
        return replace(self, model=model, memory=memory, capability=own[0].capability)

    def without(self, skipped: Collection[int]) -> Self:
        """A GPU that is skipped takes its MIG instances with it."""
        ids = tuple(card for card in self.ids if not {card, gpu_of(card)} & {*skipped})
        if self.ids and not ids:
            raise SettingError("skip_cards leaves the host no card. Set out for it instead.")
        found = tuple(card for card in self.found if card.id in ids)
        return replace(self, cards=len(ids), ids=ids, found=found).seen_from(
            set(ids) - small_cards(found)
        )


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
    # Whether several processes can use one card at once.
    can_share: bool = False

    @property
    def has_cards(self) -> bool:
        return bool(self.query)


def listed(cards: Iterable[int]) -> str:
    return ",".join(map(card_name, cards))
