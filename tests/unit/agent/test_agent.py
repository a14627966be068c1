"""A real agent on this machine, and the link to it."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import gevent
import pytest
from gevent import socket

from inferfleet.agent.rpc.registry import CONCURRENT, MODULES
from inferfleet.errors import Failure
from inferfleet.plan.host.questions import questions
from inferfleet.probe.errors import DiskFull, HashMismatch, failure_of, outcome_from
from inferfleet.probe.jobs import tasks
from inferfleet.resources import PACKAGE
from inferfleet.steps.rpc.connection import Connection, ConnectionLost, Payload
from inferfleet.steps.rpc.zipapp import PYTHON_OPTIONS, first_zipapp, zipapp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux only")


@pytest.fixture
def link(tmp_path):
    ours, theirs = socket.socketpair()
    os.set_blocking(theirs.fileno(), True)
    env = {**os.environ, "XDG_DATA_HOME": str(tmp_path), "INFERFLEET_SUPERVISOR": "supervisord"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs.fileno())
    with theirs:
        process = subprocess.Popen([sys.executable, *PYTHON_OPTIONS], env=env, **streams)
    made = Connection(ours, process)
    made.send(b"%d\n%s" % (len(first_zipapp()), first_zipapp()))
    yield made
    made.close()
    process.kill()
    process.wait()


@pytest.fixture
def whole(link):
    link.call("put_code", {}, Payload(len(zipapp()), [zipapp()]))
    return link


@pytest.fixture
def stuck_download(whole):
    """A download that has reached a server which has yet to answer. Yields it and that socket."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        entry = {"name": "a", "size": 1, "sha256": "0" * 64, "url": url}
        where = {"store": "models", "item": "m"}
        whole.call("begin", {**where, "service": "llm", "entries": [entry]})

        def download():
            try:
                return whole.call("download", {**where, "headers": {}})
            except Failure as failure:
                return failure

        task = gevent.spawn(download)
        # The first connection only asks whether the site can be reached.
        socket.wait_read(server.fileno(), timeout=30)
        server.accept()[0].close()
        yield task, server


def test_every_request_is_a_function_of_its_module():
    for verb, module in MODULES.items():
        assert callable(getattr(import_module(f"inferfleet.{module}"), verb))
    assert set(MODULES) >= CONCURRENT


def test_every_task_is_listed():
    defined = inspect.getmembers(
        tasks, lambda one: inspect.iscoroutinefunction(inspect.unwrap(one))
    )
    own = {name for name, task in defined if task.__module__ == tasks.__name__ and name[0] != "_"}

    assert "verify" in own
    assert own <= tasks.TASKS.keys()


def test_every_handler_that_a_step_calls_is_listed():
    source = "".join(path.read_text() for path in (PACKAGE / "steps").rglob("*.py"))
    called = set(re.findall(r"(?:agent|control|self|connection)\._?remote\(([\w.]+)", source))
    variables = {"handler", "check", "end", "get"}

    assert len(called) > 50
    assert {name.rpartition(".")[2] for name in called} - variables - set(MODULES) == set()


@pytest.mark.parametrize(
    "failure", [Failure("no"), DiskFull("full"), HashMismatch("wrong", "model.gguf")]
)
def test_a_failure_keeps_its_type_across_the_wire(failure):
    arrived = failure_of(json.loads(json.dumps(outcome_from(failure))))

    assert (type(arrived), str(arrived), vars(arrived)) == (
        type(failure),
        str(failure),
        vars(failure),
    )


@pytest.mark.parametrize("kind", ["cpu", "gaudi", "nvidia"])
def test_the_first_zipapp_can_survey_and_little_more(link, kind):
    assert link.call("survey", questions({}, kind))["services"] == {}
    with pytest.raises(Failure, match="No module named"):
        link.call("prune", {"names": []})
    assert len(first_zipapp()) < len(zipapp()) / 3


def test_a_download_holds_up_no_other_request_and_keeps_its_own_outcome(whole, stuck_download):
    download, server = stuck_download

    assert whole.call("prune", {"names": []}) == []
    assert not download.ready()

    server.close()
    assert "cannot get http://127.0.0.1" in str(download.get())


def test_every_call_under_way_hears_that_the_link_is_lost(whole, stuck_download):
    whole.process.kill()

    with pytest.raises(ConnectionLost):
        whole.call("boot_id", {})
    assert isinstance(stuck_download[0].get(), ConnectionLost)


def test_a_request_that_breaks_off_is_not_continued_by_the_next(link):
    def blocks():
        yield b"half"
        raise PermissionError

    with pytest.raises(PermissionError):
        link.call("put_code", {}, Payload(8, blocks()))
    with pytest.raises(ConnectionLost):
        link.call("boot_id", {})


def test_jobs_start_after_their_launcher_was_killed(whole, tmp_path):
    (tmp_path / "inferfleet/services/llm").mkdir(parents=True)
    job = {"task": "ask", "restarts": [], "timeout": 5, "failures": {}}
    job["arguments"] = {"dialect": {}, "prompt": "", "max_tokens": 1, "chat": False}
    pid = whole.process.pid
    whole.call("expect_jobs", {})
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGKILL)

    assert whole.call("follow", {"name": "llm", "job": job}) == []


def test_a_container_is_not_given_the_password_of_the_proxy(whole, tmp_path):
    script = tmp_path / "inferfleet/services/llm/releases/one/container.sh"
    script.parent.mkdir(parents=True)
    script.write_text("#!/bin/sh\nenv\n")
    script.chmod(0o755)
    whole.call("use_proxy", {"variables": {"http_proxy": "http://me:sesame@127.0.0.1:1"}})

    env = whole.call("try_runtime", {"name": "llm", "release": "one", "script": ""})

    assert ("PATH=" in env, "sesame" in env) == (True, False)
