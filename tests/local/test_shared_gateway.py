"""What a shared gateway's configuration does to requests, in a real HAProxy."""

import json
import re
import signal
import socket
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.agent.host import system
from inferfleet.agent.service.gateways import close_gateway
from inferfleet.probe.service.gateways import streams, workers
from inferfleet.probe.service.usage import sum_lines
from tests.support import haproxy
from tests.support.controller import AWKWARD, free_port, unavailable
from tests.support.haproxy import ENGINE_KEY, backend, team
from tests.support.lab import wait_until

ODD = f"-{AWKWARD}".replace("\t\r\n", "").rstrip("\n")
TEAMS = {"all": team("key-of-all"), "interns": team("key-of-interns", services=["small"])}
HOLD = {"Hold": "1"}
MB = 1 << 20


@pytest.fixture(scope="module")
def replicas():
    if not haproxy.PROGRAM:
        unavailable("these tests need haproxy; see .ci/run")
    with ExitStack() as stack:
        yield [stack.enter_context(haproxy.echoing()) for _ in range(4)]


@pytest.fixture(scope="module")
def ports(replicas):
    return [one.server_port for one in replicas]


@pytest.fixture(scope="module")
def members(ports):
    return {
        "small:a": backend("small", ports[:1], ["small", "org/adapter", ODD]),
        "large:@local": backend("large", ports[1:2]),
        "own:c": backend("own", ports[2:3], base_path="/v3", key=""),
        "down:d": backend("down", [free_port()], admitted=False),
    }


@pytest.fixture(scope="module")
def door(members):
    with haproxy.running_gateway() as gateway:
        gateway.load(members, TEAMS, affinity=True)
        yield gateway


@pytest.fixture
def gateway(replicas):
    with haproxy.running_gateway() as made:
        yield made


@pytest.fixture
def holding(replicas):
    """Sends a request that its replica holds, until `release` is called."""

    class Holding:
        def send(self, gateway, body, key):
            before = self.count()
            sent = pool.submit(gateway.send, body, key, headers=HOLD)
            wait_until(lambda: self.count() > before or sent.done(), 10)
            return sent

        def count(self):
            return sum(len(one.held) for one in replicas)

        def release(self):
            for one in replicas:
                one.go.set()

    for one in replicas:
        one.go.clear()
        one.held.clear()
    with ThreadPoolExecutor(64) as pool:
        yield (made := Holding())
        made.release()


def form(*parts, boundary="b0und"):
    texts = (
        f"--{boundary}\r\nContent-Disposition: form-data; {h}\r\n\r\n{v}\r\n" for h, v in parts
    )
    kind = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return "".join(texts) + f"--{boundary}--\r\n", kind


def chat(*texts, model="small"):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return {
        "messages": [{"content": t, "role": r} for t, r in zip(texts, roles, strict=False)],
        "model": model,
    }


BODIES = {
    "first": '{"model":"large","messages":[]}',
    "after 10 MB of text": json.dumps(chat("x" * 10 * MB, model="large")),
    "after 10 MB of quotes": json.dumps(chat('say "a" \\' * MB, model="large")),
    "after many messages": json.dumps(chat(*["hello"] * 50_000, model="large")),
    "after deep nesting": '{"tools":' + '[{"a":' * 5000 + "1" + "}]" * 5000 + ',"model":"large"}',
    "with escapes": r'{"mod\u0065l" : "l\u0061rge"}',
    "after decoys": r'{"a":{"model":"x"},"b":"\"model\":\"x\\","c":["model"],"model":"large"}',
    "laid out": '\ufeff \r\n{\n\t"n": 1e999999999 ,\n\t"model"\t:\n"large",\n"x": null}\n',
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_goes_whole_to_its_model(door, ports, name):
    body = BODIES[name].encode()
    in_chunks = (body[start : start + 60_000] for start in range(0, len(body), 60_000))

    for reply in (door.send(content, "key-of-all").json for content in (body, in_chunks)):
        assert (reply["port"], reply["crc"]) == (ports[1], zlib.crc32(body))


_JSON = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["model", "small", "\\", '"', "}", "]"])
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["model", "role", '"']), inner),
    max_leaves=12,
)
_FIELDS = st.dictionaries(st.sampled_from(["messages", "input", "prompt", "model ", "\\"]), _JSON)


@given(_FIELDS, _FIELDS, st.sampled_from(["large", ODD]), st.booleans(), st.sampled_from([None, 1]))
def test_it_finds_the_model_that_python_finds(door, ports, before, after, model, ascii, indent):
    body = json.dumps({**before, "model": model, **after}, ensure_ascii=ascii, indent=indent)

    assert door.send(body, "key-of-all").json["port"] == ports[model == "large"]


@pytest.mark.parametrize("order", [1, -1])
def test_an_upload_goes_to_its_model(door, ports, order):
    audio = 'name="model"\r\n\r\nsmall\r\n' * 400_000
    parts = [('name="model"', "large"), ('name="file"; filename="model"', audio)]
    body, kind = form(*parts[::order])

    assert door.send(body, "key-of-all", "/v1/audio/transcriptions", kind).json["port"] == ports[1]


@pytest.mark.parametrize(
    "body",
    [
        '{"model":"small","model":"large"}',
        r'{"model":"small","m\u006fdel":"large"}',
        '{"model":"small","model":null}',
        '{"model":["small"]}',
        '{"model":"small"',
        '["model","small"]',
        '{"a":{"model":"small"}}',
        "",
    ],
)
def test_a_body_without_one_model_is_refused(door, body):
    assert door.send(body, "key-of-interns").refusal == (400, "missing_model")


def test_a_form_with_two_models_is_refused(door):
    body, kind = form(('name="model"', "small"), ("name=model", "large"))

    assert door.send(body, "key-of-interns", headers=kind).refusal == (400, "missing_model")


def test_a_key_sees_and_reaches_only_its_models(door, ports):
    def listed(key):
        return [one["id"] for one in door.send(None, key, "/v1/models").json["data"]]

    assert listed("key-of-interns") == ["small", "org/adapter", ODD]
    assert sorted(listed("key-of-all")) == sorted(
        ["small", "org/adapter", ODD, "large", "own", "down"]
    )
    assert door.send(r'{"model":"org\/adapter"}', "key-of-interns").json["port"] == ports[0]
    for model in ("org/adapter", ODD):
        assert door.send(None, "key-of-interns", f"/v1/models/{quote(model)}").json["id"] == model
    for model in ("large", "Small", "small ", "small\0", "smal", "nothing"):
        assert door.send({"model": model}, "key-of-interns").refusal == (404, "model_not_found")
    assert door.send(None, "key-of-interns", "/v1/models/large").refusal == (404, "model_not_found")


@pytest.mark.parametrize("key", [None, "key-of", "key-of-all ,x", ENGINE_KEY, "interns"])
def test_a_wrong_key_gets_nothing(door, key):
    assert door.send({"model": "small"}, key).refusal == (401, "invalid_api_key")
    assert door.send(None, key, "/v1/models").refusal == (401, "invalid_api_key")


@pytest.mark.parametrize(
    "request_line",
    [
        *("GET /metrics", "POST /invocations", "POST /v1/load_lora_adapter", "POST /v1/models"),
        *("GET /v1/completions", "TRACE /v1/completions", "POST /v1/completions/../../sleep"),
        *("GET /v1/responses/1", "DELETE /v1/models/small"),
    ],
)
def test_only_inference_is_let_through(door, request_line):
    method, path = request_line.split()

    assert door.send({"model": "small"}, "key-of-all", path, method=method).refusal == (
        404,
        "unknown_url",
    )


def test_a_replica_gets_its_own_key_and_path_and_never_the_teams(door):
    extra = {"X-Api-Key": "key-of-all"}
    keyed, keyless = (
        door.send({"model": m}, "key-of-all", headers=extra).json for m in ("small", "own")
    )

    assert keyed["headers"]["authorization"] == f"Bearer {ENGINE_KEY}"
    assert "key-of-all" not in str([keyed, keyless])
    assert (keyed["path"], keyless["path"]) == ("/v1/chat/completions", "/v3/chat/completions")


def test_too_much_and_no_replica_are_refused_in_openais_shape(door):
    body = json.dumps(chat("x" * 17 * MB)).encode()

    assert door.send(body, "key-of-all").refusal == (413, "request_too_large")
    assert door.send(iter([body]), "key-of-all").refusal == (413, "request_too_large")
    assert door.send({"model": "down"}, "key-of-all").refusal == (503, "no_replica")


def test_health_needs_no_key_and_says_whether_a_replica_is_up(gateway, members):
    gateway.load(members, TEAMS)
    assert gateway.send(None, None, "/health").status == 200
    gateway.load({"down:d": members["down:d"]}, TEAMS)
    assert gateway.send(None, None, "/health").refusal == (503, "no_replica")


def test_without_teams_it_asks_for_no_key(gateway, members, ports):
    gateway.load(members, {})

    assert gateway.send({"model": "large"}, None).json["port"] == ports[1]
    assert len(gateway.send(None, None, "/v1/models").json["data"]) == 6


def test_limits_hold_each_team_alone(gateway, members, holding):
    teams = {"few": team("a", "b", concurrent=2), "slow": team("c", requests_per_minute=5)}
    gateway.load(members, teams)
    body = {"model": "small"}

    held = [holding.send(gateway, body, key) for key in "ab"]
    assert gateway.send(body, "a").refusal == (429, "rate_limit_exceeded")
    assert gateway.send({"model": "nothing"}, "c").status == 404
    replies = [gateway.send(body, "c") for _ in range(7)]
    holding.release()

    assert [one.status for one in replies] == [200] * 5 + [429] * 2
    assert replies[-1].headers["retry-after"] == "12"
    assert [one.result().status for one in held] == [200, 200]
    assert gateway.send(body, "a").status == 200


def test_a_reload_cuts_nothing_and_an_old_connection_follows_the_new_rules(
    gateway, members, ports, holding
):
    small = {"small:a": members["small:a"]}
    gateway.load(small, {"search": team("old")})
    with closing(gateway.connect()) as first, closing(gateway.connect()) as second:
        for connection in (first, second):
            assert gateway.send({"model": "small"}, "old", over=connection).status == 200
        held = holding.send(gateway, {"model": "small"}, "old")
        gateway.load(members, {"search": team("new")})
        wait_until(lambda: "stopped" in gateway.log, 10)

        assert len(workers(gateway.folder)) == 2
        assert gateway.send({"model": "small"}, "old", over=first).status == 401
        assert gateway.send({"model": "large"}, "new", over=second).json["port"] == ports[1]
        assert streams(gateway.layout, "main", "small:a:") == 1
        holding.release()
        assert held.result().status == 200


def test_a_gateway_that_is_closing_serves_its_open_connections_itself(
    gateway, members, monkeypatch
):
    gateway.load(members, TEAMS)
    monkeypatch.setattr(system, "run", lambda *_, **__: gateway.process.send_signal(signal.SIGUSR1))
    with closing(gateway.connect()) as connection:
        assert gateway.send({"model": "small"}, "key-of-all", over=connection).status == 200
        close_gateway(gateway.layout, "main", 0)
        wait_until(lambda: "stopped" in gateway.log, 10)

        assert gateway.send({"model": "small"}, "key-of-all", over=connection).status == 200


def test_a_service_without_a_replica_is_unavailable_and_not_unknown(gateway):
    gateway.load({"small:a": backend("small", [])}, TEAMS)

    assert gateway.send({"model": "small"}, "key-of-all").refusal == (503, "no_replica")


def test_a_body_of_many_members_takes_little_more_memory_than_its_size(gateway, members):
    gateway.load(members, TEAMS)
    body = "{" + "".join(f'"key {n}":1,' for n in range(400_000)) + '"model":"small"}'

    assert gateway.send(body, "key-of-all").status == 200
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{gateway.worker}/status").read_text())
    assert int(peak[1]) * 1024 < 30 * MB + 6 * len(body)


def test_the_log_has_no_text_of_a_client_and_sums_up(gateway, members):
    gateway.load(members, TEAMS | {"slow": team("c", requests_per_minute=1)})
    forged = "secret\nrequest client=1 team=all service=a model=b route=c status=200 ms=1"
    sent = [
        *[(chat("secret"), "key-of-interns")] * 2,
        *[({"model": ODD}, "c")] * 2,
        ({"model": "large"}, "key-of-interns"),
        ({"model": forged}, "key-of-interns"),
        (chat("secret"), "secret"),
        (None, "key-of-all", "/secret?key=secret"),
        ({"model": "small"}, "key-of-all", "/v1/completions?secret"),
    ]
    for arguments in sent:
        gateway.send(*arguments)
    gateway.send(None, None, "/health")
    with socket.create_connection(("127.0.0.1", gateway.port)) as raw:
        raw.sendall(b"secret \x01 secret\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 400")
    wait_until(lambda: gateway.log.count("request client") > len(sent), 10)

    assert not re.search("secret|key-of", gateway.log)
    lines = (f"1.0 lb haproxy[1]: {line.partition('>')[2]}" for line in gateway.log.splitlines())
    rows = sum_lines(lines)["rows"]
    assert {(r["team"], r["model"]): (r["requests"], r["errors"], r["limited"]) for r in rows} == {
        ("interns", "small"): (2, 0, 0),
        ("slow", ODD): (2, 0, 1),
        ("interns", "large"): (1, 1, 0),
        ("interns", None): (1, 1, 0),
        (None, None): (2, 2, 0),
        ("all", None): (1, 1, 0),
        ("all", "small"): (1, 0, 0),
    }


def test_a_conversation_keeps_its_replica_when_another_host_leaves(gateway, ports):
    members = {f"small:{n}": backend("small", [port]) for n, port in enumerate(ports)}
    rules = "You\u2019re helpful. " * 500

    def places(*later):
        bodies = (chat(rules, [{"text": f"question {n}"}], *later) for n in range(120))
        return [gateway.send(body, "key-of-all").json["port"] for body in bodies]

    gateway.load(members, TEAMS, affinity=True)
    first = places()
    assert places("an answer", "a second question") == first
    assert min(map(first.count, ports)) >= 10

    del members["small:0"]
    gateway.load(members, TEAMS, affinity=True)
    assert {old for old, new in zip(first, places(), strict=True) if old != new} == {ports[0]}
    keyed = (chat(rules, f"{n}") | {"prompt_cache_key": "one"} for n in range(10))
    assert len({gateway.send(body, "key-of-all").json["port"] for body in keyed}) == 1


def test_one_busy_conversation_spills_over(gateway, ports, holding):
    gateway.load({"small:a": backend("small", ports)}, TEAMS, affinity=True)

    held = [holding.send(gateway, chat("system", "the same"), "key-of-all") for _ in range(40)]
    holding.release()

    # Half as many again as the mean of ten.
    assert max(Counter(one.result().json["port"] for one in held).values()) == 15


def test_an_adapter_goes_only_to_the_replicas_that_have_it(gateway, ports):
    old, new = backend("small", ports[:3]), backend("small", ports[3:], ["small", "adapter"])
    gateway.load({"small:a": old, "small:b": new}, TEAMS)

    def places(model):
        return {gateway.send({"model": model}, "key-of-all").json["port"] for _ in range(80)}

    assert (places("adapter"), places("small")) == ({ports[3]}, {*ports})


def test_its_metrics_name_each_service(door):
    with urlopen(f"http://127.0.0.1:{door.metrics_port}/metrics") as page:
        active = re.findall(r'backend_active_servers{proxy="(\w+):\w+"} (\d)', page.read().decode())

    assert dict(active) == {"small": "1", "large": "1", "own": "1", "down": "0"}
