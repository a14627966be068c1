"""Revoked host keys, held to what OpenSSH's client does with the same files and server."""

import socket
import subprocess
import threading
from contextlib import suppress

import paramiko
import pytest

from inferfleet.errors import Failure
from inferfleet.steps.ssh.connections import Dialer
from inferfleet.steps.ssh.routes import route_to
from tests.support.ssh import make_key
from tests.unit.steps.test_ssh import home as home


class Server(paramiko.ServerInterface):
    """Lets anyone in, and counts them."""

    def __init__(self, key):
        self.key, self.logins = key, 0
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with suppress(OSError):
            while True:
                transport = paramiko.Transport(self.socket.accept()[0])
                transport.add_server_key(self.key)
                transport.start_server(threading.Event(), self)

    def check_auth_none(self, username):
        self.logins += 1
        return paramiko.AUTH_SUCCESSFUL


@pytest.fixture
def server(home):
    server = Server(paramiko.PKey.from_path(make_key(home / "host")))
    yield server
    server.socket.shutdown(socket.SHUT_RDWR)
    server.socket.close()


@pytest.mark.parametrize(
    ("target", "setting", "text", "is_revoked"),
    [
        ("box", "UserKnownHostsFile", "@revoked * {key}", True),
        ("box", "UserKnownHostsFile", "{name} {key}\n  @revoked {name}\t{key} stolen", True),
        ("box", "UserKnownHostsFile", "@revoked {hashed} {key}", True),
        ("box", "HostKeyAlias old\nUserKnownHostsFile", "@revoked old {key}", True),
        ("box", "GlobalKnownHostsFile", "@revoked * {key}", True),
        ("box", "RevokedHostKeys", "{other}\n{key} stolen", True),
        ("box", "RevokedHostKeys", "KRL {key}", True),
        ("behind", "UserKnownHostsFile", "@revoked * {key}", True),
        ("box", "UserKnownHostsFile", "@revoked * {other}\n@revoked\n@revoked * x y", False),
        ("box", "UserKnownHostsFile", "@revoked elsewhere {key}\n#@revoked * {key}", False),
        ("box", "UserKnownHostsFile", "@revoked *,!{name} {key}", False),
        ("box", "RevokedHostKeys", "{other}\n# {key}", False),
        ("box", "RevokedHostKeys", "KRL {other}", False),
    ],
)
def test_a_revoked_key_is_refused_as_by_ssh(home, server, target, setting, text, is_revoked):
    name, file = f"[127.0.0.1]:{server.port}", home / "file"
    other = paramiko.PKey.from_path(make_key(home / "other"))
    keys = {"key": server.key, "other": other}
    words = {word: f"ssh-ed25519 {key.get_base64()}" for word, key in keys.items()}
    words |= {"name": name, "hashed": paramiko.HostKeys.hash_host(name)}
    file.write_text(text.removeprefix("KRL ").format(**words) + "\n")
    if text.startswith("KRL"):
        subprocess.run(["ssh-keygen", "-qkf", file, file.rename(home / "listed")], check=True)
    (home / "config").write_text(
        f"Host behind\nProxyJump box\nHost *\nHostName 127.0.0.1\nPort {server.port}\n"
        f"{setting} {file}\nUserKnownHostsFile {home}/known\nStrictHostKeyChecking accept-new\n"
        "IdentityFile none\n"
    )

    try:
        Dialer(10, may_ask=False).connect(route_to(target, {})).close()
        said = ""
    except Failure as failure:
        said = str(failure)
    ours, server.logins = server.logins, 0
    subprocess.run(["ssh", "-nF", home / "config", target, "true"], capture_output=True)

    assert (ours, server.logins) == (int(not is_revoked),) * 2
    assert (f"is revoked in {file}" in said) is is_revoked
    assert said.startswith("Bastion box") is (target == "behind")
