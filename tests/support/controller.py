"""A folder with a fleet file, in which tests run the real commands as an operator would."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

PROJECT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ENGINE = Path(__file__).with_name("scripted_engine.py")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT = 600
AWKWARD = 'it\'s "$HOME" ${X} `id` 100% %i %(here)s {{ x }} \\n ;#é🦙\t\r\nsecond line\\\n'


def steady_warnings(summary):
    """Without those that only tell how busy the machine under the tests is."""
    of_the_machine = ("the client was the bottleneck", "the engine stood still")
    return [text for text in summary["warnings"] if not text.startswith(of_the_machine)]


def unavailable(reason):
    """Skip, except in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


# Below the kernel's own range, where a client's socket may take the port of a second replica.
_FIRST_PORT = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 9 * 1000
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000, 10))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stderr + self.stdout

    @property
    def curl_line(self):
        return self.stdout.partition("Try it:\n")[2].splitlines()[0]

    @property
    def json(self):
        return json.loads(self.stdout)

    def row(self, host):
        """The cells of the first row for `host` in the closing table."""
        return next(row for row in map(str.split, self.stdout.splitlines()) if row[:1] == [host])


class Controller:
    # The tests set this to a Preloaded. The benchmarks time the start of Python too.
    preloaded = None

    def __init__(self, folder, hosts, ssh=None):
        self.folder = folder
        self.group = {"hosts": hosts, "ssh": ssh}
        self.port = free_port()
        # What each command is run through.
        self.prefix = []
        self.env = {
            **{name: value for name, value in os.environ.items() if name != "FORCE_COLOR"},
            "FLEET": "fleet.yaml",
            "INFERFLEET_SUPERVISOR": "supervisord",
            "XDG_DATA_HOME": str(folder / "user's 100% data"),
        }
        (folder / "model").mkdir()
        (folder / "model/weights.bin").write_bytes(b"weights")
        shutil.copy(ENGINE, folder / "engine.py")

    def service(self, **settings):
        return {
            "group": "pool",
            "engine": "command",
            "command": ["python3", "engine.py", "--bind", "{bind}", "--port", "{port}"],
            "model": "./model",
            "files": ["engine.py"],
            "port": self.port,
            "workload": {"input_tokens": 8, "output_tokens": 4, "concurrency": 2},
            "checks": [{"prompt": "The capital of France is", "contains": "Paris"}],
            "rollout": {"ready_timeout": 60},
            **settings,
        }

    def write(self, **settings):
        self.write_services(llm=self.service(**settings))

    def write_services(self, **services):
        fleet = {"version": 1, "groups": {"pool": self.group}, "services": services}
        (self.folder / self.env["FLEET"]).write_text(yaml.safe_dump(fleet, sort_keys=False))

    def jump_through(self, bastion, hosts):
        """Reach `hosts` by ProxyJump, from a home folder of the test's own."""
        self.env["HOME"] = str(self.folder)
        (self.folder / ".ssh").mkdir()
        login = f"HostName {bastion.address}\nUser ops\nIdentityFile {self.group['ssh']['key']}"
        addresses = " ".join(host.address for host in hosts)
        config = f"Host jump\n{login}\n\nHost {addresses}\nProxyJump jump\n"
        (self.folder / ".ssh/config").write_text(config)

    def playbook_argv(self, playbook, *options):
        path = playbook if playbook.endswith(".py") else PROJECT / "deploys" / f"{playbook}.py"
        return [BIN / "pyinfra", PROJECT / "inventory.py", path, *options]

    def start(self, argv, stdin=subprocess.DEVNULL, **options):
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*self.prefix, *argv], cwd=self.folder, env=self.env, text=True, **streams, **options
        )

    def finish(self, process, status=0, timeout=TIMEOUT):
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
        return self._checked(Outcome(process.returncode, stdout, stderr), status)

    def _checked(self, outcome, status):
        """With a `status` of None, any will do."""
        assert status in (None, outcome.status), outcome.output
        assert "Traceback" not in outcome.output, outcome.output
        assert not (self.folder / "pyinfra-debug.log").exists()
        return outcome

    def pyinfra(self, playbook, *options, status=0):
        """In a preloaded process, where that can be. `inferfleet` and `start` use a new one."""
        argv = self.playbook_argv(playbook, *options)
        if self.prefix or not (self.preloaded and self.preloaded.suits(self.env)):
            return self.finish(self.start(argv), status)
        outcome = Outcome(*self.preloaded.run(argv, self.folder, self.env, TIMEOUT))
        return self._checked(outcome, status)

    def serve(self, *options, status=0):
        return self.pyinfra("serve", "-y", *options, status=status)

    def inferfleet(self, *arguments, status=0):
        return self.finish(self.start([BIN / "inferfleet", *arguments]), status)

    def shell(self, line):
        return self.finish(self.start(["sh", "-c", line])).stdout

    def runs(self):
        return sorted((self.folder / "results").glob("*"), key=lambda run: run.stat().st_mtime_ns)

    def record(self):
        return json.loads((self.runs()[-1] / "run.json").read_text())

    def bytes_from(self, host):
        return self.record()["hosts"][host]["bytes_from"]

    def results(self, host, service="llm"):
        return self.runs()[-1] / host / service

    def summary(self, host, service="llm"):
        return json.loads((self.results(host, service) / "summary.json").read_text())
