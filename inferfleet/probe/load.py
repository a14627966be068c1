"""A closed loop: a fixed number of requests in flight, each with a prompt of its own."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inferfleet.probe.client import Client, Dialect, Prompt, Record

# Common words, which tokenizers for English text keep whole: a word is a token.
_WORDS = (
    "about after again air also always animal answer around back because before begin best big "
    "black book both boy call car carry change child city close come country cut day different "
    "door down each early earth end enough even every example eye face family far fast father "
    "feel field find fire first fish follow food form found four friend give good great green "
    "group grow hand hard head hear help high home house idea keep kind know land large last "
    "late learn leave letter life light line list little live long look make man many mean "
    "mother move music name near need never new next night number often old open order page "
    "paper part people picture place plant play point question read real right river road room "
    "run school sea second see show side small song sound start state story study sun table "
    "take tell thing think time tree turn under voice walk water white word work world year"
)
# The first word of a prompt gets its space too: without one, some are two tokens.
TOKENS = [f" {word}" for word in _WORDS.split()]
# Above the special tokens at the start of a vocabulary, and within the smallest.
_IDS = range(1000, 10000)


@dataclass(frozen=True)
class Load:
    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int


def synthetic_prompt(tokens: int, chance: random.Random) -> str:
    """Random from the first word on, so that no prefix cache has seen it."""
    return "".join(chance.choices(TOKENS, k=tokens))


def prompt_for(dialect: Dialect, tokens: int, chance: random.Random) -> Prompt:
    if dialect.prompts == "words" or dialect.chat:
        return synthetic_prompt(tokens, chance)
    ids = chance.choices(_IDS, k=tokens)
    return ids if dialect.prompts == "ids" else ", ".join(map(str, ids))


async def run_load(
    client: Client, load: Load, on_record: Callable[[], None], **fields: Any
) -> list[Record]:
    """Return one record for every request, failures included, in the order they started."""
    records: list[Record] = []
    turns = iter(range(load.requests))
    # Never seeded: a second run on a live server would replay the first into its cache.
    chance = random.Random()

    async def keep_one_in_flight() -> None:
        for _ in turns:
            prompt = prompt_for(client.dialect, load.input_tokens, chance)
            records.append(await client.generate(prompt, load.output_tokens, **fields))
            on_record()

    await asyncio.gather(*(keep_one_in_flight() for _ in range(load.concurrency)))
    return sorted(records, key=lambda record: record.start)
