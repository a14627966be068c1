"""Groups from an inventory. tests/local/test_ansible.py holds the listing to Ansible's own."""

import pytest
import yaml

from inferfleet.errors import Failure
from inferfleet.fleet import Ssh, load_fleet
from inferfleet.fleet.ansible import addresses, groups, listing
from inferfleet.steps import ssh

VAULT = {"__ansible_vault": "hunter2"}


def write_fleet(folder, service=(), **pools):
    llm = {"group": [*pools], "engine": "vllm", "model": "/m", **dict(service)}
    fleet = {"groups": pools, "services": {"llm": llm}}
    (folder / "fleet.yaml").write_text(yaml.dump(fleet, sort_keys=False))
    return folder / "fleet.yaml"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(variables, service=(), **group):
        hosts = {"all": {"hosts": [host for host in variables if host != "lb"]}}
        monkeypatch.setattr(
            groups, "read_listing", lambda path, _: listing.Listing(path, hosts, variables)
        )
        return load_fleet(write_fleet(tmp_path, service, pool={"inventory": "hosts", **group}))

    yield load
    addresses.set_addresses({})


def test_the_fleet_files_own_logins_win(load, tmp_path):
    login = {"ansible_user": "{{ me }}", "ansible_port": "2200", "ansible_private_key_file": "k"}
    own = {"ssh": {"user": "ops"}, "overrides": {"b": {"ssh": {"port": 22}}}}

    hosts = load({"a": login, "b": login}, **own).fleet.hosts

    assert [group.ssh for group in hosts.values()] == [
        Ssh(user="ops", port=port, key=tmp_path / "k") for port in (2200, 22)
    ]


def test_hosts_and_gateways_keep_their_names_and_are_reached_at_their_addresses(load):
    lb = {"ansible_host": "192.0.2.9", "ansible_user": "edge"}
    variables = {"a": {"ansible_host": "192.0.2.1"}, "b": {}, "lb": lb}

    fleet = load(variables, {"gateway": "lb"}).fleet

    assert {host: ssh.address_of(host) for host in fleet.hosts} == {
        "a": "192.0.2.1",
        "b": "b",
        "lb": "192.0.2.9",
    }
    assert fleet.hosts["lb"].ssh == Ssh(user="edge")
    assert ssh.host_data("a", Ssh())["ssh_hostname"] == "192.0.2.1"


def test_a_local_connection_is_this_machine(load):
    local = {"ansible_connection": "ansible.builtin.local"}

    assert [*load({"here": local, "b": {}}).fleet.hosts] == ["@local", "b"]
    with pytest.raises(Failure, match="a and b are both this machine"):
        load({"a": local, "b": local})


def test_what_is_not_used_is_named_without_its_value(load):
    variables = {
        "ansible_ssh_pass": "hunter2",
        "ansible_become_password": VAULT,
        "ansible_ssh_common_args": "-J hunter2",
        "ansible_become_method": "sudo",
        "db_password": "hunter2",
    }

    warnings = load({"n1": variables, "n2": variables}).inventory_warnings
    fewer = load({"n1": variables}, ssh={"key": "k", "sudo_password": {"env": "P"}})

    assert [text.partition("inventory: the ")[2].partition(" is not")[0] for text in warnings] == [
        f"{name} of n[1-2]" for name in [*variables][:3]
    ]
    assert "hunter2" not in str(warnings)
    (warning,) = fewer.inventory_warnings
    assert "ProxyJump, in ~/.ssh/config" in warning


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ansible_user": "{{ hunter2 }}"}, r"ansible_user of a is a Jinja .* or set ssh\.user"),
        ({"ansible_ssh_host": VAULT}, "ansible_ssh_host of a is in a vault"),
        ({"ansible_host": "ops:hunter2@a"}, "ansible_host of a is not a host name"),
        ({"ansible_port": "hunter2"}, "ansible_port of a is not valid"),
        ({"ansible_user": ["hunter2"]}, "ansible_user of a is not a line of text"),
        ({"ansible_connection": "winrm"}, "neither ssh nor local"),
    ],
)
def test_a_login_that_cannot_be_carried_over_is_refused(load, variables, message):
    with pytest.raises(Failure, match=rf"yaml:3: groups\.pool\.inventory: .*{message}") as caught:
        load({"a": variables})

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"hosts": "a"}, "inventory: cannot be combined with hosts"),
        ({"inventory": None}, "hosts: this key is required. Add it, or an inventory"),
        ({"inventory": {"flie": "h"}}, 'inventory.flie: unknown key. Did you mean "file"'),
        ({"inventory": {"file": "h", "group": "al"}}, 'inventory.group: .* Did you mean "all"'),
        ({}, "has 0 hosts"),
    ],
)
def test_a_fault_in_the_key_names_it(load, group, message):
    with pytest.raises(Failure, match=message):
        load({}, **group)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a file"),
        ("#!/bin/sh\necho\n", "is a program, which inferfleet does not run"),
        ("a\n", r"requires ansible-inventory. Run pip install 'inferfleet\[ansible\]'"),
    ],
)
def test_what_stands_in_ansibles_way_is_said(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(listing.shutil, "which", lambda *_, **__: None)
    if content:
        (tmp_path / "hosts").write_text(content)

    with pytest.raises(Failure, match=message):
        load_fleet(write_fleet(tmp_path, pool={"inventory": "hosts"}))
