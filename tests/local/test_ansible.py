"""Inventories, read by the real ansible-inventory."""

import shlex
import socket
import subprocess

import pytest

from inferfleet.errors import Failure
from inferfleet.fleet import Ssh, load_fleet
from inferfleet.fleet.ansible import addresses, listing
from inferfleet.steps.ssh import address_of
from tests.support.controller import BIN, Controller
from tests.unit.fleet.test_inventories import write_fleet

INI = """\
other
[late]
n[09:10] ansible_port=2222
[early]
n01:2200 ansible_ssh_user=old
n09
[gpus]
zeta
[gpus:children]
late
early
[gpus:vars]
ansible_user=ops
"""


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("ANSIBLE_HOME", str(tmp_path / "ansible"))
    yield
    addresses.set_addresses({})


def load(folder, files, **inventory):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return load_fleet(
        write_fleet(folder, pool={"inventory": {"file": next(iter(files)), **inventory}})
    )


def test_an_ini_file_gives_ansibles_own_order_and_logins(tmp_path, monkeypatch):
    monkeypatch.setenv("ANSIBLE_INVENTORY_EXPORT", "true")
    files = {
        "my hosts": INI,
        "group_vars/early.yml": "ansible_ssh_private_key_file: keys/early",
        "host_vars/zeta.yml": "ansible_host: !unsafe 127.0.0.9",
    }

    hosts = load(tmp_path, files, group="gpus").fleet.hosts

    argv = [BIN / "ansible", "gpus", "-i", tmp_path / "my hosts", "--list-hosts"]
    listed = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert [*hosts] == listed.stdout.split()[2:] == ["zeta", "n09", "n10", "n01"]
    assert hosts["n10"].ssh == Ssh(user="ops", port=2222)
    assert hosts["n01"].ssh == Ssh(user="old", port=2200, key=tmp_path / "keys/early")
    assert address_of("zeta") == "127.0.0.9"


def test_a_yaml_file_with_a_vault_value_and_a_typo_draws_warnings(tmp_path):
    text = """\
gpus:
  hosts:
    b:
      ansible_become_password: !vault |
        $ANSIBLE_VAULT;1.1;AES256
        6162
    a:
  chidren:
    more:
"""

    file = load(tmp_path, {"hosts.yml": text})

    skipped, password = file.inventory_warnings
    assert [*file.fleet.hosts] == ["b", "a"]
    assert "Ansible skips a part of" in skipped
    assert "ansible_become_password of b is not used" in password


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"hosts.ini": "a ansible_password=my hunter2"}, "Ansible cannot read"),
        ({"a,b.ini": "a"}, "Remove its comma"),
        ({"hosts.yml": "plugin: generator\nhosts: {name: a}\nlayers: {a: [b]}"}, "cannot read"),
        (
            {"hosts.ini": "a", "host_vars/a.yml": "$ANSIBLE_VAULT;1.1;AES256\n6162\n"},
            "Set ANSIBLE_VAULT_PASSWORD_FILE",
        ),
    ],
)
def test_a_file_that_ansible_cannot_read_is_an_error(tmp_path, files, message):
    with pytest.raises(Failure, match=rf"groups\.pool\.inventory\.file: .*{message}") as caught:
        load(tmp_path, files)

    assert "hunter2" not in str(caught.value)


def test_ansible_is_not_waited_for_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "PATIENCE", 0.01)

    with pytest.raises(Failure, match=r"has not read .* in 0\.01 s"):
        load(tmp_path, {"hosts.ini": "a"})


def test_a_run_reads_a_file_once_and_connects_to_the_inventorys_address(tmp_path):
    controller, calls, spy = (
        Controller(tmp_path, []),
        tmp_path / "calls",
        tmp_path / listing.PROGRAM,
    )
    real = shlex.quote(str(BIN / listing.PROGRAM))
    spy.write_text(f'#!/bin/sh\necho >>{shlex.quote(str(calls))}\nexec {real} "$@"\n')
    spy.chmod(0o755)
    controller.env |= {"PATH": f"{tmp_path}:{controller.env['PATH']}", "HOME": str(tmp_path)}
    pools = {name: {"inventory": {"file": "hosts.ini", "group": name}} for name in "ab"}
    write_fleet(tmp_path, **pools)
    # Bound and not listening, so it refuses.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        login = f"ansible_host=127.0.0.1 ansible_port={port} ansible_password=hunter2"
        (tmp_path / "hosts.ini").write_text(f"[a]\none {login}\n[b]\ntwo {login}\n")

        output = controller.inferfleet("check", status=1).output

    assert calls.read_text() == "\n"
    assert f"port {port}" in output
    assert "refused" in output.lower()
    assert "the ansible_password of two is not used" in output
    assert "hunter2" not in output
