"""Pools records. It keeps what the figures need, and does not grow with the replies' length."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul, sub

from inferfleet.probe.llm.client import Record
from inferfleet.probe.stats.buffering import LEAST_TOKENS, NOTABLE_SHARE, distortion

MAX_ERRORS = 1000
# Output is noted in ticks, and waits from a second on, to find where a whole server stood still.
_TICKS_PER_SECOND = 10


class Spread:
    """Times, as a count of each microsecond. So its percentiles are exact, and it can be pooled."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.values = sorted(counts)
        self.counts = [counts[value] for value in self.values]
        self._ranks = list(accumulate(self.counts))

    def __len__(self) -> int:
        return self._ranks[-1] if self._ranks else 0

    @property
    def mean_ms(self) -> float:
        return float(sum(map(mul, self.values, self.counts)) / len(self) / 1000)

    @property
    def deviation_ms(self) -> float:
        mean = self.mean_ms
        squares = ((value / 1000 - mean) ** 2 for value in self.values)
        return math.sqrt(math.fsum(map(mul, squares, self.counts)) / len(self))

    def percentile_ms(self, percent: float) -> float:
        position = (len(self) - 1) * percent / 100
        ranks = (math.floor(position), math.ceil(position))
        below, above = (self.values[bisect_right(self._ranks, rank)] for rank in ranks)
        return (below + (above - below) * (position % 1)) / 1000


@dataclass
class Tally:
    """Failures are counted, and take time, but add no tokens and no latencies."""

    errors: Counter[str] = field(default_factory=Counter)
    # Of each successful request, in microseconds: TTFT, TPOT if it has one, E2EL, and its lag.
    times: list[tuple[int, int | None, int, int]] = field(default_factory=list)
    gaps: Counter[int] = field(default_factory=Counter)
    input_lengths: list[int] = field(default_factory=list)
    output_tokens: int = 0
    asked_tokens: int = 0
    is_estimated: bool = False
    # The first start and the last end in each stage.
    spans: dict[int, tuple[float, float]] = field(default_factory=dict)
    ticks: set[int] = field(default_factory=set)
    waits: list[tuple[float, float]] = field(default_factory=list)
    # The replies that are long enough to tell, by what has distorted their timing, if anything.
    distortions: Counter[str | None] = field(default_factory=Counter)
    # Of each successful request, in the order of `times`.
    output_lengths: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, tallies: Iterable[Tally]) -> Tally:
        pool = cls()
        for tally in tallies:
            pool.errors += tally.errors
            pool.times += tally.times
            pool.gaps.update(tally.gaps)
            pool.input_lengths += tally.input_lengths
            pool.output_tokens += tally.output_tokens
            pool.output_lengths += tally.output_lengths
            pool.asked_tokens += tally.asked_tokens
            pool.is_estimated |= tally.is_estimated
            pool.ticks |= tally.ticks
            pool.waits += tally.waits
            pool.distortions += tally.distortions
            for stage, span in tally.spans.items():
                pool._cover(stage, *span)
        return pool

    def add(self, record: Record, stage: int = 0) -> None:
        self._cover(stage, record.start, record.start + record.duration)
        if record.error is not None:
            is_kept = record.error in self.errors or len(self.errors) < MAX_ERRORS
            self.errors[record.error if is_kept else "other errors"] += 1
            return
        moments = [int(arrival * 1e6 + 0.5) for arrival in record.arrivals]
        first, last, tokens = moments[0], moments[-1], record.output_tokens
        per_token = round((last - first) / (tokens - 1)) if tokens > 1 else None
        self.times.append((first, per_token, last, round(record.lag * 1e6)))
        gaps = list(map(sub, moments[1:], moments))
        self.gaps.update(gaps)
        if record.input_tokens is not None:
            self.input_lengths.append(record.input_tokens)
        self.output_tokens += tokens
        self.output_lengths.append(tokens)
        self.asked_tokens += record.asked_tokens
        self.is_estimated |= record.estimated
        self.distortions[distortion(record)] += tokens >= LEAST_TOKENS
        self._note_waits(record, longest=max(first, max(gaps, default=0)) / 1e6)

    @property
    def completed(self) -> int:
        return len(self.times)

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def duration(self) -> float:
        return sum(end - start for start, end in self.spans.values())

    @property
    def mean_input(self) -> float | None:
        return statistics.fmean(self.input_lengths) if self.input_lengths else None

    @property
    def distortion(self) -> str | None:
        """Why the time per token is unknown. A few such replies are only a busy moment."""
        causes = {cause: count for cause, count in self.distortions.items() if cause}
        is_notable = sum(causes.values()) > NOTABLE_SHARE * sum(self.distortions.values())
        return max(causes, key=causes.__getitem__) if is_notable else None

    def spread(self, name: str) -> Spread:
        if name == "itl":
            return Spread(self.gaps)
        column = ("ttft", "tpot", "e2el", "lag").index(name)
        values = (times[column] for times in self.times)
        return Spread(Counter(value for value in values if value is not None))

    def within(self, limits: Mapping[str, float]) -> int:
        """The successful requests that meet every limit."""
        return sum(self.meeting(limits))

    def meeting(self, limits: Mapping[str, float]) -> list[bool]:
        """Whether each successful request does."""
        ttft, tpot = (1000 * limits.get(key, math.inf) for key in ("ttft_ms", "tpot_ms"))
        return [first <= ttft and (per_token or 0) <= tpot for first, per_token, *_ in self.times]

    def longest_silence(self) -> float:
        """Seconds in which requests were waiting and none got output. Zero below a second."""
        ticks, longest = sorted(self.ticks), 0.0
        for begin, end in self.waits:
            first, last = int(begin * _TICKS_PER_SECOND), int(end * _TICKS_PER_SECOND)
            heard = [first, *ticks[bisect_right(ticks, first) : bisect_right(ticks, last)], last]
            longest = max(longest, max(map(sub, heard[1:], heard)) / _TICKS_PER_SECOND)
        return longest

    def _cover(self, stage: int, start: float, end: float) -> None:
        first, last = self.spans.get(stage, (start, end))
        self.spans[stage] = (min(first, start), max(last, end))

    def _note_waits(self, record: Record, longest: float) -> None:
        start, arrivals = record.start, record.arrivals
        if longest < 1:
            first, last = (int((start + arrivals[end]) * _TICKS_PER_SECOND) for end in (0, -1))
            self.ticks.update(range(first, last + 1))
            return
        self.ticks.update(int((start + arrival) * _TICKS_PER_SECOND) for arrival in arrivals)
        pairs = zip([record.lag, *arrivals], arrivals)
        self.waits += [(start + begin, start + end) for begin, end in pairs if end - begin >= 1]
