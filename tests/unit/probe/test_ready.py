"""Readiness, against the scripted engine."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest

from inferfleet.errors import Failure
from inferfleet.probe.llm.client import Client, Dialect
from inferfleet.probe.llm.ready import wait_until_generating
from inferfleet.probe.quality.questions import garble_complaint, pass_check, take_samples
from inferfleet.probe.quality.routes import lets_anyone_in, route_errors
from inferfleet.probe.service.endpoint import Endpoint, replica_tls
from tests.support.controller import ENGINE, free_port, json_lines
from tests.support.lab import wait_until
from tests.support.pool import can_connect

FIXED = {"ignore_eos": True}


@pytest.fixture
def engine(tmp_path):
    processes = []

    def start(*flags, env=None):
        port = free_port()
        argv = [sys.executable, ENGINE, "--port", str(port), *flags]
        processes.append(subprocess.Popen(argv, cwd=tmp_path, env=env))
        return Endpoint("127.0.0.1", port)

    yield start
    for process in processes:
        process.kill()
        process.wait()


def listening(endpoint):
    wait_until(lambda: can_connect(endpoint.address, endpoint.port))
    return endpoint


def ready(endpoint, timeout=30, quirks=None, **extra):
    waiting = wait_until_generating(endpoint, FIXED, extra, timeout, lambda text: None, quirks)
    return asyncio.run(waiting)


@pytest.mark.parametrize(
    ("flags", "dialect"),
    [
        (["--load-seconds", "0.3"], Dialect("scripted", fixed_length=FIXED)),
        (["--chat-only", "--strict"], Dialect("scripted", chat=True)),
        (["--chat-only", "422"], Dialect("scripted", chat=True, fixed_length=FIXED)),
        (["--refuse", "ignore_eos"], Dialect("scripted")),
        (["--refuse", "stream_options"], Dialect("scripted", False, FIXED, stream_options=False)),
        (["--stumble", "3"], Dialect("scripted", fixed_length=FIXED)),
    ],
)
def test_readiness_learns_what_the_server_accepts(engine, flags, dialect):
    assert ready(engine(*flags)) == dialect


def test_a_healthy_server_that_generates_nothing_is_not_ready(engine):
    endpoint = listening(engine("--hang"))

    with pytest.raises(Failure, match="reports healthy but has generated nothing"):
        ready(endpoint, timeout=1)


def test_a_refused_key_is_not_waited_out(engine):
    with pytest.raises(Failure, match="HTTP 401"):
        ready(engine(env={"API_KEY": "sesame"}), timeout=3600)


@pytest.mark.parametrize("flags", [[], ["--lax-chat"]])
def test_a_request_that_is_refused_with_http_500_is_not_waited_out(engine, flags):
    """Nor is the mistake hidden by going over to a route that ignores the field."""
    with pytest.raises(Failure, match="refuses to generate: HTTP 500: logprobs is disabled"):
        ready(engine("--refuse", "logprobs", *flags), logprobs=1)


def test_a_route_that_was_named_is_kept_to(engine):
    with pytest.raises(Failure, match="HTTP 404: only chat is served"):
        ready(engine("--chat-only"), quirks={"chat": False})


def test_another_model_than_the_first_is_asked_only_by_name(engine, tmp_path):
    endpoint = engine("--models", "embedder", "chat", "--serves", "chat")

    with pytest.raises(Failure, match=r"set served_name or request\.model: chat\."):
        ready(endpoint)
    assert ready(endpoint, quirks={"model": "chat"}).model == "chat"
    assert ready(endpoint, model="chat", stream_options=None).model == "chat"
    sent = json_lines(tmp_path / "requests.log")
    assert ["stream_options" in request for request in sent] == [True, False]


def test_a_server_without_a_list_of_models_needs_a_name(engine):
    endpoint = replace(engine("--models"), health_route="/health")

    with pytest.raises(Failure, match=r"id is unknown\. Set served_name"):
        ready(endpoint)
    assert ready(endpoint, quirks={"model": "mine"}).model == "mine"


def test_tgis_native_route_takes_a_model_as_an_adapter():
    dialect = Dialect("base", api="tgi", greedy={}).for_check({"model": "poet"})

    parameters = {"adapter_id": "poet", "max_new_tokens": 2, "details": True}
    assert dialect.request("a", 2)[1] == {"inputs": "a", "parameters": parameters}
    assert dialect.request("a", 2, chat=True)[1]["model"] == "poet"


def test_a_server_that_was_to_speak_tls_and_does_not_is_not_waited_out():
    async def refuse(reader, writer):
        await reader.read(4096)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async def wait():
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
            endpoint = Endpoint(*server.sockets[0].getsockname(), tls=replica_tls())
            await wait_until_generating(endpoint, {}, {}, 30, lambda text: None)

    with pytest.raises(Failure, match=r"^there is no connection .* does not speak TLS"):
        asyncio.run(wait())


@pytest.mark.parametrize(("flags", "is_sound"), [([], True), (["--flat"], False)])
def test_a_reranker_must_tell_texts_apart(engine, flags, is_sound):
    endpoint = engine(*flags)
    client = Client(endpoint, ready(endpoint, quirks={"api": "rerank"}), 30)
    check = {"prompt": "a b", "near": "c", "far": "b", "max_tokens": 64, "chat": False}

    samples = asyncio.run(take_samples(client, {"input_tokens": 32, "output_tokens": 0}))

    fault = None if is_sound else "it gives two texts the same score."
    assert garble_complaint(samples, "rerank") == fault
    with pytest.raises(Failure, match='nearer to the first, but has score 0 for "c"'):
        asyncio.run(pass_check(client, check))


def test_a_model_that_only_reasons_is_not_garbled_and_its_check_says_what_to_do(engine):
    endpoint = engine("--think")
    client = Client(endpoint, ready(endpoint), 30)
    check = {"prompt": "A city?", "contains": "Paris", "max_tokens": 8}

    samples = asyncio.run(take_samples(client, {"input_tokens": 32, "output_tokens": 8}))

    assert (samples, garble_complaint(samples, "openai")) == (["Paris word word"] * 2, None)
    with pytest.raises(
        Failure, match=r'is ""\. The whole reply was reasoning\. Give .* chat: true'
    ):
        asyncio.run(pass_check(client, {**check, "chat": False}))
    with pytest.raises(Failure, match=r"spent its 2 tokens on reasoning\. Raise its max_tokens"):
        asyncio.run(pass_check(client, {**check, "chat": True, "max_tokens": 2}))


def test_a_thinking_model_gets_more_room_until_it_answers_or_its_context_is_full(engine, tmp_path):
    roomy, small = (engine("--thinks-for", "300", "--context", size) for size in ("9000", "999"))
    roomy, small = (Client(endpoint, ready(endpoint), 30) for endpoint in (roomy, small))
    check = {"prompt": "A city?", "contains": "Paris", "max_tokens": 64, "chat": True}

    assert asyncio.run(pass_check(roomy, {**check, "may_think": True})).startswith("Paris")

    asked = [request["max_tokens"] for request in json_lines(tmp_path / "requests.log")]
    assert asked[2:] == [64, 256, 1024]
    with pytest.raises(Failure, match="spent its 256 tokens on reasoning"):
        asyncio.run(pass_check(small, {**check, "may_think": True}))
    with pytest.raises(Failure, match="spent its 64 tokens on reasoning"):
        asyncio.run(pass_check(roomy, check))


def test_a_reply_that_never_ends_fails_the_start_at_once(engine):
    with pytest.raises(Failure, match=r"runs far past the tokens .* must heed max_tokens"):
        ready(engine("--endless"), timeout=600)


def test_a_reply_that_ends_at_once_is_no_failure_of_a_load(engine):
    endpoint = engine("--ends-after", "0")
    client = Client(endpoint, ready(endpoint), 30)

    record = asyncio.run(client.generate("word " * 30, 16))

    assert (record.error, record.output_tokens, record.finish_reason) == (None, 0, "stop")


def test_a_route_is_not_lost_by_a_field_that_is_meant_for_another(engine):
    endpoint = engine("--refuse", "thinking", "--lax-chat")
    client = Client(endpoint, ready(endpoint, quirks={"chat": True}, thinking=False), 30)

    errors = asyncio.run(route_errors(client, ["chat", "completions", "embeddings"], []))

    assert errors == {"chat": None, "completions": None, "embeddings": "HTTP 404: {}"}


@pytest.mark.parametrize(
    ("flags", "is_open"),
    [([], False), (["--open"], True), (["--open", "/chat/completions"], True)],
)
def test_a_route_that_needs_no_key_is_found(engine, flags, is_open):
    endpoint = replace(engine(*flags, env={"API_KEY": "sesame"}), key="sesame")

    assert asyncio.run(lets_anyone_in(Client(endpoint, ready(endpoint), 30))) is is_open


def test_a_silent_stream_becomes_a_failed_record(engine):
    endpoint = listening(engine("--per-token", "3600"))
    client = Client(endpoint, Dialect("scripted"), patience=0.1)

    assert asyncio.run(client.generate("a", 2)).error == "nothing arrived for 0.1 s"


def test_a_wait_can_be_called_off_at_any_moment(caplog):
    """One that went on after its engine had died would keep the host down until the timeout."""
    endpoint = Endpoint("127.0.0.1", free_port())

    async def is_called_off(turns):
        task = asyncio.ensure_future(wait_until_generating(endpoint, {}, {}, 1, lambda text: None))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return task.cancelled()

    assert [turns for turns in range(30) if not asyncio.run(is_called_off(turns))] == []
    assert not caplog.text
