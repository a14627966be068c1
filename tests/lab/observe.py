"""What tests look at on a lab host, without going through inferfleet."""

from tests.support.controller import json_lines
from tests.support.lab import wait_until

UNIT = "inferfleet-llm@0.service"
SERVICE = "/opt/inferfleet/services/llm"
# Requests at concurrency 2, for an engine that is steady: a round, every shape, and another round.
WARM_UP = 2 + 3 + 2
# Before the load, and again after it: two samples and two routes.
QUESTIONS = 2 + 2


def starts(host, replica=0, service="llm"):
    return json_lines(host.path(f"/opt/inferfleet/services/{service}/work/{replica}/starts.log"))


def requests(host):
    return json_lines(host.path(f"{SERVICE}/work/0/requests.log"))


def flag(start, name):
    return start["argv"][start["argv"].index(name) + 1]


def reachable(visitor, host, ports):
    """Those of `host`'s ports to which `visitor` can connect."""
    tries = (f"timeout 2 bash -c '</dev/tcp/{host.address}/{p}' && echo {p}" for p in ports)
    return [int(port) for port in visitor.run("; ".join(tries), check=False).split()]


def link(host, name):
    path = host.path(f"{SERVICE}/{name}")
    return path.readlink().name if path.is_symlink() else None


def unit(host, name):
    return host.run(f"systemctl show --value --property={name} {UNIT}")


def boot_id(host):
    return host.run("cat /proc/sys/kernel/random/boot_id")


def answers(host, port):
    ask = f"curl -sf 127.0.0.1:{port}/v1/models"
    return bool(wait_until(lambda: host.run(ask, check=False), seconds=20))


def stored(host, store):
    return sorted(path.name for path in host.path(f"/opt/inferfleet/{store}").glob("*"))


def ssh_commands(host, user="ops"):
    """How many commands and SFTP sessions sshd has started for `user`, by its own log."""
    return sum("Starting session:" in line and f" for {user} " in line for line in _sshd_log(host))


def logins(host, source=None):
    """How often ops has logged in, from anywhere or from the address `source`."""
    words = "Accepted publickey for ops from " + (f"{source} " if source else "")
    return sum(line.startswith(words) for line in _sshd_log(host))


def _sshd_log(host):
    return host.run("journalctl --sync; journalctl --output=cat --identifier=sshd").splitlines()


def files(host):
    """Every path that can be written, but for logs, with the time of each file's last change."""
    search = (
        "find /etc /home /opt /root /srv /tmp /usr/local /var/lib /var/tmp /dev/shm "
        "/run/systemd/system /run/systemd/units -name 'systemd-private-*' -prune -o "
        # Even a query touches rpm's index of its journal.
        "-name 'rpmdb.sqlite-*' -o "
        # The scripted engine's log of the requests that ask whether it hangs.
        "-name tokens.log -o "
        r"\( -type f -printf '%p\t%T@\n' -o -printf '%p\t\n' \)"
    )
    lines = (line.partition("\t") for line in host.run(search).splitlines())
    return {path: time for path, _, time in lines if "invocation:" not in path or "infer" in path}


def traces(host):
    """Units, processes and accounts with our name on them."""
    return host.run(
        "{ systemctl list-units --all --plain; systemctl list-unit-files; ps -eo user:20,args; "
        "getent passwd; getent group; } | grep -E '[i]nferfleet|[l]lama|[e]ngine.py'",
        check=False,
    )
