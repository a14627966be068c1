import random

import pytest

from inferfleet.accelerators import ACCELERATORS
from inferfleet.probe.devices.cards import CardMeter
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.metrics import read_page
from inferfleet.probe.loadgen.stages import summarize
from inferfleet.probe.stats.summary import USUAL_LIMITS
from inferfleet.probe.stats.telemetry import telemetry_figures
from tests.support.controller import PROJECT
from tests.support.runs import requests_of, stage_of

SAMPLES = PROJECT.parent / "shared/samples"


def meter(kind):
    return CardMeter(**ACCELERATORS[kind].meter)


def test_a_reading_that_a_card_lacks_is_absent_and_a_power_cap_is_no_throttling():
    output = (
        "index, power.draw [W], temperature.gpu, clocks_event_reasons.active\n"
        "0, 690.5 W, 71, 0x0000000000000004\n"
        "1, [N/A], [Not Supported], 0x0000000000000020\n"
    )

    assert meter("nvidia").read(output) == {
        "0": {"power_w": 690.5, "temperature_c": 71, "throttled": False},
        "1": {"throttled": True},
    }


def test_a_gaudi_card_is_throttled_while_its_counter_moves():
    gaudi, header = meter("gaudi"), "module_id, stats.violation.thermal [nsec]\n"

    readings = [gaudi.read(f"{header}3, {count} nsec")["3"]["throttled"] for count in (5, 5, 9)]

    assert readings == [False, False, True]


def test_metrics_are_summed_over_labels_and_matched_by_their_whole_name():
    page = (
        '# HELP vllm:num_requests_waiting 7\nvllm:num_requests_waiting{engine="0",m="a} b"} 2.0\n'
        'vllm:num_requests_waiting{engine="1"} 3e0\nvllm:num_requests_waiting_by_reason{r="x"} 9\n'
        "vllm:kv_cache_usage_perc NaN\n"
    )

    assert read_page(page) == {"waiting": 5}


def tick(*watts, **engine):
    cards = {str(n): {"power_w": w} if w else {} for n, w in enumerate(watts)}
    return [{"cards": cards, "engine": engine}]


def test_energy_is_of_all_cards_while_they_work():
    idle, busy = tick(90, 90, preemptions=1), tick(400, 600)

    found = telemetry_figures([[idle, busy, busy, tick(90, 90, preemptions=4)]], 10, tokens=500)

    assert found == {
        "mean_power_w": 1000,
        "energy_j": 1e4,
        "joules_per_token": 20,
        "preemptions": 3,
    }


def test_one_silent_card_or_a_restarted_engine_gives_no_figure():
    ticks = [tick(400, None, preemptions=count) for count in (5, 5, 0, 0)]

    assert telemetry_figures([ticks], 10, tokens=500) == {}


@pytest.mark.parametrize("is_synthetic", [True, False])
def test_random_prompts_that_hit_the_cache_or_feed_speculation_are_doubted(is_synthetic):
    load, counters = Load(8, 4, 1, 2), ("cache_hits", "accepted_tokens")
    after = dict.fromkeys(counters, 50) | {"cache_queries": 100, "draft_tokens": 100}
    ticks = [tick(**dict.fromkeys(after, 0)), tick(**after)]
    stage = stage_of(requests_of(load, 1, random.Random(0)), load, ticks=ticks)

    summary = summarize([stage], USUAL_LIMITS, is_synthetic)

    assert summary["spec_decode_acceptance_rate"] == 50
    assert summary["warnings"] == is_synthetic * [
        "50% of the prompts' tokens came from the prefix cache",
        "random prompts misstate the acceptance rate of real text",
    ]


@pytest.mark.skipif(not SAMPLES.exists(), reason="no captures beside this checkout")
def test_captures_of_real_cards_and_engines_are_read():
    captures = sorted(SAMPLES.glob("nvidia/*.query-gpu-*.csv"))
    for path in captures:
        card = meter("nvidia").read(path.read_text())["0"]
        assert 1 < card["power_w"] < 800, path
        assert 10 < card["temperature_c"] < 100, path
    assert captures

    vllm = read_page((SAMPLES / "streams/vllm/metrics-excerpt.txt").read_text())
    assert {"running", "waiting", "kv_cache_usage", "preemptions", "cache_hits"} <= set(vllm)
    llama = read_page((SAMPLES / "streams/llama.cpp/metrics.txt").read_text())
    assert set(llama) == {"running", "waiting"}
