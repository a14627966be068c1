"""Cards as a fleet file names them: 3, 0-3, or 0:1 for MIG instance 1 of GPU 0."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from inferfleet.fleet.schema.values import one_or_many
from inferfleet.probe.devices.cards import FIRST_INSTANCE
from inferfleet.probe.devices.cards import gpu_of as gpu_of


def instance_id(gpu: int, instance: int) -> int:
    return FIRST_INSTANCE + 10 * gpu + instance


def is_instance(card: int) -> bool:
    return card >= FIRST_INSTANCE


def card_name(card: int) -> str:
    return f"{gpu_of(card)}:{card % 10}" if is_instance(card) else str(card)


def _cards(value: Any) -> list[int]:
    cards: list[int] = []
    for word in (word.strip() for text in one_or_many(value) for word in str(text).split(",")):
        span = re.fullmatch(r"([0-9]{1,2})(?:-([0-9]{1,2}))?", word)
        if span and (some := range(int(span[1]), int(span[2] or span[1]) + 1)):
            cards += some
        elif instance := re.fullmatch(r"([0-9]{1,2}):([0-9])", word):
            cards.append(instance_id(int(instance[1]), int(instance[2])))
        else:
            raise ValueError(
                f'"{word[:60]}" is not a card. Write a number such as 3, a range such as 0-3, '
                "or a MIG instance such as 0:1."
            )
    return sorted(set(cards))


CardList = Annotated[list[int], BeforeValidator(_cards)]
