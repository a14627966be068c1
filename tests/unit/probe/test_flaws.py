"""Which replies to a load condemn a release, and which are only a small model's."""

import json
import random

import pytest

from inferfleet.probe.llm.http import HttpError
from inferfleet.probe.llm.stream import RUNAWAY, Stream
from inferfleet.probe.quality.flaws import fault_in, read_replies, warning_in
from inferfleet.probe.quality.scoring import flaw_in

PROSE, LOOP, NANS = " and the river ran on to the sea", " the river" * 12, "!" * 16
DASHES, BYTES = " - - , - - . -", "\ufffd\ufffd a \ufffd\ufffd"


@pytest.mark.parametrize(
    ("reply", "flaw"),
    [
        (PROSE, None),
        (" 1, 2, 3, 4, 5", None),
        (NANS, "repeats one sign"),
        ("GGGG", "repeats one sign"),
        (PROSE + NANS, "has hardly a letter"),
        (DASHES, "has hardly a letter"),
        (BYTES, "holds bytes that are not text"),
        ("\ufffd" * 8, "holds bytes that are not text"),
        ("", "is empty"),
        (LOOP, "repeats itself"),
    ],
)
def test_a_reply_has_one_flaw_at_most(reply, flaw):
    assert flaw_in(reply) == flaw


def reading(text, count, of=40):
    return read_replies([text] * count + [PROSE] * (of - count))


@pytest.mark.parametrize(
    ("now", "before", "outcome"),
    [
        (reading(NANS, 40), None, "fault"),
        (reading(BYTES, 3, of=4), None, "fault"),
        (reading(NANS, 5), None, "doubt"),
        (reading(NANS, 1), None, None),
        (reading(NANS, 15), reading(NANS, 0), "fault"),
        (reading(NANS, 40), reading(NANS, 40), "doubt"),
        (reading(DASHES, 40), None, "doubt"),
        (reading(DASHES, 40), reading(DASHES, 4), "fault"),
        (reading("", 40), None, None),
        (reading("", 40), reading("", 0), "fault"),
        (reading(LOOP, 40), None, None),
        (reading(LOOP, 40), reading(LOOP, 4), "fault"),
        (reading(LOOP, 40), reading(LOOP, 24), None),
        (reading(LOOP, 4, of=4), reading(LOOP, 0, of=4), None),
    ],
)
def test_flaws_count_against_what_the_previous_release_gave(now, before, outcome):
    assert ("fault" if fault_in(now, before) else warning_in(now, before) and "doubt") == outcome


@pytest.mark.parametrize("replies", [8, 30, 300])
@pytest.mark.parametrize("share", [0.05, 0.3, 0.6])
def test_an_equal_release_is_hardly_ever_condemned(replies, share):
    chance = random.Random(1)

    def draw():
        drawn = chance.choices("abc", [share, (1 - share) / 4, 3 * (1 - share) / 4], k=replies)
        flaws = {"repeats itself": drawn.count("a"), "has hardly a letter": drawn.count("b")}
        return {"replies": replies, "flaws": flaws, "examples": dict.fromkeys(flaws, "")}

    assert not any(fault_in(draw(), draw()) for _ in range(500))


def event(**fields):
    return b"data: %s\n\n" % json.dumps(fields).encode()


@pytest.mark.parametrize("skims", [False, True])
def test_the_ending_of_a_reply_is_kept_as_it_was_said(skims):
    words = [f' "{number}" é🦙\n' if number % 3 else " plain" for number in range(100)]
    stream = Stream(skims=skims)

    for word in words:
        stream.feed(event(choices=[{"text": word}]), 0)

    assert stream.ending == "".join(words[-64:])


@pytest.mark.parametrize("choice", [{"text": "a"}, {"delta": {}}])
def test_a_stream_that_goes_on_and_on_is_given_up(choice):
    stream = Stream(skims=True, max_tokens=4)
    stream.feed(event(choices=[choice]) * 160, 0)

    with pytest.raises(HttpError, match=RUNAWAY):
        stream.feed(event(choices=[choice]), 0)


def test_a_reply_that_ends_far_too_late_fails():
    stream = Stream(max_tokens=4)
    choices = [{"text": "a", "finish_reason": "stop"}]

    stream.feed(event(choices=choices, usage={"completion_tokens": 500}), 0)

    assert stream.close(200, 0) == RUNAWAY


@pytest.mark.parametrize("data", [b"\n", b": ping\n\n", b"event: ping\n\n", b" "])
def test_only_an_event_shows_that_a_server_is_at_work(data):
    assert Stream().feed(data, 0)
    assert not Stream().feed(data + b"\n" + event(choices=[]), 0)
