"""What the gates make of answers, of measurements, and of other people's connections."""

import random
import socket
import subprocess
import sys
import time

import pytest

from inferfleet.errors import Failure
from inferfleet.fleet.schema.workloads import Limits
from inferfleet.plan.rollout.speed import (
    Baseline,
    findings,
    is_worth_repeating,
    unlike_lengths,
    unmeasured_limits,
)
from inferfleet.probe.host.traffic import OUR_SEGMENT_SIZE, requests_of_others
from inferfleet.probe.quality.scoring import garbling, known_words, loops
from inferfleet.steps.service.api_keys import key_warning
from tests.support.lab import wait_until

SOUND = " four, five, six. That is how the song begins."


@pytest.mark.parametrize(
    "reply",
    [
        SOUND,
        " 4, 5, 6, 7, 8",
        " 四、五、六。これは数の歌です。",
        " четыре, пять, and so on",
        " four 🦙🦙, fi\ufffd",
        "\n\n**Answer:** `four`\n\n---\n",
        " word" * 30,
    ],
)
def test_language_is_not_taken_for_garbage(reply):
    assert garbling([reply, reply]) is None


@pytest.mark.parametrize(
    ("reply", "sign"),
    [
        ("", "is empty"),
        ("\n\n \n", "is empty"),
        ("<unk><unk><|endoftext|>[PAD151700]", "is empty"),
        ("!!!!", "has hardly a letter"),
        ("G" * 31, "repeats one letter"),
        ("\ufffd\ufffd the \ufffd", "holds bytes that are not text"),
        ("a\x00\x01\x02 word", "holds bytes that are not text"),
        ("ogenous 那么 попада ائي Roll", "mixes several scripts"),
    ],
)
def test_garbage_is_named(reply, sign):
    assert garbling([reply, reply]) == sign


def test_one_empty_reply_passes_but_one_of_noise_does_not():
    assert garbling(["", SOUND]) is None
    assert garbling([SOUND, "\ufffd" * 4]) == "holds bytes that are not text"


def test_a_reply_that_has_understood_its_prompt_may_mix_scripts():
    assert garbling(["four. In Russian: четыре. In Chinese: 四."] * 2) is None


def test_loops_and_lost_words_are_there_to_compare():
    assert loops([" the" * 30, " of the" * 15])
    assert not loops([" the" * 30, SOUND])
    assert known_words([SOUND, " Thursday"]) == ["four", "thursday"]


def verdict(measure, baseline=100, limits=None):
    """As the benchmark step goes about it. Returns the gate that failed, and the measurements."""
    attempts = []
    while True:
        attempts.append({"output_throughput": 100, "duration": 30, **measure()})
        found = findings(attempts, limits or Limits(), Baseline("old", baseline), 0.10)
        if certain := [finding.gate for finding in found if finding.is_certain]:
            return certain[0], len(attempts)
        if not (found and is_worth_repeating(attempts)):
            return None, len(attempts)


def series(key, *values, **others):
    remaining = iter(values)
    return lambda: {key: next(remaining), **others}


@pytest.mark.parametrize(
    ("rates", "outcome"),
    [
        ([91], (None, 1)),
        ([40, 99], (None, 2)),
        ([85, 85.2, 84.9], ("slowdown", 3)),
        ([33, 20, 30, 34], ("slowdown", 4)),
        ([88, 60, 89, 70, 85], (None, 5)),
    ],
)
def test_a_slow_measurement_is_repeated_before_it_condemns(rates, outcome):
    assert verdict(series("output_throughput", *rates)) == outcome


def test_measurements_under_other_traffic_condemn_nothing():
    assert verdict(series("output_throughput", *[30] * 5, other_traffic=True)) == (None, 3)


def test_the_schedulers_jitter_does_not_condemn_a_benchmark_of_milliseconds():
    assert verdict(series("output_throughput", 30, duration=0.03)) == (None, 1)


def lengths(tokens, requests_a_second):
    counts = {"completed": 10, "total_output_tokens": 10 * tokens, "duration": 30}
    rates = {"request_throughput": requests_a_second}
    return counts | rates | {"output_throughput": tokens * requests_a_second}


@pytest.mark.parametrize(
    ("tokens", "requests_a_second", "gates", "said"),
    [
        (8, 5, [], "shorter: 8 tokens on average, against 50"),
        (0, 9, [], "shorter: 0 tokens"),
        (100, 1, [], "longer: 100 tokens"),
        (25, 1, ["slowdown"], "shorter"),
        (49, 1, ["slowdown"], ""),
    ],
)
def test_shorter_replies_are_no_slowdown_and_excuse_none(tokens, requests_a_second, gates, said):
    baseline, summary = Baseline("old", 100, reply_tokens=50), lengths(tokens, requests_a_second)

    assert [one.gate for one in findings([summary] * 3, Limits(), baseline, 0.1)] == gates
    difference = unlike_lengths(summary, baseline)
    assert said in difference if said else difference is None


@pytest.mark.parametrize(
    ("manifest", "warning"),
    [
        ({"bind": "127.0.0.1"}, "any user of its host"),
        ({"bind": "::1"}, "any user of its host"),
        ({"bind": "0.0.0.0", "gateway": True, "closed_ports": "required"}, "Its gateway requires"),
        ({"bind": "0.0.0.0", "gateway": True}, None),
        ({"bind": "10.0.0.1", "closed_ports": "required"}, None),
    ],
)
def test_an_open_replica_fails_only_where_the_network_can_reach_it(manifest, warning):
    manifest = {"key_variable": "API_KEY", **manifest}

    assert key_warning(manifest, [False, False]) is None
    if warning:
        assert warning in key_warning(manifest, [False, True])
    else:
        with pytest.raises(Failure, match="replica 1 answers a request without the api_key"):
            key_warning(manifest, [False, True])


def test_a_latency_limit_needs_three_misses():
    limits = Limits(ttft_ms=600)

    assert verdict(series("p99_ttft_ms", 910, 600), limits=limits) == (None, 2)
    assert verdict(series("p99_ttft_ms", 910, 700, 601), limits=limits) == ("latency", 3)
    assert verdict(series("p99_e2el_ms", 910, 700, 601), limits=limits) == ("latency", 3)


@pytest.mark.parametrize(
    ("noise", "speed", "least", "most"),
    [(0.02, 1, 0, 0), (0.05, 1, 0, 0.005), (0.02, 0.8, 0.99, 1), (0.1, 1 / 3, 0.99, 1)],
)
def test_how_often_a_release_is_condemned_amid_noise(noise, speed, least, most):
    chance, trials = random.Random(1), 1000

    def draw():
        return 100 * chance.lognormvariate(0, noise)

    outcomes = (
        verdict(lambda: {"output_throughput": speed * draw()}, draw()) for _ in range(trials)
    )

    assert least <= sum(gate is not None for gate, _ in outcomes) / trials <= most


@pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
def test_a_request_counts_as_traffic_but_a_kept_connection_and_our_own_do_not():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        visit = f"import socket; s = socket.create_connection(('127.0.0.1', {port})); s.send(b'x')"
        argv = [sys.executable, "-S", "-c", f"{visit}; open(0).read()"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE), server.accept()[0] as theirs:
            theirs.recv(1)
            with socket.socket() as ours:
                ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, OUR_SEGMENT_SIZE)
                ours.connect(("127.0.0.1", port))
                ours.send(b"x")
                assert len(requests_of_others([port], quiet_ms=50)) == 1

                time.sleep(0.02)
                theirs.send(b"part of a reply")
                assert len(requests_of_others([port], quiet_ms=60_000)) == 1
                wait_until(lambda: requests_of_others([port], quiet_ms=50) == set())


def test_a_limit_that_was_not_measured_gets_a_warning_and_no_verdict():
    limits, slow = Limits(ttft_ms=900, tpot_ms=5), {"p99_ttft_ms": 50, "p99_tpot_ms": 10}
    lump = {"p99_ttft_ms": 700, "unmeasured": {"tpot_ms": "they came in a lump"}}

    assert findings([lump], limits, None, None) == []
    assert unmeasured_limits([lump], limits) == [
        "workload.limits.tpot_ms is not applied: the time per output token was not measured, as "
        "they came in a lump."
    ]
    # Nor does it count for or against a limit that other measurements have broken.
    assert not findings([slow, lump, slow], limits, None, None)[0].is_certain
    assert findings([slow, lump, slow, slow], limits, None, None)[0].is_certain
    assert unmeasured_limits([slow, lump], limits) == []
