"""Judges what a model has said: against a check, or with nothing to go by but the text itself."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

# Any language model goes on with these, each with the word that nearly all come to.
SAMPLES = {"One, two, three,": "four", "Monday, Tuesday, Wednesday,": "thursday"}

# The keys by which a check says what a generated answer must be like.
EXPECTATIONS = ("contains", "matches", "json_schema", "calls")

_SPECIAL_TOKEN = re.compile(r"<\|?/?\w+\|?>|\[(?:UNK|PAD)\w*\]")
_STUTTER = re.compile(r"(.)\1{7,}")
_ENDS_IN_SIGNS = re.compile(r"(\W)\1{7,}$")
_LOOP = re.compile(r"(.{1,24}?)\1{7,}")
NOT_TEXT, ONE_SIGN, LOOPS = "holds bytes that are not text", "repeats one sign", "repeats itself"
EMPTY, _MIXED, _NO_LETTERS = "is empty", "mixes several scripts", "has hardly a letter"
# Japanese and Korean are written in several.
_ONE_SCRIPT = dict.fromkeys(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "HANGUL"), "CJK")


def quoted(text: str) -> str:
    return json.dumps(text if len(text) <= 200 else text[:200] + "...", ensure_ascii=False)


def texts_of(check: Mapping[str, Any], api: str = "") -> list[str]:
    """What to ask for a check. To a reranker the prompt is the query, which goes with each."""
    keys = ("near", "far") if api == "rerank" else ("prompt", "near", "far")
    return [check[key] for key in keys if check.get(key)]


def judge(check: Mapping[str, Any], replies: Sequence[str], api: str = "") -> tuple[str, bool]:
    """What to show of one replica's replies to `texts_of` the check, and whether they pass."""
    if check.get("contains"):
        return replies[0], check["contains"] in replies[0]
    if api == "rerank":
        near, far = map(json.loads, replies)
        shown = f"score {near:.4g} for {quoted(check['near'])}, {far:.4g} for "
        return shown + quoted(check["far"]), near > far
    own, near, far = map(json.loads, replies)
    to_near, to_far = cosine(own, near), cosine(own, far)
    shown = f"cosine {to_near:.3f} to {quoted(check['near'])}, {to_far:.3f} to "
    return shown + quoted(check["far"]), to_near > to_far


def complaint(check: Mapping[str, Any], shown: str, cause: str = "", unmet: str = "") -> str:
    prompt = quoted(check["prompt"])
    if check.get("model"):
        prompt += f" (model {quoted(check['model'])})"
    if unmet or "contains" in check:
        unmet = unmet or f"contain {quoted(check['contains'])}"
        fault = f"the answer to {prompt} should {unmet}, but is {quoted(shown)}."
        return f"{fault} {cause}".rstrip()
    return f"{prompt} should be nearer to the first, but has {shown}."


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    product = sum(a * b for a, b in zip(one, other))
    return product / (math.hypot(*one) * math.hypot(*other))


def garbling(replies: Sequence[str]) -> str | None:
    """What shows that these replies to SAMPLES are no language, if anything does.

    A sound model may stop at once on one prompt, so those signs count only in all replies.
    """
    for reply in replies:
        # A reply that has understood its prompt may well go on to translate.
        is_sensible = any(word in reply.lower() for word in SAMPLES.values())
        if (sign := _noise(reply)) and not (sign == _MIXED and is_sensible):
            return sign
    signs = list(map(_void, replies))
    return signs[0] if all(signs) else None


def flaw_in(reply: str) -> str | None:
    """What makes one reply no language. A sound model, given random words, may show any of them."""
    text = reply.strip()
    if len(text) >= 4 and len(set(text)) == 1 and text[0] != "\ufffd":
        return ONE_SIGN
    if sign := _noise(text) or _void(text):
        return sign
    visible = "".join(text.split())
    if _ENDS_IN_SIGNS.search(visible):
        return _NO_LETTERS
    return LOOPS if _is_mostly(_LOOP, visible) else None


def loops(replies: Sequence[str]) -> bool:
    """Whether each says one word over and over. A very small model may, and be as it should."""
    return all(_is_mostly(_LOOP, "".join(reply.split())) for reply in replies)


def known_words(replies: Sequence[str]) -> list[str]:
    return [word for word, reply in zip(SAMPLES.values(), replies) if word in reply.lower()]


def _noise(reply: str) -> str | None:
    # The token limit may cut the last character in two.
    visible = "".join(reply.split()).removesuffix("\ufffd")
    broken = sum(c == "\ufffd" or unicodedata.category(c) in ("Cc", "Co", "Cs") for c in visible)
    if broken >= max(2, len(visible) / 20):
        return NOT_TEXT
    letters = (c for c in unicodedata.normalize("NFKC", visible) if c.isalpha())
    names = {re.split("[ -]", unicodedata.name(letter, "LATIN"))[0] for letter in letters}
    scripts = {_ONE_SCRIPT.get(name, name) for name in names} - {"MODIFIER"}
    return _MIXED if len(scripts) >= 3 else None


def _void(reply: str) -> str | None:
    visible = "".join(_SPECIAL_TOKEN.sub("", reply).split())
    if not visible:
        return EMPTY
    if sum(map(str.isalnum, visible)) < len(visible) / 4:
        return _NO_LETTERS
    return "repeats one letter" if _is_mostly(_STUTTER, visible) else None


def _is_mostly(pattern: re.Pattern[str], text: str) -> bool:
    return sum(len(match[0]) for match in pattern.finditer(text)) >= 0.8 * len(text) > 0
