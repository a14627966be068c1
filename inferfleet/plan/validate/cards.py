"""Checks `replicas: fill`, `cards` and `card_share`."""

from collections import Counter
from collections.abc import Sequence

from inferfleet.accelerators import ACCELERATORS
from inferfleet.errors import SettingError
from inferfleet.fleet import FleetFile, Service
from inferfleet.plan.host.placement import all_cards, shares_of, uses_cards
from inferfleet.plan.release.spec import ReleaseSpec

# The rest is for the CUDA contexts.
_ROOMY_SHARES = 0.95


def crowding_warnings(file: FleetFile, specs: Sequence[ReleaseSpec]) -> list[str]:
    """For the services of one host."""
    sharing = [spec for spec in specs if (spec.service.card_share or 1) < 1]
    loads: Counter[int] = Counter()
    for spec in sharing:
        loads.update(shares_of(spec.cards, spec.service.card_share))
    full = {card for card, load in loads.items() if round(load, 6) > _ROOMY_SHARES}
    text = (
        "each engine takes some memory beyond its share, so the last to start on a full card may "
        f"fail. Keep the shares of a card to {_ROOMY_SHARES} in all."
    )
    crowded = [spec.name for spec in sharing if full & all_cards(spec.cards)]
    return file.warnings(crowded[-1], [(("card_share",), text)]) if crowded else []


def check_card_keys(service: Service, kind: str) -> None:
    keys = {"replicas": service.fills, "cards": service.cards, "card_share": service.card_share}
    for key in (key for key, is_set in keys.items() if is_set and not uses_cards(service, kind)):
        what = kind if kind == "cpu" else service.engine
        advice = "Write a number." if key == "replicas" else "Remove this key."
        raise SettingError(f"{what} has no cards. {advice}", key)
    if service.card_share and not ACCELERATORS[kind].can_share:
        raise SettingError(f"one process holds a {kind} card alone. Remove this key.", "card_share")
