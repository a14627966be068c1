"""The far end of a connection: the real handlers and jobs, on a machine that is a stand-in."""

import errno
import json
import os
import subprocess
import time
from contextlib import ExitStack, chdir, nullcontext
from functools import partial
from importlib import import_module
from ipaddress import ip_address, ip_network
from types import SimpleNamespace
from unittest.mock import patch

import gevent
from gevent.queue import Queue
from pyinfra.api.exceptions import ConnectError

from inferfleet.agent.host import account, lock, system
from inferfleet.agent.rpc import code, wire
from inferfleet.agent.rpc.registry import MODULES
from inferfleet.probe import commands, layout
from inferfleet.probe.devices import drop_ins, usage
from inferfleet.probe.host import containers, ports, replies, traffic
from inferfleet.probe.host import system as host_system
from inferfleet.probe.jobs.tasks import run_job
from inferfleet.probe.llm import http
from inferfleet.probe.loadgen import runner, workers
from inferfleet.probe.service import endpoint, gateways, ranks, supervisors, watchdog
from inferfleet.steps import ssh
from inferfleet.steps.context import config
from inferfleet.steps.rpc import zipapp
from inferfleet.steps.ssh import connections
from tests.support.memory.host import LAYOUT

# These change nothing outside the host's folder. Read a handler with that in mind before adding it.
REAL = {
    *("survey", "survey_services", "replica_states", "real_answers", "shortfalls", "measurements"),
    *("begin", "put", "finish", "entries_of", "verify", "put_release", "prune"),
    *("require_staged", "halt", "await_ports", "await_requests", "switch", "start_again", "stop"),
    *("set_proof", "store_proof", "require_secrets", "require_owners", "adopt"),
    *("open_checkpoint", "close_checkpoint", "check_return", "require_key", "go_back"),
    *("set_gateway", "stop_gateway", "remove_gateway", "admit_gateway", "streams", "require_reach"),
    *("note", "read_clock", "read_history", "send_evidence", "keep_failure"),
    *("ward_off_needrestart", "keep_reserve", "is_nearly_full", "remove", "uninstall"),
    *("mark_drained", "unmark_drained", "export_checkpoint", "import_checkpoint"),
    *("list_cards", "stray_complaint", "set_watchdog", "unheard_watchdogs", "hung_replicas"),
    *("pack_cache", "unpack_cache", "read_pack", "set_cache_aside", "settle_cache"),
    *("rank_state", "explain_rank", "stamp_weights", "hash_weights", "uses_tcp"),
    *("close_gateway", "gateway_secrets", "listed_models"),
}
ROUND_TRIP_SECONDS = 0.001


class Modelled:
    """The requests whose real handlers need processes or sockets."""

    def __init__(self, host):
        self.host, self.claim = host, {}

    def lock(self, layout, run, operator, resumes=False):
        layout.root.mkdir(exist_ok=True)
        layout.lock_file.touch()
        self.claim.update(run=run, operator=operator)

    def follow(self, layout, name, job):
        """A job that is asked for again is done again."""
        return run_job(layout.service(name), job, lambda *_: None)

    def routes(self, layout, names, family):
        machines = self.host.fleet.machines
        known = {name: machines[name].address if name in machines else name for name in names}
        return {name: (address, self.host.address) for name, address in known.items()}

    def knock(self, layout, address, port):
        hosts = (
            one for one in self.host.fleet.machines.values() if address in (one.name, one.address)
        )
        return next(("open" if one.units else "closed" for one in hosts if one.is_on_network), None)

    def place_beside(self, layout, address):
        is_near = ip_address(address) in ip_network(f"{self.host.address}/24", strict=False)
        return {"address": self.host.address, "interface": "eth0"} if is_near else None

    def share(self, layout, credential):
        """With no port, every host gets its files from the controller."""
        return 0

    def answer_at_once(self, layout, name, route, body):
        engines = map(self.host.engine_at, layout.service(name).manifest()["ports"])
        return [
            bool(one and not (one.behaviour.hangs or one.behaviour.keeps_loading))
            for one in engines
        ]

    def describe_fabric(self, layout, network, peer):
        host = self.host
        if network and ip_address(host.address) not in ip_network(network):
            return None
        own = {"address": host.address, "named_address": host.address, "interface": "eth0"}
        return own | {"mtu": host.mtu, "rdma": host.rdma}

    def await_peers(self, layout, address, peers):
        return 40_000

    def try_peer(self, layout, source, address, port):
        hosts = self.host.fleet.machines.values()
        return next(host.network_fault for host in hosts if host.address == address)

    def unheard_peers(self, layout, name):
        return []

    def read_ahead(self, layout, paths):
        self.host.read_ahead.append(paths)

    def expect_jobs(self, layout):
        pass

    def put_code(self, layout, payload):
        pass


class Connection:
    """What paramiko would give: a client, its transport and a channel, all in one."""

    sock = None

    def __init__(self, host, machine):
        self.host, self.machine, self.is_open = host, machine, True
        self._modelled, self._replies = Modelled(host), Queue()
        self._unread, self._has_started = b"", False
        host.connections.append(self)

    def _itself(self, *_):
        return self

    get_transport = open_session = _itself
    set_keepalive = set_combine_stderr = settimeout = exec_command = _itself

    def is_authenticated(self):
        return self.is_open

    def close(self):
        if self.is_open:
            self.is_open = False
            self._replies.put(b"")

    def recv(self, size):
        return self._replies.get() if self.is_open else b""

    def sendall(self, data):
        if not self.is_open:
            raise BrokenPipeError
        if not self._has_started:
            # sudo's password and the agent's code.
            self._has_started = True
            return
        self._unread = (self._unread + data).lstrip(b"\n")
        line, end, payload = self._unread.partition(b"\n")
        if end and len(payload) >= ((request := json.loads(line))["size"] or 0):
            self._unread = b""
            answering = gevent.spawn_later(ROUND_TRIP_SECONDS, self._answer, request, payload)
            # Or the controller would wait for ever, and hide the traceback.
            answering.link_exception(lambda _: self.close())

    def _answer(self, request, payload):
        name, arguments, messages = request["request"], request["arguments"], []
        if self.is_open:
            self.host.fleet.hear(self.host, arguments["job"]["task"] if name == "follow" else name)
        if not self.is_open:
            return
        if request["size"] is not None:
            arguments["payload"] = _Payload(payload)

        def handle():
            self.machine.host, self.machine.send = self.host, messages.append
            with chdir(self.host.folder), patch.dict(lock.claim, self._modelled.claim):
                return wire.outcome_of(lambda: self._handler(name)(LAYOUT, **arguments))

        outcome = self.host.clock.overlap(handle)
        if "Traceback" in outcome.get("error", ""):
            # The controller may take it for a host's failure, and go on.
            self.host.fleet.bugs.append(outcome["error"])
        for message in (*messages, outcome):
            self._replies.put(wire.MARK + json.dumps({**message, "id": request["id"]}).encode())
            self._replies.put(b"\n")

    def _handler(self, name):
        if name == "survey":
            return _survey
        if name in REAL:
            return real_handler(name)
        if not hasattr(Modelled, name):
            raise NotImplementedError(f"add {name} to REAL or to Modelled, in {__name__}")
        return getattr(self._modelled, name)


def real_handler(name):
    return getattr(import_module(f"inferfleet.{MODULES[name]}"), name)


def _survey(layout, **questions):
    """Less any services that this machine itself has."""
    return {**real_handler("survey")(layout, **questions), "system_services": []}


class _Payload:
    def __init__(self, data):
        self._data = data

    def blocks(self, size):
        block, self._data = self._data[:size], self._data[size:]
        return iter([block] * bool(block))


class Machine:
    """What handlers and jobs get in place of this machine. They run one at a time, on `host`."""

    def __init__(self, fleet):
        self.fleet, self.host, self.send = fleet, None, None

    def stand_ins(self):
        """Each by the object that it replaces. Never a handler: the controller imports those."""
        return {
            # The way to a host.
            connections.connect: lambda connector: self._connect(connector),
            ssh.host_data: lambda name, settings: {},
            ssh.address_of: lambda name: name,
            config.git_commit: lambda folder: None,
            zipapp.zipapp: lambda: b"code",
            zipapp.first_zipapp: lambda: b"code",
            code.content: lambda: b"code",
            wire._send: lambda message: self.send(message),
            wire.hung_up: SimpleNamespace(is_set=lambda: False, wait=self.fleet.clock.sleep),
            # Its files and accounts.
            layout.UNIT_FOLDER: layout.UNIT_FOLDER.relative_to("/"),
            drop_ins.NEEDRESTART_FILE: drop_ins.NEEDRESTART_FILE.relative_to("/"),
            os.fsync: lambda descriptor: None,
            os.posix_fallocate: lambda descriptor, offset, size: None,
            system.flush: lambda path: None,
            system.flush_tree: lambda path: None,
            system.flush_disk: lambda path: None,
            account.engine_owner: lambda layout: None,
            account.remove_account: lambda layout: None,
            # Its programs.
            subprocess.run: self._run,
            commands.ask: lambda argv, *_: {"status": 0, "output": self.host.run(*argv)},
            host_system._driver_facts: self._driver_facts,
            containers.has_program: lambda name: name in ("haproxy", "keepalived", "nft"),
            supervisors.is_alive: lambda pid: True,
            supervisors.uptime: lambda pid: None,
            gateways.tell: self._tell,
            workers.run_lanes: _run_lanes,
            runner.LoadRunner: partial(_load_runner, runner.LoadRunner),
            runner.allow_many_streams: lambda: None,
            # Its network.
            endpoint.bind_error: self._bind_error,
            ports._listeners: dict,
            endpoint.is_healthy: self._is_healthy,
            endpoint.are_healthy: lambda places: list(map(self._is_healthy, places)),
            http.request: self._request,
            commands.cpu_seconds: lambda pids: 0,
            usage.engine_processes: lambda *_: [],
            replies.watching_output: lambda port: nullcontext(lambda: self.host.has_other_traffic),
            watchdog.process_name: self._process_name,
            ranks.rank_cards: lambda service, address: {},
            traffic.requests_of_others: self._requests_of_others,
        }

    def _connect(self, connector):
        host = self.fleet.machines[connector.host.name]
        if not host.is_reachable or self.fleet.process.is_killed:
            raise ConnectError("no route to it")
        connector.client = Connection(host, self)

    def _run(self, argv, **options):
        return subprocess.CompletedProcess(argv, 0, self.host.run(*argv).encode(), b"")

    def _driver_facts(self, layout, manager, commands, **_):
        asked = {name: argv for name, argv in commands.items() if argv[0] == "nvidia-smi"}
        return {"answers": {name: {"output": self.host.run(*argv)} for name, argv in asked.items()}}

    def _process_name(self, pid):
        pids = (
            getattr(one, "pid", 1) for one in self.host.starts if one in self.host.units.values()
        )
        return f"{pid}/0/boot" if pid in pids else None

    def _tell(self, gateway, command):
        haproxy = self.host.units.get(gateway.unit)
        return haproxy.tell(command) if haproxy else ""

    def _bind_error(self, address, port):
        is_taken = port in self.host.taken_ports or self.host.engine_at(port)
        return errno.EADDRINUSE if is_taken else None

    def _engine_at(self, where):
        others = (host for host in self.fleet.machines.values() if host.address == where.address)
        return next(others, self.host).engine_at(where.port)

    def _is_healthy(self, where):
        engine = self._engine_at(where)
        return bool(engine and engine.accepts(where.key) and not engine.behaviour.keeps_loading)

    async def _request(self, where, route, body, on_body, patience, is_eager=False):
        if not (engine := self._engine_at(where)):
            raise http.HttpError(f"no connection to {where.authority}")
        return await engine.answer(route, body, where.key, on_body, patience)

    def _requests_of_others(self, ports, quiet_ms):
        """A gateway's streams are taken to have paused, so that only HAProxy knows of them."""
        host, engines = self.host, list(filter(None, map(self.host.engine_at, ports)))
        streams = {one.port for one in engines if one.is_streaming and not host.fleet.has_gateway}
        return streams | {(one.port, time.monotonic()) for one in engines if host.has_other_traffic}


def _load_runner(real, *arguments):
    """Its default origin is by the real clock."""
    return real(*arguments, origin=time.perf_counter())


async def _run_lanes(shares, ledger, count, may_grow):
    """Without a process of their own, whose end would close their files."""
    (lanes,), real_open = shares, os.open
    with ExitStack() as files:

        def open_for_now(path, *how):
            files.callback(os.close, descriptor := real_open(path, *how))
            return descriptor

        with patch.object(workers, "os", SimpleNamespace(**vars(os) | {"open": open_for_now})):
            return [await workers._send_lanes(lanes, ledger, SimpleNamespace(sendall=len))]
