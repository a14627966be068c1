"""What a test holds: a fleet file, the playbooks, and hosts to look at."""

import json
import shutil
from copy import deepcopy
from dataclasses import dataclass, fields

import pytest

from tests.support.controller import PROJECT
from tests.support.memory.agent import Machine
from tests.support.memory.cards import Card
from tests.support.memory.clock import Clock
from tests.support.memory.engine import Behaviour
from tests.support.memory.gateway import Haproxy
from tests.support.memory.host import Host
from tests.support.memory.process import Process

PORT = 8000
WORKLOAD = {"input_tokens": 8, "output_tokens": 8, "concurrency": 2, "requests": 4}
CHECKS = [{"prompt": "The capital of France is", "contains": "Paris"}]


@dataclass
class _Cue:
    step: str
    host: str | None
    left: int
    action: object


class Fleet:
    """Hosts named node1, node2 and so on. With `gateway`, they stand behind one named lb.

    `share_gateway` puts them behind one on lb1 and lb2.
    """

    def __init__(self, folder, hosts=1, gateway=False):
        self.folder, self.clock, self.process = folder, Clock(), None
        names = [f"node{number}" for number in range(1, hosts + 1)]
        # From a range that is kept for examples.
        self.machines = {
            name: Host(self, name, f"192.0.2.{number}")
            for number, name in enumerate([*names, *["lb"] * gateway], 1)
        }
        self.hosts, self.has_gateway = [self.machines[name] for name in names], gateway
        # Without a name it is known by its file's path, which a copy does not share.
        self.name, self.groups = "test", {"pool": {"hosts": names}}
        self.env = {"FLEET": "fleet.yaml", "LLM_KEY": "first-key"}
        # By the note of a release.
        self.behaviours = {}
        # What systemd and HAProxy have done in the latest run, and what each host was asked in it.
        self.events, self.requests = [], []
        # The keys of the clients that use the gateway without pause, and how they have fared.
        self.clients, self.served, self.lost_requests = [], set(), []
        self.bugs, self._cues = [], []
        # For each time that ranks have formed a replica, the notes of their releases.
        self.joined, self.gateways = [], {}
        (folder / "model").mkdir()
        (folder / "model/weights.bin").write_bytes(b"weights")

    def __getitem__(self, name):
        return self.machines[name]

    def copy_to(self, folder):
        """As it is now, in a fraction of the time that it took to get there."""
        shutil.copytree(
            self.folder, folder, symlinks=True, copy_function=shutil.copy, dirs_exist_ok=True
        )
        fleet = deepcopy(self)
        fleet.folder = folder
        return fleet

    # The fleet file

    def release(self, note, **settings):
        """Write a fleet file with one service, llm."""
        self.write(llm=self.service(note, **settings))

    def service(self, note, rollout=(), **settings):
        """`note` tells a release from others. `settings` are the service's, or a Behaviour's."""
        faults = {f.name: settings.pop(f.name) for f in fields(Behaviour) if f.name in settings}
        self.behave(note, **faults)
        gateway = {"gateway": {"host": "lb", "port": 8080}, "api_key": {"env": "LLM_KEY"}}
        gateway |= {"gateway": "main"} if self.gateways else {}
        return {
            "group": "pool",
            "engine": "command",
            "command": ["engine", "--bind", "{bind}", "--port", "{port}", "--note", note],
            "model": "./model",
            "port": PORT,
            "workload": WORKLOAD,
            "checks": CHECKS,
            "rollout": {"ready_timeout": 10, "wave": 1, **dict(rollout)},
            **(gateway if self.has_gateway else {}),
            **settings,
        }

    def share_gateway(self, **settings):
        for number, name in enumerate(("lb1", "lb2"), 101):
            self.machines[name] = Host(self, name, f"192.0.2.{number}")
        self.env["TEAM_KEY"], keys = "team-key", {"search": {"key": {"env": "TEAM_KEY"}}}
        self.gateways["main"] = {"hosts": ["lb1", "lb2"], "port": 8080, "keys": keys, **settings}
        self.has_gateway = True

    def span(self, note, hosts=2, **settings):
        """Write a fleet file whose replicas each have so many hosts."""
        service = self.service(note, hosts_per_replica=hosts, **settings)
        self.write(llm=service | {"command": [*service["command"], "--rank", "{rank}"]})

    def sharing(self, note, share, port, **settings):
        """A service with no gateway, that takes a share of a card."""
        service = self.service(note, card_share=share, port=port, gateway=None, **settings)
        return service | {"command": [*service["command"], "--share", "{card_share}"]}

    def give_cards(self, *counts):
        """So many to each host."""
        self.groups["pool"]["accelerator"] = "nvidia"
        for host, count in zip(self.hosts, counts, strict=True):
            host.cards = [Card() for _ in range(count)]

    def override(self, host, **settings):
        self.groups["pool"].setdefault("overrides", {})[host] = settings

    def write(self, **services):
        fleet = {"version": 1, "name": self.name, "groups": self.groups, "services": services}
        fleet["gateways"] = self.gateways
        (self.folder / self.env["FLEET"]).write_text(json.dumps(fleet))

    def playbook(self, *lines):
        """Write one that has these lines after its survey, and return its name."""
        text = "\n".join(["from inferfleet import steps", "plan = steps.survey()", *lines])
        (self.folder / "own.py").write_text(text)
        return "own.py"

    # What happens

    def behave(self, note, **behaviour):
        """From now on, also for engines that run."""
        self.behaviours[note] = Behaviour(**behaviour)

    def at(self, step, action, on=None, nth=1):
        """In the next run, call `action` just before a host handles that request or job."""
        self._cues.append(_Cue(step, on, nth, action))

    def interrupt(self):
        """Ctrl-C, as an action."""
        self.process.interrupt()

    def kill(self):
        """SIGKILL for the controller, as an action."""
        self.process.kill()
        for host in self.machines.values():
            host.drop_connections()

    def start_clients(self):
        self.clients.append(self.env["TEAM_KEY" if self.gateways else "LLM_KEY"])

    def serve(self, *options, status=0):
        return self.pyinfra("serve", "-y", *options, status=status)

    def rollback(self, *options, status=0):
        return self.pyinfra("rollback", "-y", *options, status=status)

    def restart(self, *options, status=0):
        return self.pyinfra("restart", "-y", *options, status=status)

    def drain(self, host, *options, status=0):
        reason = "--data=reason=a new fan"
        return self.pyinfra("drain", "-y", f"--limit={host}", reason, *options, status=status)

    def undrain(self, *options, status=0):
        return self.pyinfra("undrain", "-y", *options, status=status)

    def report(self, *options, status=0):
        """That of `status`."""
        return self.pyinfra("status", "-y", "--data=status=json", *options, status=status).json

    def pyinfra(self, playbook, *options, status=0, stdin=None, shows_traceback=False):
        path = playbook if playbook.endswith(".py") else PROJECT / "deploys" / f"{playbook}.py"
        argv = [PROJECT / "inventory.py", path, *options]
        self.clock.sleep(60)
        self.process, self.events, self.requests = Process(self.folder), [], []
        stand_ins = self.clock.stand_ins() | Machine(self).stand_ins()
        env = {"HOME": str(self.folder), **self.env}
        outcome = self.process.run(argv, env, stdin, self.clock, stand_ins)
        self.process = None
        for host in self.machines.values():
            host.drop_connections()
        self._send_clients()
        if self.bugs:
            pytest.fail(self.bugs[0], pytrace=False)
        assert ("Traceback" in outcome.output) == shows_traceback, outcome.output
        assert not (self.folder / "pyinfra-debug.log").exists(), outcome.output
        assert status in (None, outcome.status), outcome.output
        assert not self._cues, f"the run never came to {self._cues[0]}"
        return outcome

    def hear(self, host, step):
        self.requests.append((host.name, step))
        self._send_clients()
        for cue in [cue for cue in self._cues if cue.step == step]:
            cue.left -= cue.host in (None, host.name)
            if not cue.left:
                self._cues.remove(cue)
                cue.action()

    def _send_clients(self):
        for key in self.clients:
            for gateway in self.live_gateways:
                gateway.take_requests(key)
            if not self.live_gateways:
                self.lost_requests.append("the gateway is down")

    # What can be seen, for each host in order

    @property
    def gateway(self):
        return next(iter(self.live_gateways), None)

    @property
    def live_gateways(self):
        hosts = (host for host in self.machines.values() if host.is_on_network)
        return [unit for host in hosts for unit in host.units.values() if isinstance(unit, Haproxy)]

    def running(self, service="llm"):
        """The note of the release that runs, or None."""
        engines = (host.engine(service) for host in self.hosts)
        return [engine.note if engine and engine.is_running else None for engine in engines]

    def starts(self):
        """The note of each release that has ever been started."""
        return [[engine.note for engine in host.starts] for host in self.hosts]

    def admitted(self):
        return [host.name in self.gateway.open for host in self.hosts]

    def assert_whole(self, note):
        """Every host runs that release, has proved it, and gets requests."""
        assert self.running() == [note] * len(self.hosts)
        assert all(host.is_proved() for host in self.hosts)
        assert not self.has_gateway or all(self.admitted())

    # The controller's results

    def runs(self):
        return sorted((self.folder / "results").glob("*"))

    def record(self):
        return json.loads((self.runs()[-1] / "run.json").read_text())

    def results(self, host, service="llm"):
        return self.runs()[-1] / host / service

    def summary(self, host, service="llm"):
        return json.loads((self.results(host, service) / "summary.json").read_text())
