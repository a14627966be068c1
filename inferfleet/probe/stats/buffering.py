"""Tells a reply whose chunks do not show when its tokens were made."""

from __future__ import annotations

from inferfleet.probe.llm.client import Record

BUFFERED = "the tokens arrived in a lump and not one by one, as behind a proxy that buffers"
HIDDEN = "the server counted tokens that it did not stream, such as hidden reasoning"

# Fewer may be one step of speculative decoding, or a character of several bytes.
LEAST_TOKENS = 8
# Of a reply's tokens, and then of a load's replies.
NOTABLE_SHARE = 0.25
# Seconds between tokens: no model of any use is faster, and one that waits so little hides nothing.
_FASTEST, _NEGLIGIBLE = 0.00025, 0.002
# The scheduler alone can hold a reply back for this long.
_JITTER = 0.1


def distortion(record: Record) -> str | None:
    """What makes a successful reply's time per token look shorter than it was."""
    tokens, arrivals = record.output_tokens, record.arrivals
    wait, span = arrivals[0] - record.lag, arrivals[-1] - arrivals[0]
    unseen = record.duration - record.lag - span
    if tokens < LEAST_TOKENS or unseen < max(_JITTER, tokens * _NEGLIGIBLE):
        return None
    notable = max(LEAST_TOKENS - 1, int(tokens * NOTABLE_SHARE))
    # Tokens that were hidden between two chunks have had their time counted.
    hidden = record.hidden_tokens
    if hidden >= notable and unseen >= hidden * span / max(tokens - hidden - 1, 1) / 2:
        return HIDDEN
    if span < min(tokens * _FASTEST, wait / 20):
        return BUFFERED
    # A buffer that is smaller than the reply: its first lump is far faster than the whole.
    if len(arrivals) > notable and wait >= notable * span / tokens / 2:
        pace = (arrivals[notable] - arrivals[0]) / notable
        return BUFFERED if pace < min(_FASTEST, span / tokens / 10) else None
    return None
