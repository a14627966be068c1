"""Waves, the way back, routing and differences: all that a rollout decides without a host."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.fleet import Rollout
from inferfleet.fleet.lock import Blob, RuntimePin, Target
from inferfleet.plan.gateway.routing import Backend, Listener, Routing
from inferfleet.plan.host.survey import Checkpoint, ObservedService
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.drift import differences
from inferfleet.plan.rollout.rollback import next_rollout, plan_rollback
from inferfleet.plan.rollout.waves import side_by_side, sizes, waves
from inferfleet.plan.software.versions import Versions
from inferfleet.plan.validate.checks import shrinking_warnings
from inferfleet.probe.layout import Layout
from tests.support.certificates import write_certificate
from tests.support.rendering import CPU
from tests.unit.plan.test_plan import host_serving, spec


@pytest.mark.parametrize(
    ("settings", "hosts", "lengths"),
    [
        ([{}], 4, [1, 1, 1, 1]),
        ([{}], 10, [1, 2, 2, 2, 2, 1]),
        ([{"canary": "20%", "wave": "100%"}], 10, [2, 8]),
        ([{"canary": 0, "wave": 3}], 4, [3, 1]),
        ([{"canary": 9, "wave": 0}], 2, [2]),
        ([{"canary": 0, "wave": 2}, {"canary": 1, "wave": 3}], 5, [1, 2, 2]),
    ],
)
def test_waves_are_as_large_as_the_most_careful_service_allows(settings, hosts, lengths):
    cut = waves(range(hosts), *sizes([Rollout(**one) for one in settings], hosts))

    assert list(map(len, cut)) == lengths


@given(st.integers(0, 40), st.integers(0, 9), st.integers(1, 9))
def test_waves_hold_each_host_once_and_in_order(hosts, canary, wave):
    cut = waves(range(hosts), canary, wave)

    assert [host for one in cut for host in one] == list(range(hosts))
    assert all(0 < len(one) <= wave for one in cut[bool(canary) :])


def test_groups_go_side_by_side():
    assert side_by_side([[["a"], ["b", "c"]], [["x"]]]) == [["a", "x"], ["b", "c"]]


def mark(release, rollout, kind="serve"):
    fields = {
        "manifest": {},
        "proof": release and {"key": "k"},
        "state": {},
        "has_same_secrets": True,
    }
    return Checkpoint(kind=kind, rollout=rollout, current=release, release=release, **fields)


def on(release, last=None, before=None, ended=None):
    return ObservedService(
        current=release, last=last, before=before, ended=ended, proof={"key": "k"}
    )


@pytest.mark.parametrize(
    ("fleet", "goals"),
    [
        pytest.param([on("B", mark("A", "2"))] * 2, ["A", "A"], id="a whole rollout"),
        pytest.param([on("B", mark("A", ""))] * 2, ["A", "A"], id="from before checkpoints"),
        pytest.param([on("B", mark("A", "2")), on("A", mark("Z", "1"))], ["A", "-"], id="a canary"),
        pytest.param([on("B", mark("A", "2")), on("B", mark("A", "3"))], ["A", "A"], id="two runs"),
        pytest.param([on("B", mark("A", "2")), on("B")], ["A", None], id="a host that was added"),
        pytest.param([on("A", mark("A", "2")), on("A", mark("Z", "1"))], ["A", "-"], id="a driver"),
        pytest.param([on("A", mark("B", "2", "rollback"))] * 2, ["-", "-"], id="done already"),
        pytest.param(
            [on("A", mark("B", "3", "rollback")), on("B", mark("A", "2"))],
            ["-", "A"],
            id="done on one",
        ),
        pytest.param(
            [on("A", mark("A", "3"), mark("B", "3", "rollback")), on("B", mark("A", "2"))],
            ["A", "A"],
            id="interrupted on the newer",
        ),
        pytest.param(
            [on("A", mark("A", "2"), mark("B", "3", "rollback")), on("B", mark("A", "3"))],
            ["A", "A"],
            id="interrupted on the older",
        ),
        pytest.param(
            [
                on("B", mark("A", "2"), ended=("serve", "2")),
                on("B", mark("Z", "1"), mark("A", "2")),
            ],
            ["A", "A"],
            id="a rollout that was interrupted in closing",
        ),
        pytest.param(
            [on("A", mark("Z", "1"), ended=("rollback", "2")), on("A", mark("Z", "1"))],
            ["-", "-"],
            id="an unfinished rollout has been undone",
        ),
    ],
)
def test_a_rollback_undoes_the_newest_rollout_and_no_other(fleet, goals):
    seen = {(f"host{number}", "llm"): one for number, one in enumerate(fleet)}

    way = plan_rollback(seen, seen)

    found = (way.goals.get(place, mark("-", "")) for place in seen)
    assert [goal and goal.release for goal in found] == goals
    assert not way.is_cut_short


def test_a_rollback_leaves_a_service_that_the_newest_rollout_did_not_change():
    seen = {("a", "llm"): on("B", mark("A", "2")), ("a", "embed"): on("Y", mark("X", "1"))}
    assert list(plan_rollback(seen, seen).goals) == [("a", "llm")]

    seen["a", "new"] = on("N", mark(None, "3"))
    assert (plan_rollback(seen, seen).goals, plan_rollback(seen, seen).newcomers) == ({}, ["new"])

    seen["a", "new"] = on("N", before=mark(None, "3"))
    assert (plan_rollback(seen, seen).goals, plan_rollback(seen, seen).is_cut_short) == ({}, True)


NOON = datetime(2026, 5, 1, 12, tzinfo=UTC).timestamp()
TOMORROW = "20260502-120059-ffff"


@pytest.mark.parametrize(
    ("fleet", "clocks", "count"),
    [
        pytest.param([], [NOON], "20260501-120000", id="hosts that were just added"),
        pytest.param([on("B", mark("A", ""))], [NOON], "20260501-120000", id="before checkpoints"),
        pytest.param([], [0, NOON, NOON * 2], "20260501-120000", id="two wrong clocks"),
        pytest.param([on("B", mark("A", TOMORROW))], [NOON], "20260502-120100", id="a closed one"),
        pytest.param(
            [on("B", None, mark("A", TOMORROW))], [0], "20260502-120100", id="an open one"
        ),
        pytest.param(
            [on("A"), on("A", ended=("rollback", TOMORROW))],
            [NOON, NOON],
            "20260502-120100",
            id="one that was undone",
        ),
    ],
)
def test_a_rollout_counts_on_from_what_the_hosts_hold(fleet, clocks, count):
    assert next_rollout(fleet, clocks, run="20990101-000000-0a1b") == f"{count}-0a1b"


def routing(**keys):
    members = {
        host: Backend(address="10.0.0.1", ports=[8000, 8001], health_route="/health", key=key)
        for host, key in keys.items()
    }
    front = Listener(bind="::", port=80)
    return Routing(fleet="f", front=front, keys=["old", "new"], members=members)


def test_draining_a_host_takes_no_reload_but_outlasts_a_restart():
    whole, folder = routing(a="old", b="old"), Layout().gateway("llm")
    drained = whole.draining("a")

    assert drained.layout_id(folder) == whole.layout_id(folder)
    assert [name.partition("/")[2] for name in drained.open_servers] == ["b:8000", "b:8001"]
    assert "server a:8001 10.0.0.1:8001 disabled\n" in drained.config(folder)


def test_replicas_that_speak_tls_are_a_backend_of_their_own():
    plain, folder = routing(a="old", b="old"), Layout().gateway("llm")
    mixed = plain.with_member("b", plain.members["b"].model_copy(update={"tls": True}))

    _, *backends = mixed.config(folder).split("\nbackend ")

    assert "ssl" not in plain.config(folder)
    assert [("server b:" in one, "rise 1 ssl verify none\n" in one) for one in backends] == [
        (False, False),
        (True, True),
    ]


def test_an_old_key_is_accepted_only_while_a_reachable_host_serves_with_it():
    mixed = routing(a="new", b="old")

    assert mixed.without_old_keys([], "new").keys == ["old", "new"]
    assert mixed.without_old_keys(["b"], "new").keys == ["new"]
    assert routing(a="old").without_old_keys([], "new").keys == ["old"]


def test_differences_show_flags_and_variables_and_hide_secrets():
    env = {"GONE": "1", "HF_TOKEN": "hf_plain", "MOVED": "now\nsecret", "URL": "http://u:pw@a/"}
    old = spec(args={"threads": 2}, env=env)
    launch = old.release(Layout()).files["launch-0.sh"].content.decode()
    env = {"HF_TOKEN": "hf_other", "MOVED": {"env": "MOVED"}, "URL": "http://u:pw@b/"}
    new = replace(old, service=spec(args={"threads": 4, "x": {"password": 'a"b'}}, env=env).service)

    lines = differences(Deployment(new, {"MOVED": "now\nsecret"}, host_serving(old, launch=launch)))

    assert sorted(lines) == [
        "+ --threads 4",
        """+ --x '{"password":"***"}'""",
        "+ export HF_TOKEN=***",
        "+ export URL=http://u:***@b/",
        "- --threads 2",
        "- export GONE=1",
        "- export HF_TOKEN=***",
        "- export MOVED='***\n***'",
        "- export URL=http://u:***@a/",
        "~ secret MOVED",
    ]


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"gateway": "gw[1-2]"}, "gateway.host: a gateway runs on one host"),
        ({"gateway": {"host": "a", "port": 8000}}, 'gateway.port: "llm" has port 8000 there'),
        ({"gateway": "gw", "bind": "127.0.0.1"}, "bind: behind a gateway"),
        ({"gateway": {"host": "gw", "network": "lan"}}, 'gateway.network: "lan" is not a network'),
        ({"gateway": True}, "gateway: this is no switch. Give its host"),
        ({"gateway": "pool"}, 'gateway: "pool" is a group'),
        ({"rollout": {"max_slowdown": False}}, "rollout.max_slowdown: write a share"),
        ({"gateway": {"port": 80}}, "gateway.host: this key is required"),
        ({"rollout": {"restores": "x"}}, "rollout.restores: there is nothing to restore"),
        ({"rollout": {"wave": "a few"}}, 'rollout.wave: "a few" is not allowed'),
        ({"workload": {"limits": {"ttft": 5}}}, "workload.limits.ttft: unknown key. Did you mean"),
    ],
)
def test_settings_that_cannot_work_are_refused(render, settings, refusal):
    assert render.refusal("llamacpp", CPU, model="a/b", **settings).startswith(refusal)


@pytest.fixture
def with_tls(render, tmp_path):
    write_certificate(tmp_path, "good")
    write_certificate(tmp_path, "old", days=-1)
    both = (tmp_path / "good.key").read_text() + (tmp_path / "good.crt").read_text()
    (tmp_path / "both.pem").write_text("\ufeff" + both, newline="\r\n")
    return lambda tls: render("llamacpp", CPU, model="a/b", gateway={"host": "gw", "tls": tls})


def test_a_certificate_may_hold_its_key_and_a_key_that_is_elsewhere_is_a_warning(with_tls):
    assert "gateway.tls" not in with_tls("both.pem").warnings
    assert "gateway.tls" not in with_tls({"certificate": "good.crt", "key": "good.key"}).warnings
    assert "gateway.tls.key" in with_tls({"certificate": "good.crt", "key": "far.key"}).warnings


@pytest.mark.parametrize(
    ("tls", "refusal"),
    [
        ("none.crt", "cannot read"),
        ("good.crt", "name a private key"),
        ({"certificate": "good.key", "key": "good.key"}, "holds no certificate"),
        ({"certificate": "good.crt", "key": "old.key"}, "not the key of the first certificate"),
        ({"certificate": "old.crt", "key": "old.key"}, "it expired on"),
    ],
)
def test_an_unusable_certificate_is_refused_on_the_controller(with_tls, tls, refusal):
    with pytest.raises(Failure, match=refusal):
        with_tls(tls)


def test_a_slowdown_may_be_a_percentage():
    assert Rollout(max_slowdown="12.5%").max_slowdown == 0.125


def test_a_pasted_private_key_is_refused_and_not_repeated(render):
    tls = {"certificate": "a.crt", "key": "-----BEGIN PRIVATE KEY-----\nhush"}

    with pytest.raises(Failure, match="keep the secret out") as caught:
        render("llamacpp", CPU, model="a/b", gateway={"host": "gw", "tls": tls})

    assert "hush" not in str(caught.value)


def test_a_smaller_workload_warns_if_it_makes_the_server_smaller():
    def warnings(**settings):
        old = spec(workload={"concurrency": 8})
        host = host_serving(old)
        host.services["llm"].proof = {"workload": old.service.load}
        return list(shrinking_warnings(Deployment(spec(**settings), {}, host)))

    assert "so will the server" in warnings(workload={"concurrency": 2})[0][1]
    assert not warnings(workload={"concurrency": 16})
    assert not warnings(workload={"concurrency": 2}, args={"parallel": 8, "ctx-size": 16384})


def test_an_upgrade_is_told_in_versions():
    def versions(engine, torch):
        names = (f"vllm-{engine}-py3-none-any.whl", f"torch-{torch}-py3-none-any.whl")
        wheels = [Blob(name=name, size=1, sha256="0" * 64) for name in names]
        runtime = {"id": f"vllm-{torch}hash", "installed": {"version": engine}}
        model = {"id": "m-1", "asked": "org/m", "commit": "c" * 40}
        manifest = {"engine": "vllm", "runtime": runtime, "model": model, "ports": [1]}
        return Versions("id", manifest, RuntimePin(asked="x", target=Target(), wheels=wheels))

    old, new = versions("0.29.0", "2.9"), versions("0.30.0", "2.10")

    assert list(old.changes_to(new)) == [
        "~ engine vllm 0.29.0 -> vllm 0.30.0",
        "~ package torch 2.9 -> 2.10",
        "~ package vllm 0.29.0 -> 0.30.0",
    ]
    assert old.renamed_in("PATH=/vllm-2.9hash/bin", new) == "PATH=/vllm-2.10hash/bin"
    signed = RuntimePin(
        asked="indexes https://a.example/?token=sesame; python 3.11", target=Target()
    )
    assert "sesame" not in Versions("id", {"engine": "command"}, signed).engine
    assert new.model == "org/m at cccccccccc"
