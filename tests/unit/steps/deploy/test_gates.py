"""Releases that start, and fail as clients would meet them."""

import json
from functools import partial

from tests.support.memory.fleet import PORT, WORKLOAD

LONG = {"input_tokens": 32, "output_tokens": 16, "concurrency": 4}
KEY = {"env": "LLM_KEY"}


def fails_at(gate, fleet, **settings):
    fleet.release("new", **settings)
    output = fleet.serve(status=1).output
    assert f'stopped at gate "{gate}"' in output
    return output


def measurements(fleet):
    return fleet.requests.count(("node1", "benchmark"))


def test_a_release_is_held_to_what_the_previous_one_did_even_if_its_proof_does_not_say(fleet):
    host = fleet["node1"]
    sound = {"prose": True, "embeds": True, "workload": LONG, "rollout": {"max_slowdown": None}}
    fleet.release("old", **sound)
    fleet.serve()
    good = host.link("current")
    (file,) = host.root.glob("services/llm/proofs/*/proof.json")
    proof = json.loads(file.read_text())
    assert proof.pop("routes") == ["chat", "completions", "embeddings"]
    assert proof.pop("under_load")["flaws"] == {}
    file.write_text(json.dumps(proof))

    looping = fails_at("output", fleet, **sound, garbles="long", garbage=" the")
    assert "under load its output repeats itself in" in looping

    spoilt = fails_at("output", fleet, **sound, garbles="after long")
    assert "after the load, its output has hardly a letter" in spoilt

    dead = fails_at("routes", fleet, **sound, dead_route="/v1/chat/completions")
    assert f"on the chat route, as release {good} did: HTTP 500: the template is broken" in dead
    assert host.link("current") == good

    dropped = {"max_slowdown": None, "drops_routes": "embeddings"}
    fleet.release("new", prose=True, workload=LONG, rollout=dropped)
    fleet.serve()


def test_a_first_release_that_gives_one_sign_under_load_fails(fleet):
    output = fails_at("output", fleet, workload=LONG, garbles="overlapping")

    assert "under load its output repeats one sign in" in output


def test_a_wrong_answer_fails_its_check(serving):
    fleet = serving()

    output = fails_at("checks", fleet, answer="Lyon")

    assert 'should contain "Paris", but is "Lyon word word"' in output
    fleet.assert_whole("old")


def test_failed_requests_fail_the_run_and_are_brought_home(fleet):
    # Readiness, two samples, the check, two routes, and the warm-up.
    before_benchmark, workload = 1 + 2 + 1 + 2 + 7, WORKLOAD | {"requests": 8}

    output = fails_at("requests", fleet, workload=workload, fails_from_request=before_benchmark + 6)

    assert "3 of 8 benchmark requests failed: the cache is full" in output
    summary = fleet.summary("node1")
    assert (summary["failed"], summary["state"]) == (3, "failed")
    records = (fleet.results("node1") / "replica-0/requests.jsonl").read_text().splitlines()
    assert [json.loads(record)["error"] for record in records].count("the cache is full") == 3


def test_the_replica_that_fails_is_named_with_its_own_log(fleet):
    output = fails_at("requests", fleet, replicas=2, fails_from_request=9, only_at_port=PORT + 1)

    assert "llm: replica 1: " in output
    assert f"has failed on port {PORT + 1}" in output


def test_a_server_that_ignores_its_key_is_stopped_if_the_network_can_reach_it(fleet):
    output = fails_at("api_key", fleet, api_key=KEY, ignores_key=True, bind="0.0.0.0")

    assert "answers a request without the api_key, and listens on 0.0.0.0" in output
    assert fleet["node1"].engine() is None
    fleet.release("new", api_key=KEY, ignores_key=True)
    assert "any user of its host can use the model" in fleet.serve().output


def test_a_port_that_is_taken_during_the_switch_is_a_gate(serving):
    fleet = serving()
    fleet.at("await_ports", partial(fleet["node1"].taken_ports.add, PORT + 1))

    assert f"port {PORT + 1} is in use after the stop" in fails_at("ports", fleet, port=PORT + 1)
    fleet.assert_whole("old")


def test_a_host_that_the_gateway_cannot_reach_is_not_admitted(serving):
    fleet = serving(2, gateway=True)
    fleet.at("require_reach", partial(fleet.behave, "new", keeps_loading=True))

    assert f"the gateway gets no answer from 192.0.2.1:{PORT}" in fails_at("gateway", fleet)
    assert fleet.served == {("node1", "old"), ("node2", "old")}
    fleet.assert_whole("old")


def test_a_playbook_s_own_step_is_a_gate_even_if_it_breaks(serving):
    fleet = serving()
    step = "def is_polite(server): server.ask('Hello')[9]"
    own = fleet.playbook(step, "steps.stage(plan)", "steps.roll_out(plan, [is_polite])")
    fleet.release("new")

    failed = fleet.pyinfra(own, "-y", status=1, shows_traceback=True)

    assert 'stopped at gate "is_polite"' in failed.output
    assert "IndexError" in failed.output
    fleet.assert_whole("old")


class TestSpeed:
    def test_a_latency_limit_fails_after_three_measurements(self, fleet):
        output = fails_at("latency", fleet, workload=WORKLOAD | {"limits": {"tpot_ms": 40}})

        assert "p99 time per output token was 50.0 ms at best in 3 measurements" in output

    def test_one_slow_measurement_is_repeated_and_forgiven(self, serving):
        fleet = serving()
        fleet.release("new", slower=2)
        fleet.at("benchmark", partial(fleet.behave, "new"), nth=2)

        assert "measuring again, as gate slowdown is inconclusive" in fleet.serve().output
        assert measurements(fleet) == 2

    def test_five_measurements_that_leave_a_doubt_pass_with_a_warning(self, serving):
        fleet = serving()
        fleet.release("new")
        for nth, slower in enumerate([1.3, 3, 1.3, 3, 1.3], 1):
            fleet.at("benchmark", partial(fleet.behave, "new", slower=slower), nth=nth)

        assert "It passes, because noise could explain that." in fleet.serve().output
        assert measurements(fleet) == 5

    def test_other_traffic_condemns_nothing_and_is_no_baseline(self, serving):
        fleet = serving()
        fleet["node1"].has_other_traffic = True
        fleet.release("busy", slower=2)
        assert "It passes, because other traffic could explain that." in fleet.serve().output

        fleet["node1"].has_other_traffic = False
        output = fails_at("slowdown", fleet, slower=4)

        assert "it is 50% slower: 10.0 tokens/s in 3 measurements, against 20.0" in output

    def test_a_host_that_has_become_slower_fails_only_one_rollout(self, serving):
        fleet = serving()
        fleet.behave("old", slower=2)

        assert "does 20.0 tokens/s now" in fails_at("slowdown", fleet, slower=2)

        assert "20.0 tokens/s (+0%)" in fleet.serve().output

    def test_a_new_workload_is_measured_on_the_old_release_first(self, serving):
        fleet = serving()

        output = fails_at("slowdown", fleet, slower=2, workload=WORKLOAD | {"concurrency": 1})

        assert "10.0 tokens/s in 3 measurements, against 20.0" in output
