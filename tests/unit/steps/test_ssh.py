"""ssh_config, keys and known_hosts, held to OpenSSH's own programs."""

import getpass
import os
import shutil
import subprocess

import pytest
from paramiko import HostKeys, Message, PKey

from inferfleet.errors import Failure
from inferfleet.fleet import Ssh
from inferfleet.steps import ssh
from inferfleet.steps.ssh import agent, config, host_keys, keys
from inferfleet.steps.ssh.routes import route_to
from tests.support.controller import Controller, unavailable
from tests.support.ssh import make_key, running_agent

CONFIG = """\
# A comment, and a line that ends as on Windows.
IdentityFile ~/.ssh/first\r
Include conf.d/*.conf "with space" missing
Host gpu?? !gpu13   # not that one
\tHostName=%h.Example.com
\tUser = "the ops"
\tIdentityFile "/keys/with space" # why
\tIdentityFile /keys/second
\tIdentitiesOnly yes
\tProxyJump none
Host gpu* v6
  port 2200
  ProxyJump ops@jump:2222,[fe80::1]:22
  ProxyCommand never
Host v6
  HostName fe80::1%%eth0
Host piped
  ProxyCommand nc -X connect "a b" 1
  ProxyJump never
  Include only-for-piped
Match host *.example.com !user root
  StrictHostKeyChecking yes
  ConnectTimeout 1m5
Match originalhost piped,other exec "test %n = piped"
  HostKeyAlias known
Match final host gpu01.example.com
  IdentityFile /keys/final
Match all
  User fallback
"""
INCLUDED = {
    "conf.d/2.conf": "Host inc*\nPort 2\nUser second\n",
    "conf.d/1.conf": "Host included\nPort 1\nInclude nested\n",
    "nested": "HostName 10.0.0.1\nHost nobody\n",
    "with space": "Host other\nPort 3\n",
    "only-for-piped": "Port 4\nHost *\nUser piper\n",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    if not shutil.which("ssh"):
        unavailable("these tests need OpenSSH's client")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(config, "SYSTEM_CONFIG", os.devnull)
    monkeypatch.setattr(keys, "passphrases", [])
    config.settings_for.cache_clear()
    (tmp_path / ".ssh/conf.d").mkdir(parents=True)
    yield tmp_path / ".ssh"
    config.settings_for.cache_clear()


@pytest.fixture
def answers(monkeypatch):
    """What will be typed on a terminal."""
    typed = []
    monkeypatch.setattr(keys, "has_terminal", lambda: True)
    monkeypatch.setattr(getpass, "getpass", lambda prompt: typed.pop(0))
    return typed


def route(home, text, name="box", **data):
    (home / "config").write_text(text)
    return route_to(name, data)


def labels(way):
    return [os.path.basename(offer.label) for offer in keys.offers(way).values()]


@pytest.mark.parametrize("user", [None, "root"])
@pytest.mark.parametrize(
    "name", ["gpu01", "gpu13", "gpu100", "v6", "piped", "other", "included", "inc2", "Unknown"]
)
def test_ssh_config_is_read_as_ssh_reads_it(home, name, user):
    for path, text in {"config": CONFIG, **INCLUDED}.items():
        (home / path).write_text(text)
        (home / path).chmod(0o600)
    argv = ["ssh", "-G", "-F", home / "config", *(["-l", user] if user else []), name]
    lines = [line.split(" ", 1) for line in subprocess.check_output(argv, text=True).splitlines()]
    theirs = dict(lines)

    ours = route_to(name, {"ssh_user": user})

    assert (ours.address, ours.user) == (theirs["hostname"], theirs["user"])
    assert ours.port == int(theirs["port"])
    assert ours.keys == tuple(os.path.expanduser(v) for key, v in lines if key == "identityfile")
    assert ours.identities_only == (theirs["identitiesonly"] == "yes")
    assert ours.is_strict == (theirs["stricthostkeychecking"] == "true")
    assert str(ours.timeout or "none") == theirs["connecttimeout"]
    assert ours.host_key_alias == theirs.get("hostkeyalias")
    assert (ours.command, bool(ours.via)) == (theirs.get("proxycommand"), "proxyjump" in theirs)


def test_tokens_are_filled_from_what_overrides_ssh_config(home, monkeypatch):
    monkeypatch.setenv("RUN", "/run")
    text = "HostName %h.lan\nUser a\nPort 1\nIdentityFile %d/%r@%n\nIdentityAgent ${RUN}/%h\n"

    way = route(home, text + "ProxyCommand nc %h %p 5%%", ssh_user="b", ssh_port=2)

    assert way.keys == (f"{home.parent}/b@box",)
    assert (way.agent, way.command) == ("/run/box.lan", "nc box.lan 2 5%")


def test_only_the_first_bastion_goes_by_its_own_proxy_and_none_by_the_fleet_file(home):
    text = "Host box\nProxyJump a,ops@b:2,[::1]:3\nHost a b\nProxyJump ssh://c\nHost *\nUser me\n"
    way, hops = route(home, text, ssh_user="root", ssh_port=9), []
    while way:
        hops.insert(0, f"{way.user}@{way.address}:{way.port}")
        way = way.via

    assert hops == ["me@c:22", "me@a:22", "ops@b:2", "me@::1:3", "root@box:9"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("Port ssh2", '"ssh2" is no port'),
        ("User", "this is no setting"),
        ('User "ops', "a quote is not closed"),
        ("Include config", "include each other"),
        ("Match host", "Match host has no value"),
        ("ProxyJump jump", "jump is behind itself"),
        ("ProxyJump a:b", '"a:b" is no bastion'),
    ],
)
def test_a_fault_in_ssh_config_has_its_line(home, line, fault):
    (home / "config").write_text(f"# first\n{line}\n")

    with pytest.raises(Failure, match=f"^{home}/config:2: .*{fault}"):
        ssh.host_data("box", Ssh())


def test_pyinfra_is_told_of_strictness_and_retries_and_an_address_keeps_its_case(home):
    (home / "config").write_text("Host Box\nProxyJump jump\nStrictHostKeyChecking yes\n")

    assert ssh.host_data("Box", Ssh(user="ops")) == {
        "ssh_user": "ops",
        "ssh_strict_host_key_checking": "yes",
        "ssh_connect_retries": 2,
    }
    assert ssh.address_of("Box") == "Box"


@pytest.mark.parametrize(
    "form",
    ["-t ed25519", "-t ecdsa", "-t ecdsa -m PEM", "-t ecdsa -m PKCS8", "-t rsa -b 1024"],
)
def test_a_passphrase_is_asked_until_it_is_right_and_then_tried_on_other_keys(home, answers, form):
    first, second = (make_key(home / name, "sésame", *form.split()) for name in "ab")
    way = route(home, f"IdentityFile {first}\nIdentityFile {second}\n")
    assert labels(way) == []

    answers += ["wrong", "sésame"]
    assert [key.unlock() for key in keys.locked_keys(way)] == [True, True]

    assert (labels(way), answers) == (["a", "b"], [])
    public, offer = next(iter(keys.offers(way).items()))
    signature = offer.sign_ssh_data(b"data", "rsa-sha2-512" if "rsa" in form else None)
    verifier = PKey.from_type_string(offer.get_name(), public)
    assert verifier.verify_ssh_sig(b"data", Message(signature.asbytes()))


def test_a_key_that_is_passed_over_is_not_asked_for_again(home, answers):
    make_key(home / "id_ed25519", "sesame")
    (key,) = keys.locked_keys(route(home, ""))
    answers += ["", "sesame"]

    assert (key.unlock(), key.unlock(), answers) == (False, False, ["sesame"])


def test_named_keys_come_before_the_agents_and_need_no_passphrase_if_it_has_them(home):
    other, named, picked = (make_key(home / name) for name in ("other", "named", "picked"))
    with running_agent(other, named, picked) as socket:
        subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "sesame", "-f", named], check=True)
        subprocess.run(["ssh-keygen", "-qs", other, "-I", "id", f"{named}.pub"], check=True)
        picked.unlink()
        files = "".join(f"IdentityFile {path}\n" for path in ("/gone", named, f"{picked}.pub"))
        text = f"IdentityAgent {socket}\n{files}Host only\nIdentitiesOnly yes\n"
        way = route(home, text)

        assert labels(way) == ["named", "named", "picked.pub", "the agent's keys"]
        assert "-cert-" in next(iter(keys.offers(way).values())).get_name()
        assert labels(route_to("only", {})) == ["named", "named", "picked.pub"]
        assert labels(route_to("box", {"ssh_key": str(other)})) == ["other"]
        assert keys.locked_keys(way) == []
        with pytest.raises(agent.NotSigned):
            agent.sign(socket, b"no such key", b"data", "ssh-ed25519")
    assert agent.held_keys(str(home / "no agent")) == {}


@pytest.mark.parametrize("option", ["--key=nowhere", "--port=70000", "--parallel=-1"])
def test_a_bad_option_of_pyinfra_is_refused_before_any_connection(tmp_path, option):
    controller = Controller(tmp_path, ["@local"])
    controller.write()

    refusal = controller.pyinfra("serve", "--dry", option, status=1).stderr

    assert refusal.splitlines()[-1].startswith(option.partition("=")[0])
    assert "Connecting" not in refusal


def test_all_keys_of_a_host_are_known_whatever_else_the_file_holds(home):
    a, b, c = (PKey.from_path(make_key(home / name)) for name in "abc")
    hashed = HostKeys.hash_host("[box]:2")
    lines = [("@cert-authority *", c), ("|1|bad", c), (hashed, a), ("[b?x]:2,x", b), ("*,!*:2", c)]
    text = "\n".join(f"{names} ssh-ed25519 {key.get_base64()}" for names, key in lines)
    (home / "known_hosts").write_text(text)
    files = (str(home / "known_hosts"),)

    assert host_keys.load_host_key(files, "box", 2) == [a, b]
    host_keys.record_host_key(files, "[new]:2", a)
    assert host_keys.load_host_key(files, "new", 2) == [a]
    assert (home / "known_hosts").read_text() == f"{text}\n[new]:2 ssh-ed25519 {a.get_base64()}\n"
