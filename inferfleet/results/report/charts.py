"""The geometry of the report's charts. templates/chart.svg.j2 draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from inferfleet.probe.stats.tally import Spread

LEFT, RIGHT, TOP, BOTTOM = 50, 348, 22, 180
MAX_POINTS = 120
BARS = 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    # A class of the style sheet.
    colour: str
    # Written beside the points, where there are few.
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Axis:
    """From zero, so that no difference looks larger than it is."""

    highest: float
    start: float
    end: float
    is_whole: bool = False

    @cached_property
    def ticks(self) -> list[float]:
        rough = (self.highest or 1) / 5.001
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, self.is_whole)
        count = math.ceil(round((self.highest or 1) / step, 6))
        return [step * number for number in range(count + 1)]

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.ticks[-1], 1)

    def label(self, tick: float) -> str:
        return f"{tick / 1000:g}k" if self.ticks[-1] >= 10_000 and tick else f"{tick:,.6g}"


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    lines: Sequence[Line] = ()
    # Each from one x to another, with its height.
    bars: Sequence[tuple[float, float, float]] = ()
    # Named values: upright lines at an x, and level ones at a y.
    marks: dict[str, float] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)
    has_dots: bool = False
    counts_x: bool = False

    @cached_property
    def x(self) -> Axis:
        values = [x for line in self.lines for x, _ in line.points] + [bar[1] for bar in self.bars]
        return Axis(max(values, default=1), LEFT, RIGHT, self.counts_x)

    @cached_property
    def y(self) -> Axis:
        values = [y for line in self.lines for _, y in line.points] + [bar[2] for bar in self.bars]
        highest = max(values, default=1)
        # A limit far above the data would flatten it.
        near = [level for level in self.levels.values() if level <= 2 * highest]
        return Axis(1.05 * max([highest, *near]), BOTTOM, TOP)

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x.place(x)},{self.y.place(y)}" for x, y in line.points)


def histogram(title: str, spread: Spread, limit: float | None) -> Chart:
    """The slowest thousandth goes into the last bar, so that it does not squeeze the rest."""
    top = Axis(spread.percentile_ms(99.9) * 1.02, 0, 1).ticks[-1]
    counts, width = [0] * BARS, top / BARS
    for value, count in zip(spread.values, spread.counts, strict=True):
        counts[min(int(value / 1000 / width), BARS - 1)] += count
    bars = [
        (n * width, (n + 1) * width, 100 * count / len(spread)) for n, count in enumerate(counts)
    ]
    marks = {"median": spread.percentile_ms(50), "p99": spread.percentile_ms(99)}
    marks |= {"limit": limit} if limit and limit <= top else {}
    return Chart(f"{title} (% of all)", "ms", bars=bars, marks=marks)


def thinned(points: Sequence[Point]) -> list[Point]:
    """Means of neighbours, so that an hour on fifty hosts is still a small file."""
    size = math.ceil(len(points) / MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(sum(x for x, _ in g) / len(g), sum(y for _, y in g) / len(g)) for g in groups]
