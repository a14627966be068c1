"""What a load asks: random words of a set length, or the user's own prompts."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Optional, Union

if TYPE_CHECKING:
    from inferfleet.probe.llm.client import Client, Dialect, Prompt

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
_TAG_WORDS = 4
_FITTING_TRIES = 2

Messages = list[dict[str, Any]]
# A text or a chat's history, and the length of its reply where the file tells it.
Sample = tuple[Union[str, Messages], Optional[int]]


def as_text(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(one["content"] for one in prompt)


def synthetic_prompt(tokens: int, chance: random.Random) -> str:
    """Random from the first word on, so that no prefix cache has seen it."""
    return "".join(chance.choices(TOKENS, k=tokens))


def prompt_for(dialect: Dialect, tokens: int, chance: random.Random) -> Prompt:
    if dialect.prompts == "words" or dialect.chat:
        return synthetic_prompt(tokens, chance)
    ids = chance.choices(_IDS, k=tokens)
    return ids if dialect.prompts == "ids" else ", ".join(map(str, ids))


@dataclass(frozen=True)
class Script:
    """The prompts of one load, and the length of each reply."""

    words: int
    output_tokens: int
    # The user's own prompts.
    samples: Sequence[Sample] = ()
    # For a warm-up: request n is n of so many steps long, so that it has every shape.
    steps: int = 0
    # Never fixed: a second load on a live server would replay the first into its cache.
    seed: int = field(default_factory=lambda: random.SystemRandom().getrandbits(64))

    def anew(self) -> Script:
        return replace(self, seed=random.SystemRandom().getrandbits(64))

    def line(self, dialect: Dialect, number: int) -> tuple[Prompt, int]:
        if not self.samples:
            chance = random.Random(self.seed + number)
            prompt = prompt_for(dialect, self._part(self.words, number), chance)
            return prompt, self._part(self.output_tokens, number)
        passes, index = divmod(number, len(self.samples))
        own, tokens = self.samples[index]
        # One tag for each pass: no prompt is replayed, and a shared beginning stays shared.
        tag = synthetic_prompt(_TAG_WORDS, random.Random(self.seed + passes))
        longest = self._part(min(tokens or self.output_tokens, self.output_tokens), number)
        if isinstance(own, str) or not dialect.chat:
            return f"{tag}\n{as_text(own)}", longest
        return [{**own[0], "content": f"{tag}\n{own[0]['content']}"}, *own[1:]], longest

    def _part(self, whole: int, number: int) -> int:
        if not self.steps:
            return whole
        return max(min(whole, 2), whole * (number % self.steps + 1) // self.steps)


async def fitted(script: Script, client: Client, tokens: int, seen: float | None) -> Script:
    """With so many words that the server counts `tokens`, its template's included.

    `seen` is what it has counted for the script as it is.
    """
    if (
        not seen
        or script.samples
        or (client.dialect.prompts != "words" and not client.dialect.chat)
    ):
        return script
    tried = {script.words: seen}
    words, per_word = script.words, 1.0
    for _ in range(_FITTING_TRIES):
        step = round((tokens - tried[words]) / per_word)
        other = max(1, words // 4, min(words + step, tokens))
        if other in tried:
            break
        prompt, _ = replace(script.anew(), words=other).line(client.dialect, 0)
        counted = (await client.generate(prompt, min(script.output_tokens, 2))).input_tokens
        if not counted:
            break
        per_word = (counted - tried[words]) / (other - words)
        tried[other], words = counted, other
        if per_word <= 0:
            break
    return replace(script, words=min(tried, key=lambda words: abs(tried[words] - tokens)))
