"""What the agent's side of a rollout leaves in a host's folder. No engine is started."""

import errno
import json
import os
import stat
import sys
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferfleet.agent.host import history, system
from inferfleet.agent.host.files import bytes_held
from inferfleet.agent.rpc import wire
from inferfleet.agent.service import checkpoints, lifecycle
from inferfleet.agent.storage import pruning, releases, store
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import exports, read_json
from inferfleet.probe.layout import LAST, OPEN, Layout
from inferfleet.probe.service.damage import SUPERVISOR_PREFIX

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux only")

KEY = {"API_KEY": "sesame"}
# Launch scripts, with and without secrets.
STOCK = ("# Sets API_KEY.\n. /srv/secrets.env\nexec engine\n", "exec engine\n")
OWN = (". /srv/secrets.env\nexec engine\n", "exec engine\n")


def sending(*contents):
    left = list(contents)
    return SimpleNamespace(blocks=lambda size: [left.pop(0)])


def entries(files):
    return [
        {"name": name, "size": len(content), "sha256": sha256(content).hexdigest()}
        for name, content in files.items()
    ]


class Host:
    def __init__(self, root):
        self.layout = Layout(root, "supervisord")
        self.service = self.layout.service("llm")
        self.store("tools", f"{SUPERVISOR_PREFIX}4", {"supervisord.py": b"pass"})

    def store(self, kind, item, files):
        missing = store.begin(self.layout, kind, item, "llm", entries(files))
        store.put(self.layout, kind, item, missing, sending(*files.values()))
        assert store.finish(self.layout, kind, item) == {}

    def steps(self, release, secrets, scripts=OWN, variable="API_KEY"):
        """Those of one serve, each of which is reported as done."""
        layout = self.layout
        manifest = {"bind": "127.0.0.1", "ports": [0], "key_variable": variable}
        files = {"release.json": json.dumps(manifest), "launch-0.sh": scripts[not secrets]}
        files = {name: text.encode() for name, text in files.items()}
        releases.put_release(layout, "llm", release, entries(files), sending(*files.values()))
        yield "staged"
        checkpoints.open_checkpoint(layout, "llm", "serve", release, None, True)
        yield "opened"
        lifecycle.install(layout, "llm", release, exports(secrets), [], {"fleet": "f"})
        yield "installed"
        self.service.proof(release).mkdir(parents=True)
        (self.service.proof(release) / "requests-0.jsonl").write_text("{}\n")
        lifecycle.set_proof(layout, "llm", release, {"key": release, "release": release})
        yield "proved"
        history.note(layout, "llm", "passed", release)
        yield "noted"
        checkpoints.close_checkpoint(layout, "llm", True, ["serve", release])
        yield "closed"
        pruning.prune(layout, ["llm"])
        yield "pruned"

    def serve(self, release, secrets, until="pruned", **options):
        assert until in self.steps(release, secrets, **options)

    def forget_secret_names(self):
        """As the first versions left a host."""
        for path in [self.service.state_file, *self.service.path.glob("*/*/checkpoint.json")]:
            record = read_json(path)
            record.get("state", record).pop("secret_names", None)
            path.write_text(json.dumps(record))

    def roll_back(self):
        checkpoints.check_return(self.layout, "llm", LAST)
        checkpoints.go_back(self.layout, "llm", LAST, old_secrets=False)

    def revert_host(self):
        return checkpoints.go_back(self.layout, "llm", OPEN, old_secrets=True)

    @property
    def has(self):
        return self.service.current.readlink().name, self.service.secrets()


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "inferfleet")


@pytest.mark.parametrize("scripts", [STOCK, OWN], ids=["stock", "own"])
@pytest.mark.parametrize("has_records", [True, False])
def test_a_rollback_to_before_the_key_is_refused(host, scripts, has_records):
    host.serve("open", {}, scripts=scripts)
    host.serve("keyed", KEY, scripts=scripts)
    if not has_records:
        host.forget_secret_names()

    with pytest.raises(Failure, match="release open is from before api_key"):
        host.roll_back()


@pytest.mark.parametrize(("scripts", "has_records"), [(STOCK, True), (STOCK, False), (OWN, True)])
def test_a_rollback_keeps_the_present_key(host, scripts, has_records):
    host.serve("one", KEY, scripts=scripts)
    host.serve("two", {"OTHER_KEY": "new"}, variable="OTHER_KEY")
    if not has_records:
        host.forget_secret_names()

    host.roll_back()

    assert host.has == ("one", {"API_KEY": "new", "OTHER_KEY": "new"})


def test_a_release_with_secrets_that_nothing_names_is_not_trusted_with_the_key(host):
    host.serve("one", {"TOKEN": "t"})
    host.serve("two", {"TOKEN": "t", **KEY})
    host.forget_secret_names()

    with pytest.raises(Failure, match="release one has no record of an api_key"):
        host.roll_back()


def test_a_host_without_records_gets_one_at_its_next_rollout(host):
    host.serve("one", KEY)
    host.forget_secret_names()
    host.serve("two", KEY)

    host.roll_back()

    assert host.has == ("one", KEY)


def test_a_rollback_is_refused_when_the_earlier_key_is_gone(host):
    host.serve("keyed", KEY)
    host.serve("open", {})

    with pytest.raises(Failure, match="release keyed reads the secret API_KEY, which is gone"):
        host.roll_back()


def test_a_release_that_is_put_back_gets_a_key_though_its_own_was_lost(host):
    host.serve("one", KEY)
    host.service.secrets_file.write_text("")
    host.serve("two", {"API_KEY": "new"}, until="installed")

    assert not host.revert_host()
    assert host.has == ("one", {"API_KEY": "new"})


def test_a_failed_rollout_does_not_lead_back_past_the_key(host):
    host.serve("open", {})
    host.serve("keyed", KEY)
    system.delete(host.service.proof("keyed"))
    lifecycle.set_proof(host.layout, "llm", "keyed", None)
    host.serve("bad", KEY, until="installed")

    host.revert_host()

    assert host.has == ("keyed", KEY)


def test_undoing_the_rollout_that_added_the_key_says_so(host):
    host.serve("open", {})
    host.serve("keyed", KEY, until="installed")

    assert host.revert_host()
    assert host.has == ("open", {})


def test_a_release_has_its_key_before_a_reboot_could_start_it(host, monkeypatch):
    host.serve("open", {})
    seen, real_point = [], system.point

    def point(link, target):
        real_point(link, target)
        seen.append(host.has)

    monkeypatch.setattr(system, "point", point)
    host.serve("keyed", KEY)

    assert seen[-1] == ("keyed", KEY)


class Flushed:
    """What POSIX promises after a power cut: each file and folder as its last fsync found it."""

    def __init__(self, root, monkeypatch):
        self.root, self.held, self.count, self._open = root, {}, 0, []
        monkeypatch.setattr(os, "fsync", self._fsync)

    def _fsync(self, descriptor):
        # Held open, so that no later file gets its number.
        self._open.append(os.dup(descriptor))
        self.held[os.fstat(descriptor).st_ino] = self._content(Path(f"/proc/self/fd/{descriptor}"))
        self.count += 1

    def _content(self, path):
        if not stat.S_ISDIR(path.stat().st_mode):
            # Nothing is ever read from the reserve.
            return path.read_bytes() if path.stat().st_size < 1 << 20 else path.stat().st_size
        return {child.name: child.lstat().st_ino for child in path.iterdir()}

    def at_risk(self):
        paths = (path for path in [self.root, *self.root.rglob("*")] if not path.is_symlink())
        return [p for p in paths if self.held.get(p.stat().st_ino, {}) != self._content(p)]

    def close(self):
        for descriptor in self._open:
            os.close(descriptor)


@pytest.fixture
def flushed(tmp_path, monkeypatch):
    made = Flushed(tmp_path, monkeypatch)
    yield made
    made.close()


def test_each_step_of_a_rollout_is_on_the_disk_when_it_returns(flushed, host):
    for release in ("one", "two", "three"):
        for step in host.steps(release, KEY):
            assert flushed.at_risk() == [], f"{release} was {step}"

    host.roll_back()
    assert flushed.at_risk() == []
    lifecycle.remove(host.layout, "llm")
    assert flushed.at_risk() == []


def test_a_finished_model_is_on_the_disk(flushed, host):
    host.store("models", "m", {"config.json": b"{}", "shards/1.bin": b"weights"})

    assert flushed.at_risk() == []


def test_a_small_file_that_a_power_cut_has_zeroed_is_sent_again(tmp_path):
    (entry,) = entries({"config.json": b"{}"})
    for name, content in {"whole": b"{}", "zeroed": bytes(2), "short": b"{"}.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o444)

    held = [bytes_held(tmp_path / name, entry) for name in ("whole", "zeroed", "short")]

    assert held == [None, 0, 0]


def test_a_folder_of_many_files_is_flushed_in_one_go(tmp_path, flushed, monkeypatch):
    disks = []
    monkeypatch.setattr(system, "flush_disk", disks.append)
    (tmp_path / "draft").mkdir()
    for number in range(200):
        (tmp_path / "draft" / str(number)).touch()

    system.commit(tmp_path / "draft", tmp_path / "whole")

    assert (disks, flushed.count) == ([tmp_path / "draft"], 1)


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "state.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)

    outcome = wire.outcome_of(lambda: system.write_file(path, b"new"))

    advice = "Make room there, and run again."
    error = f"the disk is full, so {path} cannot be written. {advice}"
    assert outcome == {"error": error, "kind": "DiskFull"}
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
