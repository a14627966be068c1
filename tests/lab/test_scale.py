"""What a large fleet needs: a bastion, and no waiting for the slowest host."""

import pytest

from tests.lab import observe
from tests.support import lab

pytestmark = pytest.mark.lab


def test_hosts_share_one_login_to_their_bastion_and_come_back_when_it_drops(all_hosts, fleet_of):
    *behind, bastion = all_hosts
    controller = fleet_of(behind)
    controller.jump_through(bastion, behind)
    controller.write(args={"load-seconds": 3})
    before = observe.logins(bastion)

    serving = controller.start(controller.playbook_argv("serve", "-y"))
    lab.wait_until(lambda: all(map(observe.starts, behind)))
    assert observe.logins(bastion) == before + 1
    bastion.run("pkill -9 -u ops sshd")
    served = controller.finish(serving)

    assert [served.row(host.address)[3] for host in behind] == ["serving"] * 4
    assert observe.logins(bastion) == before + 2
    assert all(observe.logins(host, bastion.address) >= 2 for host in behind)

    known = controller.folder / ".ssh/known_hosts"
    other_key = " ".join(lab.KEY.with_suffix(".pub").read_text().split()[:2])
    known.write_text(f"{bastion.address} {other_key}\n")
    refused = controller.serve(status=1).output
    known.unlink()
    assert "cannot connect: Bastion jump: Host key for server" in refused
    assert observe.logins(bastion) == before + 2


def test_a_host_that_is_held_up_keeps_no_other_from_staging_but_all_from_switching(hosts, fleet_of):
    slow, quick = hosts[:2]
    controller = fleet_of([slow, quick])
    controller.write()
    # As the agent of a controller that has died does, until it has finished its change.
    slow.run(
        """mkdir /opt/inferfleet; echo '{"abandoned": true}' >/opt/inferfleet/lock; """
        "systemd-run --unit=holder flock /opt/inferfleet/lock sleep 600"
    )

    serving = controller.start(controller.playbook_argv("serve", "-y"))
    try:
        lab.wait_until(lambda: any(quick.path(observe.SERVICE).glob("releases/[!.]*")))
        assert (observe.stored(slow, "models"), observe.starts(quick)) == ([], [])
    finally:
        slow.run("systemctl stop holder")
        controller.finish(serving)

    assert [len(observe.starts(host)) for host in (slow, quick)] == [1, 1]


def test_what_an_engine_has_compiled_into_its_home_outlasts_releases(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    script = 'mkdir -p ~/.cache; echo "$2" >>~/.cache/graphs; exec python3 engine.py --port "$1"'
    for note in ("first", "second", "third"):
        controller.write(command=["sh", "-c", script, "sh", "{port}", note])
        controller.serve()

    assert host.run("cat ~inferfleet/.cache/graphs").split() == ["first", "second", "third"]
