"""Rollouts under real traffic, on four hosts behind real HAProxy."""

import pytest

from tests.lab import observe

pytestmark = pytest.mark.lab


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


def test_haproxy_takes_both_keys_while_one_is_rotated(pool):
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
        pool.serve("--limit", pool.hosts[0].address)
    assert clients.failures == []
    assert list(map(is_accepted, ("first-key", second, "third-key"))) == [True, True, False]

    with pool.clients() as clients:
        rotated = pool.serve("-vvv")

    assert clients.failures == []
    assert [own[-1] for own in keys()] == [second] * 4
    assert list(map(is_accepted, ("first-key", second))) == [False, True]
    assert second not in rotated.output
    for host in (*pool.hosts, pool.gateway):
        assert host.run("grep -rl first-key /opt /etc /run --exclude=starts.log", check=False) == ""
