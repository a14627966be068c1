"""Hosts as users reach them, and hosts that cannot be reached or trusted."""

import shutil
import signal
from contextlib import contextmanager

import pytest
from paramiko import HostKeys

from tests.lab import observe
from tests.support import lab
from tests.support.controller import Controller
from tests.support.ssh import ask_on_terminal, make_key, running_agent

pytestmark = pytest.mark.lab


@contextmanager
def silent(host):
    lab.run("ip", "link", "set", host.name, "down")
    try:
        yield
    finally:
        lab.run("ip", "link", "set", host.name, "up")
        lab.wait_until(host.listens)


@pytest.fixture
def user(hosts, tmp_path):
    """A controller with a home of its own and no agent, whose fleet file says nothing of SSH."""
    controller = Controller(tmp_path, [host.address for host in hosts])
    controller.env["HOME"] = str(tmp_path)
    controller.env.pop("SSH_AUTH_SOCK", None)
    controller.write()
    (tmp_path / ".ssh").mkdir()
    return controller


def configure(controller, text):
    (controller.folder / ".ssh/config").write_text(text)


def test_a_passphrase_is_asked_once_and_not_at_all_if_the_agent_has_the_key(hosts, user):
    key = shutil.copy(lab.KEY, user.folder / ".ssh/id_ed25519")
    # More than sshd lets one connection try.
    others = [make_key(user.folder / f"other{number}") for number in range(8)]
    configure(user, "User ops\n")
    with running_agent(*others, key) as with_it, running_agent(others[0]) as without_it:
        lab.run("ssh-keygen", "-p", "-a1", "-N", "sesame", "-f", key)

        refused = user.serve(status=1).output
        assert f"no terminal to ask for it on. Load it into an ssh-agent: ssh-add {key}" in refused
        assert "Interrupted" in ask_on_terminal(user, b"\x03", 128 + signal.SIGINT).output
        assert "sesame" not in user.serve("--dry", "--debug", "--key-password=sesame").output

        user.env["SSH_AUTH_SOCK"] = with_it
        user.pyinfra("serve", "--dry")
        user.env["SSH_AUTH_SOCK"] = without_it
        assert ask_on_terminal(user, b"sesame\n", 0, ["-v"]).output.count("Connected") == len(hosts)


def test_hosts_are_reached_by_two_jumps_by_a_command_and_directly(all_hosts, user):
    far, piped, near, outer, inner = all_hosts
    user.group["hosts"] = ["far", "piped", near.address]
    user.write()
    (user.folder / ".ssh/known_hosts").write_text(lab.run("ssh-keyscan", "-trsa", near.address))
    configure(
        user,
        f"""Host far
            HostName {far.address}
            ProxyJump outer,ops@{inner.address}:22
        Host piped
            HostName {piped.address}
            ProxyCommand ssh -F ~/.ssh/config -o UserKnownHostsFile=/dev/null -W %h:%p outer
        Host outer
            HostName {outer.address}
            StrictHostKeyChecking accept-new
        Host outer {near.address}
            ProxyJump none
        Host *
            ProxyJump outer
            User ops
            IdentityFile ~/.ssh/missing
            IdentityFile {make_key(user.folder / "wrong")}
            IdentityFile {lab.KEY}
        """,
    )
    hops = [(inner, outer.address), (far, inner.address), (piped, outer.address)]
    hops.append((near, lab.GATEWAY))
    before = [observe.logins(*hop) for hop in hops]

    user.inferfleet("serve", "--dry")

    assert [observe.logins(*hop) - 1 for hop in hops] == before


def test_each_failed_login_has_its_cause_and_its_fix(hosts, user):
    address = hosts[0].address
    cases = {
        "stranger": ("User nobody", f"it refused {lab.KEY} for the user nobody. Check ssh.user"),
        "closed": ("Port 1", f"port 1 of {address} refused the connection. Start sshd"),
        "behind": ("ProxyJump stranger", "Bastion stranger: it refused"),
        "beyond": ("ProxyJump good\nPort 1", f"Bastion good cannot reach port 1 of {address}."),
        "yonder": ("ProxyJump good\nPort 2", f"Bastion good cannot reach port 2 of {address}."),
        "piped": ("ProxyCommand sh -c 'echo expired >&2'", "its ProxyCommand has ended: expired."),
    }
    blocks = "".join(f"Host {name}\n{lines}\n" for name, (lines, _) in cases.items())
    configure(user, f"{blocks}Host *\nHostName {address}\nUser ops\nIdentityFile {lab.KEY}\n")
    user.group["hosts"] = list(cases)
    user.write()
    before = observe.logins(hosts[0])

    refused = user.serve(status=1).output

    assert observe.logins(hosts[0]) == before + 1
    for name, (_, message) in cases.items():
        assert f"{name}: cannot connect: {message}" in refused
    user.serve("--dry", "--limit=stranger", "--limit=closed", "--user=ops", "--port=22")


def test_an_unreachable_host_stops_serve_before_any_change(hosts, fleet_of):
    controller, away = fleet_of(hosts[:2]), hosts[1]
    controller.write()

    def assert_refused(*options):
        refused = controller.pyinfra("serve", *options, status=1)
        assert refused.output.count(f"{away.address}: cannot connect:") == 1
        assert refused.stderr.endswith("HOST, or set out in its overrides.\nNo host was changed.\n")
        assert not hosts[0].path("/opt/inferfleet").exists()

    with silent(away):
        assert_refused("-y")

    # Each run waits ten seconds for a silent host, so the rest meet one that refuses them.
    with away.without_sshd():
        assert_refused("--dry")
        controller.serve("--exclude", away.address)
        stopped = controller.pyinfra("stop", "-y", status=1)
        alone = controller.serve("--limit", away.address, status=1)

    assert [stopped.row(host.address)[3] for host in hosts[:2]] == ["stopped", "unreachable"]
    assert "pyinfra error" not in alone.output
    assert f"{away.address}: cannot connect:" in alone.output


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
