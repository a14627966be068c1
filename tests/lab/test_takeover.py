"""Cards and ports that something else has: a server of the user's, or a dropped service."""

import shutil

import pytest

from tests.lab import observe
from tests.support import accelerated
from tests.support.controller import ENGINE

pytestmark = pytest.mark.lab

HOLD = "flock --no-fork /etc/standin-cards/0"


@pytest.fixture
def carded(hosts, fleet_of):
    """A controller for three hosts with one card each."""
    for host in hosts:
        accelerated.dress(host, "nvidia", cards=1)
    controller = fleet_of(hosts)
    controller.group["accelerator"] = {"kind": "nvidia"}
    yield controller
    for host in hosts:
        host.run("pkill -f '[m]ine.py'; rm -rf /srv/mine", check=False)
        accelerated.undress(host)


def on_the_card(controller, **settings):
    command = [*HOLD.split(), "python3", "engine.py", "--port", "{port}"]
    return controller.service(command=command, **settings)


def test_a_server_started_by_hand_is_taken_over_in_waves(hosts, carded):
    start = f"cd /srv/mine && exec {HOLD} python3 mine.py --port {carded.port}"
    for host in hosts:
        host.path("/srv/mine").mkdir()
        shutil.copy(ENGINE, host.path("/srv/mine/mine.py"))
        host.run(f"systemd-run sh -c '{start}'")
        assert observe.answers(host, carded.port)

    def serve(rollout, status, **args):
        rollout = {"ready_timeout": 60, **rollout}
        carded.write_services(llm=on_the_card(carded, rollout=rollout, args=args))
        return carded.serve(status=status)

    def by_hand():
        return [host.run("pgrep -f '[m]ine.py'", check=False) for host in hosts]

    pids = by_hand()
    assert "set rollout.replaces" in serve({}, status=1).output

    misses = serve({"replaces": "pkill -f other.py", "restores": "true", "ready_timeout": 2}, 1)
    assert "card 0 stays in use after the stop. rollout.replaces exited with" in misses.output
    assert by_hand() == pids

    # It would end inferfleet's own agent too.
    takeover = {"replaces": "pkill -f python3", "restores": start}
    undone = serve(takeover, 1, garble=True, **{"only-on": hosts[1].name})
    assert "the server that it replaced was started again" in undone.stderr
    assert [now == pid for now, pid in zip(by_hand(), pids, strict=True)] == [False, False, True]
    assert all(by_hand())

    assert f"Wave 3 of 3: {hosts[2].address}" in serve(takeover, status=0).output
    assert by_hand() == [""] * 3
    assert "takes over" not in serve(takeover, status=0, note="later").output


def test_a_renamed_service_gets_the_cards_and_gives_them_back_if_it_fails(hosts, carded):
    carded.write_services(old=on_the_card(carded))
    carded.serve()

    carded.write_services(llm=on_the_card(carded, args={"garble": True, "only-on": hosts[1].name}))
    assert "old: it has left the fleet file, and still holds card 0" in (
        carded.inferfleet("status", status=1).stdout
    )
    carded.serve(status=1)
    assert [len(observe.starts(host, service="old")) for host in hosts] == [2, 2, 1]
    assert [observe.unit(host, "ActiveState") for host in hosts] == ["inactive"] * 3

    carded.write_services(llm=on_the_card(carded))
    carded.serve()
    rows = carded.inferfleet("status", "--json").json["replicas"]
    assert [(row["service"], row["state"]) for row in rows] == [
        ("llm", "serving"),
        ("old", "stopped"),
    ] * 3
