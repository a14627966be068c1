"""The ways to keep the scripted engine deployed on the lab's hosts: ours, and its peers'."""

import compileall
import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.clients import installed
from tests.support import lab
from tests.support.controller import BIN, ENGINE, PROJECT, Controller, json_lines

JOB = Path(__file__).with_name("job")
ANSIBLE, MITOGEN = "2.19.15", "0.3.54"
SSH = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
# Its ordinary speed gates would measure the two cores that all the hosts share.
ONE_WAVE = {"canary": 0, "wave": "100%", "max_slowdown": None, "ready_timeout": 600}


@dataclass
class Deployer:
    """Each serves on a port of its own. `note` is the one setting that changes."""

    controller: Controller
    hosts: Sequence[lab.LabHost]
    service: str
    port: int

    def argv(self, note: str) -> list[Any]:
        raise NotImplementedError

    @property
    def work(self) -> str:
        return f"/opt/{self.service}/work"

    def deploy(self, note: str) -> float:
        """Return the seconds that it took, having seen that every host runs `note`."""
        argv, began = self.argv(note), time.monotonic()
        self.controller.finish(self.controller.start(argv), timeout=3600)
        seconds = time.monotonic() - began
        for host in self.hosts:
            if json_lines(host.path(f"{self.work}/starts.log"))[-1]["argv"][-1] != note:
                raise SystemExit(f"{self.service} has left {host.address} on another setting")
        return seconds

    def starts(self) -> int:
        return sum(len(json_lines(host.path(f"{self.work}/starts.log"))) for host in self.hosts)

    def settings(self, note: str) -> dict[str, Any]:
        # In a shell, which is quicker than either peer's own way to retry.
        ask = f"curl -sf -o /dev/null 127.0.0.1:{self.port}/v1/models"
        wait = f"timeout 60 sh -c 'until {ask}; do sleep 0.1; done'"
        return {"service": self.service, "port": self.port, "note": note, "health_wait": wait}


class Ours(Deployer):
    rollout: dict[str, Any] = ONE_WAVE

    @property
    def work(self) -> str:
        return "/opt/inferfleet/services/llm/work/0"

    def argv(self, note: str) -> list[Any]:
        settings = {"port": self.port, "bind": "0.0.0.0", "rollout": self.rollout}
        self.controller.write(args={"note": note}, **settings)
        return list(self.controller.playbook_argv("serve", "-y"))


class Floor(Deployer):
    """pyinfra's start and one command on each host, with a plain inventory."""

    def argv(self, note: str) -> list[Any]:
        return [BIN / "pyinfra", "plain.py", "exec", "--", "true"]

    def deploy(self, note: str) -> float:
        began = time.monotonic()
        self.controller.finish(self.controller.start(self.argv(note)))
        return time.monotonic() - began


class Stock(Deployer):
    def argv(self, note: str) -> list[Any]:
        data = (f"--data={key}={value}" for key, value in self.settings(note).items())
        return [BIN / "pyinfra", "plain.py", JOB / "stock.py", "-y", *data]


class Ansible(Deployer):
    """With pipelining, a fork for each host, no facts, and connections that outlast a run."""

    strategy = "linear"

    def argv(self, note: str) -> list[Any]:
        program = installed("ansible-core", ANSIBLE, f"mitogen=={MITOGEN}")
        environment, folder = Path(program).parents[1], self.controller.folder
        (plugins,) = environment.glob("lib/*/site-packages/ansible_mitogen/plugins/strategy")
        settings = {
            "PIPELINING": "true",
            "FORKS": len(self.hosts),
            "PYTHON_INTERPRETER": "/usr/bin/python3",
            "SSH_ARGS": "-oControlMaster=auto -oControlPersist=300",
            "SSH_TRANSFER_METHOD": "piped",
            "TIMEOUT": 120,
            "STRATEGY": self.strategy,
            "STRATEGY_PLUGINS": plugins,
            "HOME": folder / "ansible",
        }
        return [
            *("env", *(f"ANSIBLE_{name}={value}" for name, value in settings.items())),
            *(environment / "bin/ansible-playbook", JOB / "ansible.yaml"),
            f"--inventory={','.join(host.address for host in self.hosts)},",
            *("--user=ops", f"--private-key={lab.KEY}"),
            f"--ssh-common-args=-oUserKnownHostsFile={folder}/known_hosts",
            f"--extra-vars={json.dumps(self.settings(note))}",
            f"--extra-vars=fetched={folder}/ansible",
        ]


class Mitogen(Ansible):
    strategy = "mitogen_linear"


def prepare(folder: Path, hosts: Sequence[lab.LabHost]) -> Controller:
    """pip has compiled the peers' bytecode, and this compiles ours."""
    compileall.compile_dir(PROJECT / "inferfleet", quiet=1)
    addresses = [host.address for host in hosts]
    controller = Controller(folder, addresses, SSH)
    controller.env["XDG_CACHE_HOME"] = str(folder / "cache")
    controller.env.pop("PYTHONDONTWRITEBYTECODE", None)
    login = {"ssh_user": "ops", "ssh_key": SSH["key"], "ssh_known_hosts_file": "known_hosts"}
    (folder / "plain.py").write_text(f"hosts = {(addresses, login)!r}\n")
    (folder / "fetched").mkdir()
    keys = subprocess.run(["ssh-keyscan", *addresses], capture_output=True, check=True).stdout
    (folder / "known_hosts").write_bytes(keys)
    for host in hosts:
        shutil.copy(ENGINE, host.path("/opt/engine.py"))
    return controller


def hardware() -> str:
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return f"{os.cpu_count()} cores of {model.strip(': ' + chr(9))}"
