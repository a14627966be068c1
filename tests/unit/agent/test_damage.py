"""A host's files that are damaged, or of a newer format."""

import json
import os
import socket
import sys
from types import SimpleNamespace

import pytest

from inferfleet.agent.host.lock import lock
from inferfleet.agent.host.system import point, write_json
from inferfleet.agent.service import lifecycle
from inferfleet.agent.storage import store
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob
from inferfleet.plan.gateway.routing import ROUTING_FORMAT
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.ids import content_id
from inferfleet.plan.release.spec import RELEASE_FORMAT
from inferfleet.plan.validate.host_problems import file_problems
from inferfleet.probe.files import FORMAT, digest_of
from inferfleet.probe.layout import MARKER, Layout
from inferfleet.probe.service.checkpoints import CHECKPOINT_FORMAT
from inferfleet.probe.service.damage import item_damage, start_damage
from inferfleet.probe.service.gateways import _certificates
from inferfleet.probe.service.unused import leftovers
from inferfleet.probe.survey import survey
from inferfleet.results.storage.folder import RESULTS_FORMAT
from inferfleet.steps.deploy.start import PROOF_FORMAT
from inferfleet.steps.install.artifacts import _by_name
from inferfleet.steps.install.transfer import describe
from tests.support.damage import HARMS, deliver, harm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux only")

MODEL = {"config.json": b"{}", "shards/a.bin": b"a" * 100, "shards/b.bin": b"b" * 100}
MANIFEST = {
    "format": 1,
    "model": {"id": "m"},
    "bind": "127.0.0.1",
    "ports": [1, 2],
    "health_route": "/health",
    "key_variable": "API_KEY",
}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MARKER)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def seen(layout):
    return Survey.model_validate(survey(layout, [], [], names=["llm"]))


@pytest.fixture
def layout(tmp_path):
    """With the service llm, of the model m."""
    made = Layout(tmp_path / "root", "supervisord")
    service = made.service("llm")
    write_json(service.release("r") / "release.json", MANIFEST)
    point(service.current, service.release("r"))
    write_json(service.state_file, {"format": 1, "started": 1.5, "replicas": 2, "proof": "p"})
    write_json(service.proof("p") / "proof.json", {"format": 1, "key": "p", "release": "r"})
    service.secrets_file.touch()
    write_json(made.stored("tools", "supervisor-1") / MARKER, {"entries": []})
    deliver(made, "models", "m", MODEL)
    return made


@pytest.mark.parametrize(
    ("name", "how", "fault", "sent"),
    [
        ("shards/a.bin", "delete", "is missing", ["shards/a.bin"]),
        ("shards/a.bin", "empty", "has 0 of its 100 bytes", ["shards/a.bin"]),
        ("shards/a.bin", "truncate", "has 50 of its 100 bytes", ["shards/a.bin"]),
        (MARKER, "delete", "is missing", []),
        (MARKER, "empty", "is empty", []),
        (MARKER, "truncate", "is damaged", []),
    ],
)
def test_a_damaged_file_is_named_and_alone_is_sent_again(layout, name, how, fault, sent):
    folder = layout.stored("models", "m")
    inode = folder.stat().st_ino
    harm(folder / name, how)

    assert seen(layout).stores["models"] == []
    assert seen(layout).damage("llm") == [f"models/m/{name} {fault}"]
    assert deliver(layout, "models", "m", MODEL) == sent
    assert (contents(folder), seen(layout).damage("llm")) == (MODEL, [])
    assert (os.listdir(folder.parent), folder.stat().st_ino) == (["m"], inode)


def test_a_file_of_the_right_size_is_found_by_its_hash_and_is_remembered(layout):
    path = layout.stored("models", "m") / "shards/b.bin"
    path.unlink()
    path.write_bytes(bytes(100))
    fault = ["models/m/shards/b.bin fails its hash"]

    assert seen(layout).damage("llm") == []
    assert store.verify(layout, [("models", "m")]) == fault
    assert seen(layout).damage("llm") == fault
    assert deliver(layout, "models", "m", MODEL) == ["shards/b.bin"]
    assert seen(layout).damage("llm") == []


def test_a_repair_from_other_packages_keeps_only_what_was_never_ours(layout):
    folder = layout.stored("models", "m")
    (folder / "notes").write_bytes(b"the operator's")
    solved_anew = {"config.json": b"{}", "c.bin": b"c"}

    assert deliver(layout, "models", "m", solved_anew) == ["c.bin"]
    assert contents(folder) == {**solved_anew, "notes": b"the operator's"}


def test_links_and_modes_are_repaired_and_bytecode_may_change(layout):
    files = {"lib/__pycache__/a.pyc": b"code"}
    program = describe("python3", b"#!", executable=True)
    more = [program, {"name": "python", "link": "python3"}]
    folder = layout.stored("models", "env")
    folder.mkdir()
    (folder / "python3").write_bytes(b"#!")
    deliver(layout, "models", "env", files, more)
    harm(folder / "lib/__pycache__/a.pyc", "truncate")
    assert item_damage(folder) is None

    (folder / "python3").chmod(0o444)
    (folder / "python").unlink()
    faults = "models/env/python3 is not executable, models/env/python is missing"
    assert item_damage(folder) == faults
    deliver(layout, "models", "env", files, more)
    assert item_damage(folder) is None


def test_an_environment_that_was_built_without_a_list_of_files_is_whole(layout):
    folder = layout.stored("runtimes", "venv")
    write_json(folder / MARKER, {"service": "llm"})
    (folder / "pyvenv.cfg").touch()

    assert seen(layout).stores["runtimes"] == ["venv"]


@pytest.mark.parametrize("text", ["", '{"form', "[]", "null", "7", '{"format": 1}', "\0" * 9])
@pytest.mark.parametrize("name", ["state.json", "proofs/p/proof.json", "current/release.json"])
def test_a_damaged_record_hides_no_replica_and_frees_no_model(layout, name, text):
    (layout.service("llm").path / name).write_text(text)

    assert len(seen(layout).service("llm").replicas) == 2
    assert leftovers(layout, ["llm"]).count("models/m") == 0
    # A release's files are known by their digests.
    assert name.startswith("current") or name in seen(layout).damage("llm")[0]


def test_a_damaged_release_is_known_by_the_copy_in_the_state(layout):
    service = layout.service("llm")
    lifecycle.install(layout, "llm", "r", "", [], {})
    harm(service.current / "release.json", "empty")

    assert seen(layout).service("llm").manifest == MANIFEST


@pytest.mark.parametrize("how", HARMS)
def test_a_gateway_knows_no_key_or_certificate_that_is_cut_short(layout, how):
    gateway, pem = layout.gateway("llm"), "-----BEGIN CERTIFICATE-----\n"
    gateway.path.mkdir(parents=True)
    gateway.keys_file.write_text(f"{digest_of('sesame')} sesame\n")
    gateway.certificate(content_id(pem)).write_text(pem)
    assert (len(gateway.keys()), _certificates(gateway)) == (1, [content_id(pem)])

    for path in list(gateway.path.iterdir()):
        harm(path, how, share=0.95)

    assert (gateway.keys(), _certificates(gateway)) == ({}, [])


@pytest.mark.parametrize(
    "name",
    [
        *("lock", f"models/m/{MARKER}", f"tools/supervisor-1/{MARKER}"),
        *("services/llm/state.json", "services/llm/job/job.json", "services/other/state.json"),
        *("services/llm/current/release.json", "services/llm/releases/old/release.json"),
        *("services/llm/proofs/p/proof.json", "services/llm/proofs/old/proof.json"),
        *("services/llm/checkpoints/ended.json", "services/llm/bench/record.json"),
        *(f"services/llm/checkpoints/{one}/checkpoint.json" for one in ("open", "last")),
        "gateways/llm/gateway.json",
    ],
)
def test_a_file_of_a_newer_format_is_refused_whatever_else_it_holds(layout, name):
    newest = 2 if name.endswith("gateway.json") else 1
    write_json(layout.root / name, {"format": newest + 1})

    with pytest.raises(Failure) as refusal:
        seen(layout)

    assert str(refusal.value) == (
        f"{layout.root / name} has format {newest + 1}, "
        f"and this inferfleet reads only format {newest}. "
        "A newer version wrote it, so upgrade inferfleet."
    )


def test_a_newer_file_that_comes_after_the_survey_is_not_rewritten(layout):
    files = [layout.service("llm").state_file, layout.lock_file]
    for file in files:
        write_json(file, {"format": 2})

    with pytest.raises(Failure, match="has format 2"):
        lifecycle.install(layout, "llm", "r", "", [], {})
    with pytest.raises(Failure, match="has format 2"):
        lifecycle.remove(layout, "llm")
    with pytest.raises(Failure, match="has format 2"):
        lock(layout, "run", "me")
    assert [json.loads(file.read_text()) for file in files] == [{"format": 2}] * 2


def test_no_format_is_written_that_could_not_be_read():
    written = (RELEASE_FORMAT, ROUTING_FORMAT, CHECKPOINT_FORMAT, PROOF_FORMAT, RESULTS_FORMAT)

    assert max(*written, lifecycle.STATE_FORMAT) == FORMAT


def test_whatever_keeps_a_port_after_the_stop_is_named_with_its_pid(layout):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        problem = lifecycle.await_ports(layout, {**MANIFEST, "ports": [port]}, 0)

    assert problem.startswith(f"port {port} is in use by ")
    assert problem.endswith(f" (pid {os.getpid()})")


@pytest.mark.parametrize(
    ("mounted", "flag", "lacking", "cause"),
    [
        ("", os.ST_RDONLY, [], "is on a read-only file system"),
        ("", getattr(os, "ST_NOEXEC", 0), [], "is mounted noexec"),
        ("models", os.ST_RDONLY, [("models", "m")], "is on a read-only file system"),
        ("models", os.ST_RDONLY, [], None),
        ("models", getattr(os, "ST_NOEXEC", 0), [("models", "m")], None),
    ],
)
def test_a_disk_is_refused_for_what_it_would_not_allow(
    layout, monkeypatch, mounted, flag, lacking, cause
):
    def statvfs(path):
        return SimpleNamespace(f_flag=flag * path.is_relative_to(layout.root / mounted))

    monkeypatch.setattr(os, "statvfs", statvfs)
    spec = SimpleNamespace(name="llm", manifest=lambda: MANIFEST)

    found = list(file_problems(seen(layout), [SimpleNamespace(spec=spec, lacking=lacking)]))

    assert [(cause in one.cause, one.is_error) for one in found] == [(True, True)] * bool(cause)


def test_sending_a_model_goes_through_its_list_of_files_a_fixed_number_of_times(
    layout, monkeypatch
):
    class Names(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    files = {f"{number}.bin": b"%d" % number for number in range(20)}
    blobs, names = [Blob(name=name, size=1, sha256="0" * 64) for name in files], Names(files)
    reads, read_json = [], store.read_json
    monkeypatch.setattr(store, "read_json", lambda path: reads.append(path) or read_json(path))

    assert _by_name(blobs, list)(names) == blobs
    assert len(deliver(layout, "models", "many", files)) == 20
    assert names.passes == 1
    assert len(reads) < 6


@pytest.mark.parametrize("text", ["\0" * 6, "", "1"])
def test_a_damaged_pid_file_names_no_supervisord(layout, text):
    folder = layout.service("llm").supervisord(0)
    folder.mkdir(parents=True)
    (folder / "supervisord.pid").write_text(text)

    assert seen(layout).service("llm").stopped
    lifecycle.remove(layout, "llm")
    assert layout.services() == []


@pytest.mark.parametrize(
    ("left", "fault"),
    [
        ("exec a \\\n  c\n", None),
        ("exec a \\\n", "is damaged"),
        ("exec", "is damaged"),
        ("", "is empty"),
    ],
)
def test_a_release_may_start_with_an_edit_but_not_with_a_file_that_is_cut_short(
    layout, left, fault
):
    service = layout.service("llm")
    write_json(service.current / MARKER, {"launch-0.sh": digest_of("exec a \\\n  b\n")})
    (service.current / "launch-0.sh").write_text(left)
    text = fault and f"services/llm/current/launch-0.sh {fault}"

    assert start_damage(service, service.current) == text
    assert seen(layout).damage("llm") == ([text] if text else [])


def test_a_folder_in_a_store_that_cannot_be_read_ends_no_survey(layout):
    # Root may read any folder, so a loop of links stands in for lost+found.
    layout.stored("models", "closed").symlink_to("closed")

    assert seen(layout).stores["models"] == ["m"]
