"""Reads a reply from /v1/embeddings or /v1/rerank, with the same interface as a Stream."""

from __future__ import annotations

import base64
import json
import math
from array import array
from typing import Any

from inferfleet.probe.llm.stream import error_text, is_refusal, token_count


class WholeReply:
    """A reply that is not streamed, and has no output tokens."""

    holds = ""
    output_tokens = hidden_tokens = 0
    estimated = False
    finish_reason = None
    reasoning = ending = ""

    def __init__(self, skims: bool = False) -> None:
        self.skims = skims
        # What it holds, as JSON, unless it skims.
        self.text = ""
        self.arrivals: list[float] = []
        self.input_tokens: int | None = None
        self.refused = False
        self._pieces: list[bytes] = []

    def feed(self, data: bytes, now: float) -> bool:
        """No piece counts as progress: the whole reply must come within the client's timeout."""
        self._pieces.append(data)
        self.arrivals = [now]
        return True

    def close(self, status: int, now: float) -> str | None:
        """Return why the reply is a failure, if it is one."""
        body = b"".join(self._pieces)
        if status != 200:
            self.refused = is_refusal(body)
            return f"HTTP {status}: {error_text(body)}".rstrip(": ")
        try:
            reply = json.loads(body)
            value, flaw = self._read(reply)
            counted = reply[0].get("meta_info") if isinstance(reply, list) else reply.get("usage")
            usage = counted or {}
            tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
            self.input_tokens = token_count(tokens or 0) or None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            return f"the reply holds no {self.holds}: {error_text(body)[:200]}"
        self.text = "" if self.skims or flaw else json.dumps(value)
        return flaw

    def _read(self, reply: Any) -> tuple[Any, str | None]:
        """What it holds, and what is wrong with that."""
        raise NotImplementedError


class Embedding(WholeReply):
    holds = "list of numbers"

    def _read(self, reply: Any) -> tuple[Any, str | None]:
        vector = reply["data"][0]["embedding"]
        if isinstance(vector, str):
            vector = array("f", base64.b64decode(vector, validate=True)).tolist()
        is_sound = 0 < math.hypot(*vector) < math.inf
        return vector, None if is_sound else "the embedding is empty, all zeros or not a number"


class Score(WholeReply):
    holds = "score"

    def _read(self, reply: Any) -> tuple[Any, str | None]:
        # SGLang answers with a bare list.
        is_list = isinstance(reply, list)
        score = reply[0]["score"] if is_list else reply["results"][0]["relevance_score"]
        return score, None if math.isfinite(score) else "the score is not a number"
