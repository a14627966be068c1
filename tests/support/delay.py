"""Delays the links of lab hosts with vde's wirefilter, which needs no netem in the kernel."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from tests.support import lab


def obstacle():
    if not all(map(shutil.which, ("vde_switch", "wirefilter"))):
        return "a delay needs Debian's vde-switch and vde-wirefilter"
    return None


def round_trip(host):
    """In seconds, by the handshakes of connections to its sshd."""

    def handshake():
        began = time.monotonic()
        with socket.create_connection((host.address, 22), timeout=10):
            return time.monotonic() - began

    return median(handshake() for _ in range(5))


@contextmanager
def added(hosts, milliseconds):
    """Half of it each way."""
    with ExitStack() as stack:
        for host in hosts:
            _put_wire(stack, host, milliseconds / 2)
        lab.wait_until(lambda: all(host.listens() for host in hosts))
        yield


def _put_wire(stack, host, milliseconds):
    near, far, bridge = (f"{host.name}{end}" for end in ("near", "far", "br"))
    lab.run("ip", "link", "add", bridge, "up", "type", "bridge")
    stack.callback(lab.run, "ip", "link", "delete", bridge)
    for tap, master in ((far, bridge), (near, lab.NAME)):
        lab.run("ip", "tuntap", "add", tap, "mode", "tap")
        stack.callback(lab.run, "ip", "link", "delete", tap)
        lab.run("ip", "link", "set", tap, "master", master, "up")
    lab.run("ip", "link", "set", host.name, "master", bridge)
    stack.callback(lab.run, "ip", "link", "set", host.name, "master", lab.NAME)
    hub = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
    _start(stack, "vde_switch", "--hub", "--tap", far, "--sock", hub)
    lab.wait_until((hub / "ctl").exists)
    _start(stack, "wirefilter", "-v", f"{hub}:tap://{near}", "-d", f"{milliseconds:g}")


def _start(stack, *argv):
    """Each ends when its standard input does."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, **quiet))
    stack.callback(process.terminate)
