import asyncio
import json
import random
import re
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.llm.deadlines import within
from inferfleet.probe.llm.embeddings import Embedding, Score
from inferfleet.probe.llm.http import HttpError, ResponseParser, get
from inferfleet.probe.llm.stream import Stream
from inferfleet.probe.service.endpoint import Endpoint
from inferfleet.probe.service.logs import likely_cause, mask, telling_lines
from tests.support.controller import PROJECT
from tests.support.timed_server import STREAM_HEAD, chunk

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
RECORDED = sorted((PROJECT.parent / "shared/samples/streams").glob("*/*.http"))


def say(text, key="content"):
    return {"choices": [{"delta": {key: text}}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": tokens}}


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def read(*events, status=200, skims=False):
    """Event number n arrives at second n."""
    stream = Stream(skims=skims)
    for second, data in enumerate(events):
        stream.feed(data if isinstance(data, bytes) else event(data), second)
    return stream, stream.close(status, len(events))


def test_a_role_a_keep_alive_and_a_bare_finish_are_not_tokens():
    stream, error = read(ROLE, b": ping\n\n", say("a"), say(""), say("b", "reasoning"), FINISH)

    assert (error, stream.arrivals, stream.text) == (None, [2, 3, 4], "a")
    assert (stream.output_tokens, stream.estimated) == (3, True)


def test_tokens_are_counted_by_usage_not_by_chunks():
    stream, _ = read(say("three at once"), FINISH, usage(3))

    assert (stream.input_tokens, stream.output_tokens, stream.estimated) == (5, 3, False)


@pytest.mark.parametrize(
    ("events", "status", "error"),
    [
        ([say("a"), {"error": {"message": "full"}}, FINISH], 200, "full"),
        ([say("a"), {"object": "error", "message": "old"}], 200, "old"),
        ([say("a"), b"data: [DONE]\n\n"], 200, "the stream ended without a finish reason"),
        ([ROLE, FINISH, usage(0)], 200, "the reply holds no tokens"),
        (
            [say("a"), {"choices": [{"finish_reason": "abort"}]}],
            200,
            "the engine gave up: finish reason abort",
        ),
        ([b"data: [1]\n"], 200, "the stream holds an event that is not an OpenAI chunk"),
        ([b'{"choices": []}'], 200, "no stream came back"),
        ([b'{\n "detail": "no such field"\n}'], 422, "HTTP 422: no such field"),
        ([], 304, "HTTP 304"),
    ],
)
def test_a_failed_reply_says_why(events, status, error):
    assert read(*events, status=status)[1] == error


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        # FastDeploy 2.6, entrypoints/openai/serving_completion.py and serving_chat.py.
        ({"message": "no", "type": "invalid_request", "code": "400"}, True),
        ({"message": "Traceback " * 500, "type": "invalid_request_error"}, True),
        ({"message": "no", "type": "internal_error", "code": "model_not_support"}, True),
        ({"message": "invalid_request", "type": "timeout_error"}, False),
        ("Worker Service Not Healthy", False),
    ],
)
def test_an_error_that_blames_the_request_is_a_refusal_whatever_its_status(error, is_refusal):
    body, embedding = json.dumps({"error": error}).encode(), Embedding()
    embedding.feed(body, 0)
    embedding.close(500, 0)

    replies = [read(body, status=500)[0], read({"error": error})[0], embedding]

    assert [reply.refused for reply in replies] == [is_refusal] * 3


@pytest.mark.parametrize(
    ("score", "error"),
    [("-7.5", None), ("NaN", "the score is not a number"), ("null", "the reply holds no score")],
)
def test_a_score_is_a_number(score, error):
    reply = Score()
    body = f'{{"results": [{{"relevance_score": {score}}}], "usage": {{"total_tokens": 9}}}}'
    reply.feed(body.encode(), 0)

    found = reply.close(200, 0)

    assert found.startswith(error) if error else (found, reply.input_tokens) == (None, 9)
    assert reply.text == ("" if error else score)


@pytest.mark.parametrize("skims", [False, True])
def test_reasoning_beside_an_empty_text_is_output(skims):
    thought = {"choices": [{"text": "", "reasoning_content": " four", "finish_reason": None}]}
    last = {"choices": [{"text": "", "reasoning_content": " five", "finish_reason": "length"}]}

    stream, error = read(thought, last, skims=skims)

    assert (error, stream.text, stream.reasoning) == (None, "", " four five")
    assert stream.arrivals == [0, 1]


EVENTS = [event(ROLE), event(say("🦙é")), event(FINISH), event(usage(4)).replace(b": {", b":{", 1)]
BODY = b"".join(EVENTS)
FRAMED = [
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    + b"".join(b"%x;x=y\r\n%s\r\n" % (len(piece), piece) for piece in EVENTS)
    + b"0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY),
    b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
]


@given(response=st.sampled_from(FRAMED), cuts=st.lists(st.integers(0, 450), max_size=40))
def test_a_reply_reads_the_same_wherever_it_is_cut(response, cuts):
    parser, edges = ResponseParser(), [0, *sorted(cuts), None]

    pieces = [parser.feed(response[a:b]) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    parser.close()

    stream, error = read(*pieces)
    assert (parser.status, b"".join(pieces)) == (200, BODY)
    assert (error, stream.text, stream.output_tokens) == (None, "🦙é", 4)


@pytest.mark.parametrize("response", [FRAMED[0][:-5], FRAMED[1][:-1], b"HTTP/1.1 2"])
def test_a_reply_that_is_cut_short_is_an_error(response):
    parser = ResponseParser()
    parser.feed(response)

    with pytest.raises(HttpError, match="closed before"):
        parser.close()


@pytest.mark.parametrize("response", FRAMED, ids=["chunked", "length", "closed"])
def test_no_byte_is_a_bad_place_to_cut(response):
    for cut in range(len(response)):
        parser = ResponseParser()
        stream, error = read(parser.feed(response[:cut]), parser.feed(response[cut:]))
        assert (error, stream.text, stream.output_tokens) == (None, "🦙é", 4)


@given(
    bodies=st.lists(
        st.binary(min_size=1) | st.sampled_from([b"0\r\n\r\n", b"x" * 600, b"\r\n1\r\n"])
    ),
    cut=st.integers(0, 3000),
)
def test_many_chunks_in_one_read_give_their_bytes_whatever_they_hold(bodies, cut):
    bodies = [b"y" * 1100, *bodies]
    parser, wire = ResponseParser(), STREAM_HEAD + b"".join(map(chunk, [*bodies, b""]))

    body = parser.feed(wire[:cut]) + parser.feed(wire[cut:])

    assert (body, parser.finished) == (b"".join(bodies), True)


@pytest.mark.parametrize("last", range(1, 9))
def test_a_reply_ends_though_its_last_bytes_come_alone_on_a_connection_that_stays_open(last):
    async def drip(reader, writer):
        for piece in (FRAMED[0][:70], FRAMED[0][70:-last], FRAMED[0][-last:]):
            writer.write(piece)
            await asyncio.sleep(0.005)
        with closing(writer), suppress(ConnectionError):
            await reader.read()

    async def fetch():
        async with await asyncio.start_server(drip, "127.0.0.1", 0) as server:
            endpoint = Endpoint(*server.sockets[0].getsockname())
            return await within(30, get(endpoint, "/", patience=60))

    assert asyncio.run(fetch()) == (200, BODY)


JUNK = [b"", b"\n", b"\r\n", b"-", b"\xff", b'"', b"{", b"[" * 2000, b"1e999", b"null", b"f" * 30]


@given(response=st.sampled_from(FRAMED), seed=st.integers(0, 1 << 32), skims=st.booleans())
def test_a_malformed_reply_is_an_error_or_has_tokens_and_never_crashes(response, seed, skims):
    chance = random.Random(seed)
    for _ in range(30):
        start, parser = chance.randrange(len(response)), ResponseParser()
        damaged = response[:start] + chance.choice(JUNK) + response[start + chance.randrange(9) :]
        with suppress(HttpError):
            stream, error = read(parser.feed(damaged), status=parser.status, skims=skims)
            assert error or (stream.arrivals and stream.output_tokens > 0)


KEYS = "choices delta content text usage completion_tokens token details finish_reason error"
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(ANY_JSON)
def test_an_event_of_any_shape_is_an_error_or_leaves_a_count(data):
    stream, error = read(say("a"), data, FINISH)

    assert error or stream.output_tokens > 0


TRICKS = [say('a"}}],"error":"x'), say(None), say(""), ROLE, FINISH, usage(2), {"error": "x"}]
TRICKS += [b'data: {"choices": [{"delta": {"content": "a"}}], "error": [{"b": {"c": "d"}}]}\n']


@given(st.lists(st.text(max_size=4).map(say) | st.sampled_from(TRICKS), max_size=12))
def test_skimming_finds_what_decoding_every_event_does(events):
    def outcome(skims):
        stream, error = read(say("a"), *events, FINISH, skims=skims)
        return error, stream.arrivals, stream.output_tokens

    assert outcome(skims=True) == outcome(skims=False)


def test_another_protocol_is_an_error():
    with pytest.raises(HttpError, match="not valid HTTP"):
        ResponseParser().feed(b"SSH-2.0-OpenSSH\r\n\r\n")


@pytest.mark.skipif(not RECORDED, reason="no recorded replies beside this checkout")
@pytest.mark.parametrize("skims", [False, True])
def test_every_reply_recorded_from_a_real_engine_is_read(skims):
    for path in RECORDED:
        head, _, body = path.read_bytes().partition(b"\n\n")
        parser, wire = ResponseParser(), as_sent(head, body)
        pieces = [parser.feed(wire[start : start + 7]) for start in range(0, len(wire), 7)]
        parser.close()
        assert (parser.status, b"".join(pieces)) == (int(head.split()[1]), body), path

        embeds = path.name.startswith("embeddings")
        reply = Embedding() if embeds else Stream(skims=skims)
        for piece in pieces:
            reply.feed(piece, 0)
        error = reply.close(parser.status, 0)

        if parser.status != 200:
            assert error.startswith(f"HTTP {parser.status}: "), path
        elif embeds:
            assert (error, len(json.loads(reply.text))) == (None, 384), path
        elif "-stream" not in path.name or "sigterm" in path.name:
            assert error in ("no stream came back", "the stream ended without a finish reason"), (
                path
            )
        else:
            counts = re.findall(rb'"completion_tokens": ?(\d+)', body)
            assert (error, reply.estimated) == (None, not counts), path
            assert reply.output_tokens == int(counts[-1] if counts else 3), path


def as_sent(head, body):
    """The recordings have lost their line ends and their chunks."""
    if b"chunked" in head:
        chunks = (b"%x\r\n%s\r\n" % (len(line), line) for line in [*body.splitlines(True), b""])
        body = b"".join(chunks)
    return head.replace(b"\n", b"\r\n") + b"\r\n\r\n" + body


def test_the_cause_of_a_failure_is_found_far_above_the_logs_end():
    noise = [f"step {number}" for number in range(100)]
    cause = "\x1b[31mValueError: no room\x1b[0m"

    lines = telling_lines("\n".join([*noise[:50], cause, cause, *noise[50:]]))

    assert lines == ["ValueError: no room", "...", *noise[-8:]]


def test_what_a_healthy_engine_also_says_is_not_taken_for_the_cause():
    log = ["(Worker pid=2) WARNING 09:47 no libcudart", "ERROR 09:47 Failed to import Triton"]
    log += [f"(Worker pid={pid}) ERROR 09:48 [a.py:1] TypeError: bad kernel" for pid in (2, 3)]
    log += [f"step {number}" for number in range(20)]
    meanings = {"libcudart": "the wrong CUDA", "bad kernel": "a kernel"}

    assert telling_lines("\n".join(log))[:2] == ["TypeError: bad kernel", "..."]
    assert likely_cause("\n".join(log), meanings) == ("a kernel", log[2])


def test_a_secret_is_masked_however_the_engine_quotes_it():
    secret = 'pa"ss\\wörd'

    masked = mask(f"{secret} {json.dumps(secret)} {[secret]}", [secret])

    assert masked == "*** \"***\" ['***']"


@pytest.mark.parametrize(
    ("quirks", "extra", "sent"),
    [
        ({}, {}, {"temperature": 0}),
        ({"greedy": {"top_p": 0}}, {}, {"top_p": 0}),
        ({"greedy": {"top_p": 0}}, {"temperature": 0.7}, {"temperature": 0.7}),
        ({"greedy": {}, "api": "tgi"}, {"temperature": 0}, {}),
    ],
)
def test_a_request_is_greedy_in_the_engines_way_unless_it_has_a_temperature(quirks, extra, sent):
    _, body = Dialect("m", extra=extra, **quirks).request("a", 1)

    fields = body.get("parameters", body)
    assert {key: fields[key] for key in ("temperature", "top_p") if key in fields} == sent


@pytest.mark.parametrize("vector", ["[]", "[0, 0]", "[NaN, 1]", "[null]", '"AAAA"'])
def test_an_embedding_without_a_direction_is_a_failure(vector):
    reply = Embedding()
    reply.feed(f'{{"data": [{{"embedding": {vector}}}]}}'.encode(), 1)

    assert reply.close(200, 1)


def test_a_chats_history_goes_whole_to_the_chat_route():
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]

    route, body = Dialect("m").request(history, 5)

    assert (route, body["messages"]) == ("/v1/chat/completions", history)
