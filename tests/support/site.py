"""Lab hosts behind a gateway that their services share, on two more hosts."""

import http.client
from contextlib import closing

import yaml

from tests.support import lab
from tests.support.clients import Clients, stream
from tests.support.controller import Controller
from tests.support.pool import GATEWAY_PORT, PER_TOKEN, WORKLOAD

ADDRESS = f"{lab.NETWORK}.100"


class Site(Controller):
    def __init__(self, folder, hosts, doors):
        self.hosts, self.doors = hosts, doors
        ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
        super().__init__(folder, [host.address for host in hosts], ssh)
        self.env |= {"ENGINE": "engine-key", "SEARCH": "search-key", "INTERNS": "interns-key"}
        self.keys = {"search": {"key": {"env": "SEARCH"}}, "interns": {"key": {"env": "INTERNS"}}}
        hosts = [door.address for door in doors]
        self.gateway = {"hosts": hosts, "address": ADDRESS, "port": GATEWAY_PORT, "keys": self.keys}
        self.services, self.top = {}, {}

    def release(self, name, note, port, **args):
        """A scripted engine, whose model has the service's name."""
        flags = {flag.replace("_", "-"): value for flag, value in args.items()}
        self.services[name] = self.service(
            args={"note": note, "per-token": PER_TOKEN, "models": name, **flags},
            port=port,
            api_key={"env": "ENGINE"},
            workload=WORKLOAD,
            gateway="main",
            rollout={"ready_timeout": 60, "wave": 1, "max_slowdown": None},
        )
        self.save()

    def save(self):
        fleet = {"groups": {"pool": self.group}, "gateways": {"main": self.gateway}, **self.top}
        text = yaml.safe_dump(fleet | {"services": self.services}, sort_keys=False)
        (self.folder / self.env["FLEET"]).write_text(text)

    def clients(self, model, key, at=ADDRESS):
        return Clients(at, GATEWAY_PORT, key, count=2, model=model)

    def ask(self, model, key, at=ADDRESS, timeout=10):
        """The host that has served a request, or what went wrong."""
        with closing(http.client.HTTPConnection(at, GATEWAY_PORT, timeout=timeout)) as connection:
            try:
                return stream(connection, key, tokens=2, model=model)
            except (OSError, ValueError) as error:
                return str(error)[:8]

    def holders(self):
        """The gateway's hosts that have its address."""
        addresses = {door: lab.run("ip", "-n", door.name, "address") for door in self.doors}
        return [door for door in self.doors if f" {ADDRESS}/" in addresses[door]]
