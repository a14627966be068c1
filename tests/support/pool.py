"""Four lab hosts behind a gateway on a fifth, and what can be seen of them without inferfleet."""

import csv
import json
import socket

from tests.support import hangs, lab
from tests.support.clients import Clients
from tests.support.controller import Controller, json_lines

SERVICE = "/opt/inferfleet/services/llm"
GATEWAY_PORT = 8080
# A benchmark of this takes a third of a second, nearly all of it the engine's own sleep.
WORKLOAD = {"input_tokens": 8, "output_tokens": 8, "concurrency": 2, "requests": 4}
PER_TOKEN = 0.025
RANK_COMMAND = ["python3", "engine.py", "--bind", "{bind}", "--port", "{port}"]
RANK_COMMAND += ["--rank", "{rank}", "--hosts", "{hosts}", "--head", "{head}"]


class Pool(Controller):
    def __init__(self, folder, all_hosts, per_replica=1):
        self.per_replica, self.heads = per_replica, [n % per_replica == 0 for n in range(4)]
        self.hosts, self.gateway = all_hosts[:4], all_hosts[4]
        ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
        super().__init__(folder, [host.address for host in self.hosts], ssh)
        self.env["LLM_KEY"] = "first-key"

    def release(self, note, rollout=(), gateway=(), workload=(), watchdog=True, **args):
        """Write a fleet file. `note` tells its release from others, and `args` are its faults."""
        flags = {name.replace("_", "-"): value for name, value in args.items()}
        ranks = {"command": RANK_COMMAND, "hosts_per_replica": self.per_replica}
        self.write(
            **(ranks if self.per_replica > 1 else {}),
            watchdog=watchdog,
            args={"note": note, "per-token": PER_TOKEN, **flags},
            api_key={"env": "LLM_KEY"},
            workload=WORKLOAD | dict(workload),
            checks=None,
            gateway={"host": self.gateway.address, "port": GATEWAY_PORT, **dict(gateway)},
            rollout={"ready_timeout": 60, "wave": 1, **dict(rollout)},
        )

    def clients(self, **options):
        return Clients(self.gateway.address, GATEWAY_PORT, self.env["LLM_KEY"], **options)

    def starts(self):
        """For each host, the note of each release that has been started there."""
        logs = (json_lines(host.path(f"{SERVICE}/work/0/starts.log")) for host in self.hosts)
        return [[_note(start["argv"]) for start in log] for log in logs]

    def running(self):
        """For each host, the note of the engine that runs there now."""
        commands = (host.run("pgrep -af '[e]ngine.py'", check=False) for host in self.hosts)
        return [_note(command.split()) if command else None for command in commands]

    def proved(self):
        """For each host, whether its current release has a proof for this start."""

        def has_proof(host):
            key = json.loads(host.path(f"{SERVICE}/state.json").read_text()).get("proof")
            proof = key and json.loads(host.path(f"{SERVICE}/proofs/{key}/proof.json").read_text())
            return bool(key) and proof["release"] == host.path(f"{SERVICE}/current").readlink().name

        return list(map(has_proof, self.hosts))

    def is_verified(self, host):
        """Whether its watchdog has passed the process that runs now."""
        process = hangs.verdict(host.path(SERVICE))
        boot = host.run("cat /proc/sys/kernel/random/boot_id")
        return process["verdict"] == "ok" and process["process"].endswith(boot)

    def admitted(self):
        """For each host, whether HAProxy may send it requests."""
        ask = (
            "import socket; s = socket.socket(socket.AF_UNIX); "
            "s.connect('/run/inferfleet-llm.gateway/worker'); s.send(b'show stat\\n'); "
            "print(s.makefile().read())"
        )
        rows = csv.DictReader(self.gateway.run(f'python3 -c "{ask}"').splitlines())
        states = {row["svname"].partition(":")[0]: row["status"] for row in rows}
        return [states.get(host.address, "MAINT") != "MAINT" for host in self.hosts]

    def assert_whole(self, note):
        """Every host runs that release, proved. Every head gets requests. No releases mixed."""
        assert (self.running(), self.proved()) == ([note] * 4, [True] * 4)
        assert self.admitted() == self.heads
        for host in self.hosts:
            joined = json_lines(host.path(f"{SERVICE}/work/0/joined.log"))
            assert all(notes == notes[:1] * len(notes) for notes in joined)

    def clear_away(self):
        self.group["hosts"] = [host.address for host in (*self.hosts, self.gateway)]
        self.write()
        self.pyinfra("remove", "-y")


def _note(argv):
    return argv[argv.index("--note") + 1]


def can_connect(address, port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((address, port)) == 0
