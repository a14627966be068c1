"""Waves, gates and the way back, on four hosts behind real HAProxy."""

import pytest

from tests.lab import observe
from tests.support.clients import PROMPT

pytestmark = pytest.mark.lab

FAULTS = {
    "exit 0 at start": ("start", {"exit_at_start": 0}),
    "a hang behind a healthy route": ("start", {"hang": True, "rollout": {"ready_timeout": 4}}),
    "garbled answers": ("output", {"garble": True}),
    "three times slower": ("slowdown", {"slower": 3}),
}


def test_a_good_release_and_a_bad_one_cost_no_request(pool, record_property):
    pool.release("old")
    first = pool.serve()
    assert "Wave" not in first.output
    assert "Paris" in pool.shell(first.curl_line)

    with pool.clients(tokens=30) as clients:
        pool.release("good", rollout={"wave": "50%"})
        good = pool.serve()
        pool.assert_whole("good")
        pool.release("bad", garble=True, only_on=pool.hosts[3].name, rollout={"wave": "50%"})
        pool.serve(status=1)

    record_property("streams", clients.served.total())
    assert clients.failures == []
    assert set(clients.served) == {host.name for host in pool.hosts}
    assert f"Wave 2 of 3: {pool.hosts[1].address}, {pool.hosts[2].address}" in good.output
    assert "other traffic" not in good.output
    assert pool.starts() == [["old", "good", "bad", "good"]] * 4
    pool.assert_whole("good")

    with pool.clients(tokens=30) as clients:
        pool.release("good", rollout={"wave": 3})
        pool.pyinfra("restart", "-y")
        pool.inferfleet("rollback", "-y")
    assert clients.failures == []
    pool.assert_whole("old")
    assert "rolled back already" in pool.inferfleet("rollback", "-y").stdout
    assert pool.starts() == [["old", "good", "bad", "good", "good", "old"]] * 4


@pytest.mark.parametrize("place", [0, 2], ids=["on the canary", "on a late host"])
def test_each_fault_ends_with_the_whole_fleet_on_the_old_release(pool, place):
    pool.release("old")
    pool.serve()
    culprit, old = pool.hosts[place], observe.link(pool.hosts[0], "current")

    for name, (gate, fault) in FAULTS.items():
        before = pool.starts()
        pool.release("new", only_on=culprit.name, **fault)

        failed = pool.serve(status=1)

        pool.assert_whole("old")
        added = [now[len(had) :] for had, now in zip(before, pool.starts(), strict=True)]
        assert added == [["new", "old"]] * (place + 1) + [[]] * (3 - place), name
        assert f'The rollout stopped at gate "{gate}" on {culprit.address}.' in failed.stderr
        assert f"llm is back on release {old}, and has been verified" in failed.stderr
        assert f"{pool.hosts[3].address}: llm is untouched, on release {old}" in failed.stderr
        assert [failed.row(host.address)[2:4] for host in pool.hosts] == [[old, "serving"]] * 4
        assert pool.summary(culprit.address)["gate"] == gate
        assert "--note new" in (pool.results(culprit.address) / "replica-0/launch.sh").read_text()
        assert pool.record()["hosts"][culprit.address]["gate"] == gate
        assert observe.link(culprit, "previous") is None


def test_a_key_is_rotated_in_waves_and_a_failed_rotation_is_undone(pool):
    def keys():
        return [[start["env"]["API_KEY"] for start in observe.starts(h)] for h in pool.hosts]

    def is_accepted(key):
        line = f"curl -s -H 'Authorization: Bearer {key}' {pool.gateway.address}:8080/v1/models"
        return "scripted" in pool.shell(line)

    second = 'second"#%[\\$key'
    pool.release("only", rollout={"wave": 3})
    pool.serve()
    with pool.clients() as clients:
        pool.env["LLM_KEY"] = second
        assert "~ secret API_KEY" in pool.pyinfra("serve", "--dry").output
        halfway = pool.serve("--limit", pool.hosts[0].address)
        with pool.clients(count=2) as early:
            pool.release("bad", garble=True, only_on=pool.hosts[3].name, rollout={"wave": 3})
            pool.env["LLM_KEY"] = "third-key"
            pool.serve(status=1)
    assert (clients.failures, early.failures) == ([], [])
    assert "accepts the old key while a host still has it" in halfway.output
    assert list(map(is_accepted, ("first-key", second, "third-key"))) == [True, True, False]
    assert [own[-1] for own in keys()] == [second, *["first-key"] * 3]

    pool.env["LLM_KEY"] = second
    pool.release("only", rollout={"wave": 2})
    with pool.clients() as clients:
        rotated = pool.serve("-vvv")

    assert clients.failures == []
    assert f"Wave 2 of 2: {pool.hosts[2].address}, {pool.hosts[3].address}" in rotated.output
    assert [own[-1] for own in keys()] == [second] * 4
    assert list(map(is_accepted, ("first-key", second))) == [False, True]
    assert second not in rotated.output
    for host in (*pool.hosts, pool.gateway):
        assert host.run("grep -rl first-key /opt /etc /run --exclude=starts.log", check=False) == ""


def test_a_release_that_falls_at_its_first_real_request_is_taken_back(pool):
    pool.release("old")
    pool.serve()

    with pool.clients(count=4):
        pool.release("new", exit_at_prompt=PROMPT)
        failed = pool.serve(status=1)

    assert 'stopped at gate "stability"' in failed.stderr
    pool.assert_whole("old")
    assert pool.starts()[3] == ["old"]


def test_the_retreat_ends_where_the_old_release_no_longer_starts(pool):
    script = 'test "$3" = old -a -e /srv/broken && exit 1; exec python3 engine.py --port "$0" "$@"'

    def write(note, **args):
        command = ["sh", "-c", script, "{port}", "--bind={bind}"]
        pool.write(command=command, args={"note": note, **args}, rollout={"ready_timeout": 60})

    write("old")
    pool.serve()
    try:
        for host in pool.hosts:
            host.path("/srv/broken").touch()
        write("new", **{"exit-at-start": 1, "only-on": pool.hosts[3].name})
        failed = pool.serve(status=1)
    finally:
        for host in pool.hosts:
            host.path("/srv/broken").unlink()

    assert pool.running()[:2] == ["new", "new"]
    left_with = [str(pool.record()["hosts"][host.address]["left_with"]) for host in pool.hosts]
    assert ["STUCK: llm could not be put back" in text for text in left_with] == [0, 0, 1, 1]
    assert "STUCK: llm could not be put back" in failed.stderr
    assert [failed.row(host.address)[3] for host in pool.hosts] == ["serving"] * 2 + ["failed"] * 2

    pool.pyinfra("rollback", "-y")
    assert (pool.running(), pool.proved()) == (["old"] * 4, [True] * 4)


def test_an_unreachable_host_stops_a_rollout_unless_it_is_allowed_for(pool):
    pool.release("old")
    pool.serve()
    away = pool.hosts[1]
    with away.without_sshd():
        pool.release("new", rollout={"wave": 3})
        assert pool.serve(status=1).stderr.endswith("No host was changed.\n")

        pool.release("new", rollout={"wave": 3, "max_unreachable": 1})
        assert f"Going on without {away.address}" in pool.serve(status=1).output
        report = pool.inferfleet("status", "--json", status=1).json

    assert [row["state"] for row in report["replicas"]] == [
        "serving",
        "unreachable",
        *["serving"] * 2,
    ]
    assert (pool.running(), pool.admitted()) == (["new", "old", "new", "new"], [True] * 4)
