"""Each problem that `check` knows, provoked on a host."""

import json

import pytest

from tests.lab import observe
from tests.support import bare
from tests.support.lab import NETWORK
from tests.support.repositories import KERNEL, NEXT_KERNEL

pytestmark = pytest.mark.lab


def check(controller, status):
    """The problems of each host, by their check."""
    found = {}
    for row in json.loads(controller.inferfleet("check", "--json", status=status).stdout):
        assert row["fix"], row
        text = f"{row['severity']}: {row['problem']} {row['fix']}\n"
        checks = found.setdefault(row["host"], {})
        checks[row["check"]] = checks.get(row["check"], "") + text
    return found


def test_one_pass_finds_every_problem_of_a_gaudi_host_and_changes_nothing(machine):
    host, controller = machine("gaudi", "ubuntu", cards=4, iommu="DMA-FQ", id="1060")
    controller.group["accelerator"] |= {"driver": "1.22.0-740", "count": 4}
    controller.write()
    controller.pyinfra("drivers", "-y")
    del controller.group["accelerator"]["driver"], controller.group["accelerator"]["repository"]
    controller.write(port=22)
    (controller.folder / "model/large.bin").write_bytes(bytes(3_000_000))
    bare.change(host, working=3, readings={"temperature.aip": "0 C"})
    host.path("/usr/lib/os-release").write_text(bare.SYSTEMS["debian"])
    host.run(
        f"rm /lib/modules/{NEXT_KERNEL}/updates/dkms/*; chmod 600 /dev/accel/accel1; "
        "mkdir /opt/inferfleet/models; mount -t tmpfs -o size=1m none /opt/inferfleet/models; "
        "systemd-run flock /etc/standin-cards/2 sleep 600"
    )
    before = observe.files(host)

    found = check(controller, status=1)[host.address]

    assert observe.files(host) == before
    assert "error: fleet.yaml:" in found["cards"]
    assert "the host shows only 3" in found["cards"]
    assert "the PCI bus has 4 cards, and the driver shows 3" in found["cards"]
    assert "another program is using card 2" in found["busy"]
    assert "error: card 0 failed to start. Reboot" in found["health"]
    assert f"kernel {NEXT_KERNEL} can be booted" in found["kernels"]
    assert KERNEL not in found["kernels"]
    assert "Add iommu=pt" in found["iommu"]
    assert "cannot open /dev/accel/accel1" in found["permissions"]
    assert "port 22 is in use by sshd (pid " in found["port"]
    assert "/opt/inferfleet/models has 1 MB free, and needs 3 MB" in found["disk"]
    assert "Intel has no Gaudi packages for debian 12" in found["system"]
    table = controller.pyinfra("check", "-y", status=1).stdout
    assert "Add iommu=pt" in table
    assert "0 of 1 hosts can run this fleet" in table
    refused = controller.serve(status=1).output
    assert all(words in refused for words in ("port 22", "failed to start", "No host was changed"))


def test_a_server_that_could_not_start_again_is_not_stopped(machine):
    host, controller = machine("nvidia", "debian", switches=4)
    controller.group["accelerator"]["driver"] = "580.95.05"
    controller.write()
    controller.pyinfra("drivers", "-y")
    host.run("groupadd -f render; chgrp render /dev/nvidia0; chmod 660 /dev/nvidia0")
    controller.group["accelerator"] = {"kind": "nvidia"}
    controller.write()
    assert check(controller, status=0) == {}
    controller.serve()
    assert "render" in host.run("id -nG inferfleet")
    pid = observe.unit(host, "MainPID")

    xid = "NVRM: Xid (PCI:0000:10:00): 79, GPU has fallen off the bus."
    bare.change(host, log=xid, readings={"gpu_recovery_action": "Reset"})
    host.run("systemctl stop nvidia-fabricmanager")
    found = check(controller, status=1)[host.address]
    assert "error: card 0 asks for this: Reset" in found["health"]
    assert "warning: the card at 0000:10:00 has logged Xid 79" in found["health"]
    assert "nvidia-fabricmanager is not running" in found["fabric"]

    bare.change(host, log="", readings={})
    host.run("systemctl start nvidia-fabricmanager; apt-mark unhold $(apt-mark showhold)")
    host.run("apt-get -y dist-upgrade")
    controller.write(args={"note": "new"})
    refused = controller.serve(status=1).output
    assert "module 580.95.05 is loaded, and the libraries are 595.91.07" in refused
    assert observe.unit(host, "MainPID") == pid
    assert observe.answers(host, controller.port)


def test_hosts_that_cannot_take_a_driver_or_be_surveyed_are_reported_beside_each_other(
    hosts, machine
):
    host, controller = machine("gaudi", "debian", secure_boot=True)
    old, gone = hosts[1], f"{NETWORK}.99"
    controller.group["accelerator"]["driver"] = "1.22.0-740"
    controller.group["hosts"] += [old.address, gone, hosts[2].address]
    controller.write()
    pretend = "import sys; sys.version_info = (3, 8); exec(sys.argv[-1])"
    python = old.path("/usr/local/bin/python3")
    python.write_text(f"#!/bin/sh\nexec /usr/bin/python3 -c '{pretend}' \"$@\"\n")
    python.chmod(0o755)
    try:
        found = check(controller, status=1)
    finally:
        python.unlink()

    assert "error: Secure Boot would refuse" in found[host.address]["secure boot"]
    assert "error: Intel has no Gaudi packages for debian 12" in found[host.address]["system"]
    assert "needs Python 3.9 or newer" in found[old.address]["access"]
    assert "cannot connect" in found[gone]["access"]
    assert "no such cards on its PCI bus" in found[hosts[2].address]["cards"]

    controller.group |= {"hosts": [gone]}
    controller.write()
    assert list(check(controller, status=1)) == [gone]
    controller.group |= {"hosts": [host.address], "accelerator": "gaudi"}
    controller.write()
    assert (
        "no driver is loaded, and Secure Boot is on"
        in check(controller, 1)[host.address]["secure boot"]
    )
