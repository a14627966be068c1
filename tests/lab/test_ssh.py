"""Hosts that cannot be reached, or cannot be trusted."""

import pytest
from paramiko import HostKeys

from tests.lab import observe
from tests.support import lab

pytestmark = pytest.mark.lab


@pytest.fixture
def silent_host(hosts):
    lab.run("ip", "link", "set", hosts[1].name, "down")
    yield hosts[1]
    lab.run("ip", "link", "set", hosts[1].name, "up")
    lab.wait_until(hosts[1].listens)


def test_an_unreachable_host_stops_serve_before_any_change(hosts, fleet_of, silent_host):
    controller = fleet_of(hosts[:2])
    controller.write()

    for options in (["-y"], ["--dry"]):
        refused = controller.pyinfra("serve", *options, status=1)
        assert refused.output.count(f"{silent_host.address}: cannot connect:") == 1
        assert refused.stderr.endswith("--exclude HOST.\nNo host was changed.\n")
    assert not hosts[0].path("/opt/inferfleet").exists()

    controller.serve("--exclude", silent_host.address)
    stopped = controller.pyinfra("stop", "-y", status=1)
    assert [stopped.row(host.address)[3] for host in hosts[:2]] == ["stopped", "unreachable"]

    alone = controller.serve("--limit", silent_host.address, status=1)
    assert "pyinfra error" not in alone.output
    assert f"{silent_host.address}: cannot connect:" in alone.output


@pytest.mark.parametrize(
    "known_hosts",
    [
        "{host} {key}\n",
        "@cert-authority *.example.com {key}\n{hashed} {key}\n",
        "bad x y\n{host}   {key}\n",
        "other,10.213.* {key}\n",
    ],
)
def test_a_changed_host_key_is_refused(hosts, fleet_of, known_hosts):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write()
    other_key = " ".join(lab.KEY.with_suffix(".pub").read_text().split()[:2])
    known = known_hosts.format(
        host=host.address, hashed=HostKeys.hash_host(host.address), key=other_key
    )
    (controller.folder / "known_hosts").write_text(known)
    commands = observe.ssh_commands(host)

    refused = controller.serve(status=1)

    assert f"Host key for {host.address} does not match" in refused.stderr.splitlines()[-2]
    assert observe.ssh_commands(host) == commands
    assert (controller.folder / "known_hosts").read_text() == known


def test_ssh_config_is_followed_and_its_strictness_kept(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    controller.env["HOME"] = str(controller.folder)
    controller.group = {"hosts": ["box"]}
    controller.write()
    config = controller.folder / ".ssh/config"
    config.parent.mkdir()
    alias = f"Host box\nHostName {hosts[0].address}\nUser ops\nIdentityFile {lab.KEY}\n"

    config.write_text(alias + "StrictHostKeyChecking yes\n")
    assert "No host key for" in controller.pyinfra("serve", "--dry", status=1).output

    config.write_text(alias)
    controller.pyinfra("serve", "--dry")
    assert hosts[0].address in (controller.folder / ".ssh/known_hosts").read_text()


def test_a_host_without_python_is_told_so(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    controller.write()
    hosts[0].run("mv /usr/bin/python3 /usr/bin/python3.away")
    try:
        assert "Install python3, 3.9 or newer" in controller.serve(status=1).output
    finally:
        hosts[0].run("mv /usr/bin/python3.away /usr/bin/python3")


def test_a_talkative_login_script_does_no_harm(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    controller.write()
    script = hosts[0].path("/home/ops/.bashrc")
    original = script.read_text()
    script.write_text("printf 'Welcome \\377 {'\n")
    try:
        assert controller.serve().row(hosts[0].address)[3] == "serving"
    finally:
        script.write_text(original)
