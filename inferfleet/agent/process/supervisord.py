"""Starts and stops a service's replicas, each under a supervisord of its own."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host.system import delete, kill, run, wait_for, write_file
from inferfleet.agent.process import log_filter
from inferfleet.agent.storage.caches import cache_variables
from inferfleet.agent.storage.store import verify
from inferfleet.probe.commands import processes, session_members
from inferfleet.probe.devices.drop_ins import may_stray
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.service import supervisors
from inferfleet.probe.service.damage import whole_supervisord

START_SECONDS = 30
# A little more than stopwaitsecs in supervisord.conf.
STOP_SECONDS = 125

_INHERITED = ("HOME", "LANG", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
_MAIN = """import resource, select, sys
sys.path.insert(0, sys.argv.pop(1))
from supervisor import poller, process, supervisord

# The unit's limits, as far as the login allows. Its usual 1,024 open files are too few.
files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(65535, most)), most))
resource.setrlimit(resource.RLIMIT_MEMLOCK, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1:] * 2)

# It looks at its children once a second, which would add two seconds to every switch.
poll = poller.Poller.poll
poller.Poller.poll = lambda self, timeout: poll(self, 0.1)

# It closes the log as the engine exits, when the filter may still hold its last words.
def finish(self, *outcome, finish=process.Subprocess.finish):
    hang_up = select.poll()
    hang_up.register(self.pipes["stdout"], 0)
    hang_up.poll(0 if self.killing else 200)
    finish(self, *outcome)
process.Subprocess.finish = finish

supervisord.main()"""


def start(service: ServiceFolder) -> None:
    _launch_all(service, service.replicas())
    # A batch must not start at boot, when the service that it paused takes the cards back.
    if not service.manifest().get("batch"):
        enable(service)
    for replica in service.replicas():
        _wait_for_engine(service, replica)


def start_replica(service: ServiceFolder, replica: int) -> None:
    _launch_all(service, [replica])


def _launch_all(service: ServiceFolder, replicas: Sequence[int]) -> None:
    words, library = log_filter.install(service), whole_supervisord(service)
    if not library:
        raise Failure("the host has no whole copy of supervisord. Run serve, which sends one.")
    try:
        for replica in replicas:
            _launch(service, replica, words, library)
    except Failure:
        for fault in verify(service.layout, [("tools", library.name)]):
            raise Failure(f"{fault}. Run serve, which repairs that.") from None
        raise


def inherited_variables() -> dict[str, str]:
    """As under systemd, an engine does not get whatever the operator's shell happens to export."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _launch(service: ServiceFolder, replica: int, through: list[str], library: Path) -> None:
    folder = service.supervisord(replica)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    delete(folder / "supervisord.log")
    with suppress(FileNotFoundError):
        (folder / "engine.log").replace(folder / "engine.previous.log")
    env = inherited_variables() | cache_variables(service)
    env[supervisors.REPLICA_VARIABLE] = str(folder)
    # vLLM's workers rename themselves, which would otherwise overwrite that variable.
    env["SPT_NOENV"] = "1"
    if may_stray(service) and len(cards := service.manifest()["cards"][replica]) == 1:
        # Gaudi's PyTorch bridge then takes this card or none. It cannot name several.
        env["HLS_MODULE_ID"] = str(cards[0])
    command = shlex.join([*through, str(service.current / f"launch-{replica}.sh")])
    write_file(folder / "start.sh", os.fsencode(f"#!/bin/sh\nexec {command}\n"), mode=0o700)
    env["INFERFLEET_LAUNCH"] = str(folder / "start.sh")
    options = ["--configuration", str(service.current / "supervisord.conf")]
    run(sys.executable, "-I", "-S", "-B", "-c", _MAIN, str(library), *options, env=env, cwd=folder)


def _wait_for_engine(service: ServiceFolder, replica: int) -> None:
    def has_started() -> bool:
        state = supervisors.process_state(service, replica)
        return state.running or state.last_exit is not None

    if not wait_for(has_started, START_SECONDS):
        log = read_text(service.supervisord(replica) / "supervisord.log")
        raise Failure(f"supervisord did not start the engine:\n{log}")


def stop(service: ServiceFolder) -> None:
    """It goes by the processes, so that no damaged file leaves an engine running."""
    found = set(map(supervisors.replica_folder, processes()))
    folders = [one for one in found if one and one.parent == service.supervisord(0).parent]
    _stop_all(folders)


def stop_replica(service: ServiceFolder, replica: int) -> None:
    _stop_all([service.supervisord(replica)])


def kill_replica(service: ServiceFolder, replica: int) -> None:
    """Its supervisord starts it again."""
    folder, engine = service.supervisord(replica), supervisors.process_state(service, replica).pid
    daemon = supervisors.supervisord_pid(folder)
    members = {*supervisors.replica_processes(folder), *(session_members(daemon) if daemon else ())}
    # The engine last, so that its successor finds the cards free.
    kill(sorted(members - {daemon}, key=lambda pid: pid == engine))


def _stop_all(folders: list[Path]) -> None:
    live = {folder: pid for folder in folders if (pid := supervisors.supervisord_pid(folder))}
    kill(live.values(), signal.SIGTERM)
    wait_for(
        lambda: not any(supervisors.is_replica_process(p, f) for f, p in live.items()), STOP_SECONDS
    )
    for folder in folders:
        _kill_strays(folder, session=live.get(folder))


def _kill_strays(folder: Path, session: int | None) -> None:
    """There is no cgroup to empty, so find workers by our variable or by their session."""

    def is_stray(pid: int) -> bool:
        with suppress(OSError):
            is_in_session = os.getsid(pid) == session and supervisors.is_alive(pid)
            return is_in_session or supervisors.is_replica_process(pid, folder)
        return False

    def none_left() -> bool:
        strays = list(filter(is_stray, processes()))
        kill(strays)
        return not strays

    if not wait_for(none_left, STOP_SECONDS):
        raise Failure("some of the engine's processes outlive SIGKILL. The host may need a reboot.")


def enable(service: ServiceFolder) -> None:
    # A full disk must not fail a start that has worked.
    with suppress(OSError):
        if not service.enabled_file.exists():
            write_file(service.enabled_file, b"")


def disable(service: ServiceFolder) -> None:
    delete(service.enabled_file)


def uninstall(service: ServiceFolder) -> None:
    """Nothing of supervisord's lies outside the service's folder."""
