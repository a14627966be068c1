"""Damages one file of an @local host, and holds every command to the truth about it."""

import http.client
import os
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from inferfleet.agent.process import watchdog
from inferfleet.agent.process.supervision import start
from inferfleet.agent.storage import store
from inferfleet.probe.layout import MARKER, Layout
from inferfleet.probe.service.watchdog import record_of, zipapp_of
from inferfleet.steps.install.transfer import describe
from tests.support.disks import send
from tests.support.lab import wait_until

KEY = "open-sesame"
HARMS = ("empty", "truncate", "delete")
COMMANDS = ("serve", "stop", "restart", "rollback", "remove")
# It does not start without its model, as the scripted engine alone would.
_LAUNCH = 'grep -qx weights "$0/weights.bin" && exec python3 engine.py --port "$@"'


def write_fleet(local, note):
    command = ["sh", "-c", _LAUNCH, "{model}", "{port}"]
    # An engine that takes no time has the speed of whatever else the machine is doing.
    rollout = {"ready_timeout": 60, "max_slowdown": None}
    local.write(command=command, api_key={"env": "LLM_KEY"}, args={"note": note}, rollout=rollout)


def harm(path, how, share=0.5):
    """In place, so that hard links to it suffer too. A link is lost, or becomes an empty file."""
    if how == "delete" and path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif how == "delete" or path.is_symlink():
        path.unlink()
        if how != "delete":
            path.touch()
    else:
        mode = path.stat().st_mode
        path.chmod(0o600)
        # Within a line: a release's file that ends with a whole one is taken for an edit.
        kept = path.read_bytes()[: int(path.stat().st_size * share)].rstrip(b"\n")
        os.truncate(path, len(kept) if how == "truncate" else 0)
        path.chmod(mode)


def deliver(layout, kind, item, files, more=()):
    """As the controller would, with one request for each file. Returns those that were sent."""
    entries = [*(describe(name, content) for name, content in files.items()), *more]
    missing = store.begin(layout, kind, item, "llm", entries) or {}
    for name, offset in missing.items():
        payload = SimpleNamespace(blocks=lambda size, rest=files[name][offset:]: [rest])
        store.put(layout, kind, item, {name: offset}, payload)
    assert store.finish(layout, kind, item) == {}
    return list(missing)


@pytest.fixture
def host(local):
    return Host(local)


class Host:
    """After two rollouts, of the releases "one" and "two". Each case starts from a copy of that."""

    def __init__(self, local):
        self.local, self.root, self.copy = local, local.root, local.folder / "whole"
        (local.folder / "model/config.json").write_text("{}")
        local.env["LLM_KEY"] = KEY
        for note in ("one", "two"):
            write_fleet(local, note)
            self.run("serve", status=0)
        subprocess.run(["cp", "-a", self.root, self.copy], check=True)
        self.service = Layout(self.root, "supervisord").service("llm")
        proof = self.service.proof(self.service.state()["proof"]) / "proof.json"
        release = [path for path in self.service.current.resolve().rglob("*") if path.is_file()]
        # What a repair must bring back byte for byte, and what it may write anew.
        self.fixed = [*self.root.glob("models/**/*"), *self.root.glob("tools/**/*"), *release]
        self.fixed = [path for path in self.fixed if path.is_file() and path.name != MARKER]
        self.fixed.append(self.service.secrets_file)
        self.records = [self.service.state_file, self.service.current, proof]
        self.records += [self.service.path / "masking.py", self.service.supervisord(0) / "start.sh"]
        self.records += self.root.glob(f"*/*/{MARKER}")
        # Their drift names the watchdog, and not the file.
        layout = self.service.layout
        self.watchdogs = [zipapp_of(layout), record_of(layout), self.service.watchdog_file]
        self.watchdogs.append(self.service.enabled_file)

    def paths(self):
        """All below the root folder, in an order that ids and times do not change."""
        ids = {self.local.link("current"): "two", self.local.link("previous"): "one"}
        for proof in self.copy.glob("services/llm/proofs/*"):
            ids[proof.name] = "two" if proof.name == self.records[2].parent.name else "one"
        names = [path.relative_to(self.copy) for path in self.copy.rglob("*")]
        names.sort(key=lambda name: [ids.get(part, part) for part in name.parts])
        return [self.root / name for name in names]

    def reset(self, is_up):
        """If the engine is not to be up, it has died as in a reboot."""
        wait_until(lambda: not self._kill_all())
        shutil.rmtree(self.root, ignore_errors=True)
        subprocess.run(["cp", "-a", self.copy, self.root], check=True)
        if is_up:
            start(self.service)
            wait_until(self.answers)
            watchdog.mark_verified(self.service)
            with patch.object(watchdog, "_arrange_boot"):
                watchdog.start_watchdog(self.service.layout)

    def suffer(self, path, how, is_up, command, share=0.5):
        """Run `command` on the damaged host, and then `serve`, which must put it right."""
        self.reset(is_up)
        needed = (*self.fixed, *self.records)
        is_harmed = how == "delete" or path.lstat().st_size
        is_needed = is_harmed and any(
            one.is_relative_to(path) for one in (*needed, *self.watchdogs)
        )
        # A folder's loss is told by what was in it.
        is_named = is_harmed and path in needed
        harm(path, how, share)
        engines = self.engines()

        status = self.run("status")
        assert status.status == (3 if is_needed else 0) * is_up or status.status == 1, status.output
        assert is_up or status.status == 1, status.output
        assert not is_named or path.name in status.output, status.output
        if command == "serve":
            self.run("history", status=0)
        else:
            self._expect(command, self.run(command), engines)

        served = self.run("serve", status=0)
        assert command != "serve" or not is_named or path.name in served.output, served.output
        self._expect_serving("two", served)
        for file in self.fixed:
            assert file.read_bytes() == (self.copy / file.relative_to(self.root)).read_bytes()
        self.run("status", status=0)

    def _expect(self, command, outcome, engines):
        if command in ("stop", "remove"):
            assert (outcome.status, self.engines()) == (0, {}), outcome.output
            assert command == "stop" or not self.root.exists(), list(self.root.rglob("*"))
        elif outcome.status:
            # A refusal must come before anything is stopped.
            assert (outcome.status, self.engines()) == (1, engines), outcome.output
            assert "STUCK" not in outcome.output, outcome.output
        else:
            self._expect_serving("one" if command == "rollback" else "two", outcome)
            assert not self.engines().keys() & engines.keys(), outcome.output

    def _expect_serving(self, note, outcome):
        assert list(self.engines().values()) == [note], outcome.output
        assert (self.answers(), self.answers(key="")) == (True, False), outcome.output

    def run(self, playbook, status=None):
        return self.local.pyinfra(playbook, "-y", status=status)

    def engines(self):
        """The release that each process of an engine runs, by pid."""
        found = {}
        for pid in self.local.processes():
            with suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
                found |= {pid: words[-1]} if words[1:2] == ["engine.py"] else {}
        return found

    def answers(self, key=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", self.local.port, timeout=30)
        with suppress(OSError), closing(connection):
            connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
            return connection.getresponse().status == 200
        return False

    def _kill_all(self):
        send(pids := self.local.processes(), signal.SIGKILL)
        return pids
