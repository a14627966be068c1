"""HAProxy, as far as its configuration file and its orders say where requests go."""

import hashlib
import re
from dataclasses import dataclass

# How long a client's reply streams. A host that is drained has one under way.
STREAM_SECONDS = 3


@dataclass
class Server:
    host: object
    port: int
    # What HAProxy sends it in place of the client's key.
    key: str | None
    is_open: bool


class Haproxy:
    """It has one worker, and no health checks: a dead replica that is open loses requests."""

    is_running = True

    def __init__(self, host, folder):
        self.host, self.fleet, self.folder, self.servers = host, host.fleet, folder, {}
        self.load()

    def load(self):
        config, keys, was_open = self.folder.config_file.read_text(), self.folder.keys(), self.open
        self.config = config
        self.description = re.search(r"description (\w+)", config)[1]
        self.digests = " ".join(re.findall(r"(?:acl has_key .*|txn.key\)) -m str (.*)", config))
        hosts, self.servers = {host.address: host for host in self.fleet.machines.values()}, {}
        for backend in config.split("\nbackend ")[1:]:
            digest = re.search(r"set-header Authorization .*str\((\w+)\)", backend)
            for name, address, port, off in re.findall(r" server (\S+) (\S+):(\d+)(.*)", backend):
                server = Server(
                    hosts[address], int(port), digest and keys[digest[1]], "disabled" not in off
                )
                self.servers[f"{backend.split()[0]}/{name}"] = server
        self._note_changes(was_open)

    @property
    def open(self):
        """The names of the hosts that it may send requests to."""
        return sorted({server.host.name for server in self.servers.values() if server.is_open})

    def reaches(self, name):
        """nftables on a replica's host admits only the addresses in its file."""
        service = (
            name.partition(":")[0]
            if self.folder.lua_file.name in self.config
            else self.folder.path.name
        )
        admitted = self.servers[name].host.root / "services" / service / "gateway-addresses"
        return admitted.exists() and self.host.address in admitted.read_text().split()

    def accepts(self, key):
        return not self.digests or hashlib.sha256(str(key).encode()).hexdigest() in self.digests

    def tell(self, command):
        match command.split():
            case "show", "proc":
                return "1 worker\n"
            case _, "show", "info":
                return f"description: {self.description}\n"
            case _, "show", "stat", *_:
                rows = (self._statistics(*pair) for pair in self.servers.items())
                return "\n".join(["# pxname,svname,status,scur,agent_status", *rows])
            case (_, "set", "server", _, "agent", "up") | (_, "add", "map", _, "closing", _):
                return ""
            case _, "set", "server", name, "state", state:
                was_open = self.open
                self.servers[name].is_open = state == "ready"
                self._note_changes(was_open)
                return ""
        raise NotImplementedError(f"HAProxy in memory does not know {command}")

    def take_requests(self, key):
        """From a client with that key, one for each open replica."""
        fleet = self.fleet
        if not (self.open and self.accepts(key)):
            fleet.lost_requests.append("HTTP 401" if self.open else "HTTP 503")
            return
        # With none in reach, its /health fails, and the clients use the gateway's other host.
        for server in (
            one for name, one in self.servers.items() if one.is_open and self.reaches(name)
        ):
            engine = server.host.engine_at(server.port)
            if engine and engine.behaviour.exits_at_real_request:
                engine.crash()
            is_whole = engine and all(one.is_live for one in engine.partners)
            if is_whole and engine.is_running and engine.accepts(server.key):
                engine.stream_for(STREAM_SECONDS)
                fleet.served.add((server.host.name, engine.note))
            else:
                fleet.lost_requests.append(f"{server.host.name} did not answer")

    def _statistics(self, name, server):
        engine = server.host.engine_at(server.port)
        status = (
            "MAINT" if not server.is_open else "UP" if engine and self.reaches(name) else "DOWN"
        )
        return f"{name.replace('/', ',')},{status},{int(bool(engine and engine.is_streaming))},L7OK"

    def _note_changes(self, was_open):
        self.fleet.events += [f"{host} is drained" for host in was_open if host not in self.open]
        self.fleet.events += [f"{host} is admitted" for host in self.open if host not in was_open]
