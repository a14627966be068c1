"""Reads a reply from /v1/embeddings, with the same face as a Stream."""

from __future__ import annotations

import json
import math

from inferfleet.probe.stream import error_text


class Embedding:
    output_tokens = 0
    estimated = False
    finish_reason = None
    reasoning = ""

    def __init__(self) -> None:
        # The vector, as JSON.
        self.text = ""
        self.arrivals: list[float] = []
        self.input_tokens: int | None = None
        self._pieces: list[bytes] = []

    def feed(self, data: bytes, now: float) -> None:
        self._pieces.append(data)
        self.arrivals = [now]

    def close(self, status: int, now: float) -> str | None:
        """Return why the reply is a failure, if it is one."""
        body = b"".join(self._pieces)
        if status != 200:
            return f"HTTP {status}: {error_text(body)}".rstrip(": ")
        try:
            reply = json.loads(body)
            vector = reply["data"][0]["embedding"]
            length = math.hypot(*vector)
            self.input_tokens = int((reply.get("usage") or {}).get("prompt_tokens") or 0) or None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return f"the reply holds no list of numbers: {error_text(body)[:200]}"
        if not 0 < length < math.inf:
            return "the embedding is empty, all zeros or not a number"
        self.text = json.dumps(vector)
        return None
