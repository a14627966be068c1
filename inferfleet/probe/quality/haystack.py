"""A long prompt with one fact hidden in it."""

from __future__ import annotations

from itertools import cycle, islice

# Common words, which nearly every tokenizer has as one token each.
_FILLER = (
    "The road goes past the old farm and down to the river.",
    "In the morning the market is full of people who buy bread.",
    "A small boat lies on the sand near the white house.",
    "The children walk home from school when the rain has stopped.",
    "Behind the hill the wind moves through the long grass.",
    "At night the last train leaves the town for the coast.",
    "The garden has a wall and a door that is always open.",
)
_TOKENS_EACH = 13
# For the chat template.
_SPARE_TOKENS = 48


def hide(fact: str, question: str, tokens: int) -> str:
    """A little shorter than `tokens`. The fact is near the start, far from the question."""
    room = tokens - _SPARE_TOKENS - len(fact + question) // 3
    sentences = list(islice(cycle(_FILLER), max(0, room // _TOKENS_EACH)))
    sentences.insert(len(sentences) // 10, fact)
    return f"{' '.join(sentences)}\n\n{question}"
