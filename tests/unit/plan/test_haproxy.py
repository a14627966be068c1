"""Hosts whose HAProxy cannot be a gateway."""

from contextlib import nullcontext

import pytest

from inferfleet.accelerators.system import System
from inferfleet.agent.service import gateways
from inferfleet.errors import Failure, SettingError
from inferfleet.plan.gateway import haproxy
from inferfleet.probe.host import system


@pytest.mark.parametrize(
    ("version", "programs", "is_refused"),
    [("8.10", [], True), ("8.10", ["haproxy"], False), ("9.6", [], False)],
)
def test_rhel_8_is_not_given_its_own(version, programs, is_refused):
    rocky = System(id="rocky", version=version, manager="dnf", programs=programs)

    with pytest.raises(SettingError, match="rocky 8 has HAProxy") if is_refused else nullcontext():
        haproxy.require_release("lb", rocky)


def test_an_old_one_is_called_so(tmp_path, monkeypatch):
    program = tmp_path / "haproxy"
    program.write_text("#!/bin/sh\necho \"unknown option 'idle-close-on-response'.\" >&2; exit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(Failure, match="too old"):
        gateways._check(tmp_path / "haproxy.cfg")


@pytest.mark.parametrize(
    ("enforce", "boolean", "front", "replicas", "denied"),
    [
        ("1", "0 0", 443, [8000], 8000),
        ("1", "0 0", 443, [8080, 8081], 8081),
        ("1", "0 0", 5001, [5001], 5001),
        ("1", "0 0", 443, [8080], None),
        ("1", "1 1", 443, [8000], None),
        ("0", "0 0", 443, [8000], None),
    ],
)
def test_selinux_holds_it_to_a_few_ports(
    tmp_path, monkeypatch, enforce, boolean, front, replicas, denied
):
    (tmp_path / "booleans").mkdir()
    (tmp_path / "booleans/haproxy_connect_any").write_text(boolean)
    (tmp_path / "enforce").write_text(enforce)
    monkeypatch.setattr(system, "_SELINUX", tmp_path)
    host = System(confines_haproxy=system._confines_haproxy())

    with pytest.raises(SettingError, match=f"{denied}.*setsebool") if denied else nullcontext():
        haproxy.require_ports("lb", host, front, replicas)
