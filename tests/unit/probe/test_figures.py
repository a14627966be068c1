"""Figures from records, the doubts that go with them, and the search for a rate."""

import asyncio
import math
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.probe.llm.client import Record
from inferfleet.probe.loadgen.load import Load, poisson_schedule
from inferfleet.probe.loadgen.sampler import Observations
from inferfleet.probe.loadgen.scenarios import RESOLUTION, highest_rate
from inferfleet.probe.loadgen.stages import summarize
from inferfleet.probe.stats.confidence import interval, t_quantile
from inferfleet.probe.stats.summary import USUAL_LIMITS, figures
from tests.support.runs import stage_of, tally_of


def record(start, arrivals, tokens, error=None):
    return Record(start, arrivals[-1], 200, error, arrivals, 10, tokens, False, "length", 0, tokens)


def test_figures_follow_the_definitions_of_vllm_bench_serve():
    records = [
        record(0, [0.1, 0.2, 0.5], tokens=5),
        record(1, [0.3], tokens=1),
        record(1, [3.0], tokens=50, error="lost"),
    ]

    summary = figures(tally_of(records), {"ttft_ms": 100, "tpot_ms": 100})

    assert summary.pop("error_counts") == {"lost": 1}
    assert summary == pytest.approx(
        {
            **{"num_prompts": 3, "completed": 2, "failed": 1, "duration": 4},
            **{"total_input_tokens": 20, "total_output_tokens": 6, "request_goodput": 0.25},
            **{"request_throughput": 0.5, "output_throughput": 1.5, "total_token_throughput": 6.5},
            "token_goodput": 1.25,
            **{"mean_ttft_ms": 200, "median_ttft_ms": 200, "std_ttft_ms": 100, "p99_ttft_ms": 298},
            **{"mean_tpot_ms": 100, "median_tpot_ms": 100, "std_tpot_ms": 0, "p99_tpot_ms": 100},
            **{"mean_itl_ms": 200, "median_itl_ms": 200, "std_itl_ms": 100, "p99_itl_ms": 298},
            **{"mean_e2el_ms": 400, "median_e2el_ms": 400, "std_e2el_ms": 100, "p99_e2el_ms": 498},
        }
    )


def test_what_was_not_measured_is_absent():
    summary = summarize([stage_of([record(0, [0.1], 1)], Load(10, 1, 1, 1))], USUAL_LIMITS)

    assert not {"median_tpot_ms", "median_itl_ms", "telemetry", "other_traffic"} & set(summary)


@given(st.lists(st.integers(1, 10**7), min_size=2, max_size=50))
def test_percentiles_from_counts_are_those_of_the_values(microseconds):
    spread = tally_of(record(0, [value / 1e6], 1) for value in microseconds).spread("ttft")

    expected = statistics.quantiles(microseconds, n=100, method="inclusive")
    for percent in (50, 99):
        assert spread.percentile_ms(percent) == pytest.approx(expected[percent - 1] / 1000)


STEADY = [record(n / 4, [0.05, 0.1, 0.25], 3) for n in range(20)]


@pytest.mark.parametrize(
    ("records", "changes", "warning"),
    [
        (STEADY, {}, None),
        (STEADY, {"busy": 0.95}, "the client was the bottleneck: a process of it took 95%"),
        (STEADY, {"lag": 0.03}, "the client was the bottleneck: it waited 30 ms for a core"),
        ([replace(one, input_tokens=20) for one in STEADY], {}, "prompts averaged 20 tokens"),
        (
            STEADY,
            {"seen": Observations(compiled="a sign")},
            "the engine compiled during the run: a sign",
        ),
        ([*STEADY, record(5, [0.05, 3.05, 3.1], 3)], {}, "the engine stood still for 3.0 s"),
        # One request waits while others are served, as in any queue.
        ([*STEADY, record(1, [3.0, 3.05, 3.1], 3)], {}, None),
    ],
)
def test_what_casts_doubt_on_the_figures_is_said(records, changes, warning):
    stage = replace(stage_of(records, Load(10, 3, 1, 20)), **changes)

    warnings = summarize([stage], USUAL_LIMITS)["warnings"]

    assert [text[: len(warning)] for text in warnings] == ([warning] if warning else [])


def test_arrivals_are_poisson_at_the_asked_rate():
    moments = poisson_schedule(5000, 50, random.Random(1))

    gaps = list(map(float.__sub__, moments[1:], map(float, moments)))
    assert statistics.fmean(gaps) == pytest.approx(0.02, rel=0.01)
    assert sum(gap > 0.02 for gap in gaps) / len(gaps) == pytest.approx(1 / math.e, abs=0.02)


@given(capacity=st.floats(0.1, 500), error=st.floats(0.3, 8))
def test_the_search_closes_in_on_the_highest_rate(capacity, error):
    async def holds(rate):
        return rate <= capacity

    held, failed = asyncio.run(highest_rate(holds, guess=capacity * error))

    assert held <= capacity < failed <= held * (1 + RESOLUTION)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042)])
def test_students_t_is_that_of_the_tables(freedom, tabled):
    assert t_quantile(0.975, freedom) == pytest.approx(tabled, abs=0.001)


def test_the_interval_holds_the_true_mean_nineteen_times_in_twenty():
    chance = random.Random(1)
    intervals = [interval([chance.gauss(100, 3) for _ in range(5)]) for _ in range(1000)]

    assert 930 <= sum(low <= 100 <= high for low, high in intervals) <= 970
