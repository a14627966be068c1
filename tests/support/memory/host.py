"""A host: a folder, the programs that the agent runs there, and what can happen to it."""

import json
import time
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

from inferfleet.probe.layout import Layout
from inferfleet.probe.service import watchdog
from tests.support.memory.cards import nvidia_smi
from tests.support.memory.engine import Engine
from tests.support.memory.gateway import Haproxy

# A request is handled in its host's folder. So equal hosts have equal paths, and equal releases.
LAYOUT = Layout(Path("opt"), "systemd")
WANTS = Path("etc/systemd/system/multi-user.target.wants")


class Host:
    def __init__(self, fleet, name, address):
        self.fleet, self.clock, self.name, self.address = fleet, fleet.clock, name, address
        (self.folder / WANTS).mkdir(parents=True)
        # By SSH, and by clients.
        self.is_reachable = self.is_on_network = True
        # Whether people use its engines directly, and not through a gateway.
        self.has_other_traffic = False
        # By programs that are not ours.
        self.taken_ports = set()
        # Every engine that has been started, and the engine or HAProxy that each unit has now.
        self.starts, self.units = [], {}
        self.connections, self.cards = [], []
        # What it has been asked to read into the page cache.
        self.read_ahead = []
        # Its end of a replica's network, and what goes wrong on the way to it.
        self.mtu, self.rdma, self.network_fault = 1500, [], None

    @property
    def folder(self):
        return self.fleet.folder / "hosts" / self.name

    @property
    def root(self):
        return self.folder / LAYOUT.root

    def engine(self, service="llm", replica=0):
        """The one that systemd keeps up, though it may have exited. None once it is stopped."""
        return self.units.get(LAYOUT.service(service).unit(replica))

    def engine_at(self, port):
        engines = (one for one in self.starts if one in self.units.values() and one.is_running)
        return next(
            (
                engine
                for engine in engines
                if engine.port == port and not (engine.rank or {}).get("index")
            ),
            None,
        )

    def placed(self, service="llm"):
        """What CUDA_VISIBLE_DEVICES is for each replica that runs."""
        engines = (self.engine(service, replica) for replica in range(64))
        return [",".join(engine.cards) for engine in engines if engine and engine.is_running]

    def link(self, name, service="llm"):
        """The release that `current` or `previous` names."""
        path = self.root / "services" / service / name
        return path.readlink().name if path.is_symlink() else None

    def is_proved(self, service="llm"):
        """Whether its current release has a proof for this start."""
        home = self.root / "services" / service
        key = json.loads((home / "state.json").read_text()).get("proof")
        proof = key and json.loads((home / "proofs" / key / "proof.json").read_text())
        return bool(key) and proof["release"] == self.link("current", service)

    def drop_connections(self):
        while self.connections:
            self.connections.pop().close()

    def vanish(self):
        """Its engines go on."""
        self.is_reachable = False
        self.drop_connections()

    def reboot(self):
        self.drop_connections()
        self._systemctl("stop", "*")
        with chdir(self.folder):
            self._systemctl("start", *sorted(link.name for link in WANTS.iterdir()))

    def stop_by_hand(self):
        with chdir(self.folder):
            self._systemctl("disable", "--now", *self.units)

    def run(self, program, *arguments):
        """The program's output."""
        match program, *arguments:
            case "nvidia-smi", *_:
                return nvidia_smi(self, *arguments)
            case "systemctl", *_:
                return self._systemctl(*arguments) or ""
            case "journalctl", *_:
                return self._journal(arguments)
            case "nft", "list", "tables":
                engines = (unit.removesuffix(".service") for unit in self.units)
                return " ".join(unit.replace("@", "-") for unit in engines)
            case ("nft", "--check", _) | ("haproxy", "-c", *_):
                return ""
        raise NotImplementedError(f"a host in memory cannot run {program} {arguments}")

    def _systemctl(self, order, *words):
        units = [word for word in words if not word.startswith("--")]
        if order == "show":
            return self._show(*units)
        if order == "kill":
            # As HAProxy does at USR1, once its streams have ended.
            return self._stop(*units)
        if order not in ("start", "restart", "reload", "stop", "enable", "disable"):
            assert order in ("daemon-reload", "reset-failed"), order
        for unit in units:
            if order == "enable":
                (WANTS / unit).touch()
            if order == "disable":
                (WANTS / unit).unlink(missing_ok=True)
            if order in ("stop", "restart") or (order == "disable" and "--now" in words):
                self._stop(unit)
            if (
                order in ("start", "restart") or (order == "enable" and "--now" in words)
            ) and unit not in self.units:
                self._start(unit)
            if order == "reload" and isinstance(self.units.get(unit), Haproxy):
                self.units[unit].load()
        return None

    def _start(self, unit):
        if unit == watchdog.UNIT or unit.endswith(".address.service"):
            # These do nothing here. Their own tests have real processes.
            self.units[unit] = SimpleNamespace(is_running=True)
            return
        name, _, replica = unit.removeprefix("inferfleet-").removesuffix(".service").partition("@")
        if not replica:
            self.units[unit] = Haproxy(self, LAYOUT.gateway(name.removesuffix(".gateway")))
            return
        self.units[unit] = engine = Engine(self, LAYOUT.service(name), replica)
        self.starts.append(engine)
        if engine.rank:
            engine.rendezvous()
        self.fleet.events.append(f"{self.name} starts {engine.note}")

    def _stop(self, pattern):
        for unit in [unit for unit in self.units if fnmatch(unit, pattern)]:
            if isinstance(engine := self.units.pop(unit), Engine):
                self.fleet.events.append(f"{self.name} stops {engine.note}")
                if any(one.is_streaming for one in engine.partners or [engine]):
                    self.fleet.lost_requests.append(f"a stream from {self.name} was cut")

    def _show(self, unit):
        shown = {"UnitFileState": "enabled" if (WANTS / unit).exists() else "disabled"}
        process = self.units.get(unit)
        if process and process.is_running:
            shown |= {"SubState": "running", "MainPID": getattr(process, "pid", 1)}
        if isinstance(process, Engine):
            shown["NRestarts"] = process.restarts
            if not process.is_running:
                shown |= {"ExecMainCode": 1, "ExecMainStatus": process.exit_status}
        return "".join(f"{key}={value}\n" for key, value in shown.items())

    def _journal(self, arguments):
        """All that the unit's engine has said. Nothing ever follows a cursor."""
        options = dict(argument.partition("=")[::2] for argument in arguments)
        engine = self.units.get(options.get("--unit"))
        if not engine or options["--output"] != "json":
            return ""
        stamp = {"__REALTIME_TIMESTAMP": round(time.time() * 1e6), "__CURSOR": "end"}
        return "\n".join(json.dumps({"MESSAGE": line, **stamp}) for line in engine.log)
