"""Runs pyinfra in forks of one process that has done the imports, which are most of a short run.

Run as a program, this prints the names of the variables that the imports have read. Then it reads
one line of JSON for each run, and answers with the exit status.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# Python itself reads these as it starts.
_START_UP = ("PYTHON", "LANG", "LC_")


class Preloaded:
    def __init__(self):
        # Taken now, as the test that first needs the process may have changed it.
        self.env = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
        self.server, self.read_early = None, []

    def _start(self):
        argv = [sys.executable, "-P", __file__]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.server = subprocess.Popen(argv, env=self.env, text=True, **streams)
        atexit.register(self.server.communicate)
        self.read_early = json.loads(self.server.stdout.readline())

    def suits(self, env):
        """Whether a new process with this environment would have imported the same."""
        if not self.server:
            self._start()
        changed = {name for name, _ in env.items() ^ self.env.items()}
        return not any(name in self.read_early or name.startswith(_START_UP) for name in changed)

    def run(self, argv, folder, env, timeout):
        """`env` must suit. Returns the exit status, the output and the error output."""
        with tempfile.TemporaryDirectory() as scratch:
            logs = [Path(scratch, name) for name in ("stdout", "stderr")]
            request = json.dumps([argv, folder, env, logs, timeout], default=str)
            print(request, file=self.server.stdin, flush=True)
            return int(self.server.stdout.readline()), *(log.read_text() for log in logs)


def _import_everything():
    """pyinfra comes first, as it patches the standard library."""
    from pyinfra_cli.main import main

    from inferfleet import steps
    from inferfleet.results import report  # noqa: F401
    from inferfleet.steps.rpc.zipapp import first_zipapp, zipapp

    for name in steps.__all__:
        getattr(steps, name)
    first_zipapp(), zipapp()
    return main


def _become(argv, folder, env, logs, timeout):
    for number, path in enumerate([os.devnull, *logs]):
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:] = argv
    signal.alarm(timeout)


def _serve():
    names, look_up = set(), type(os.environ).__getitem__

    def spy(environ, name):
        # The agent copies them all, and uses the copy only in a process of its own.
        if not sys._getframe(1).f_globals["__name__"].startswith("inferfleet.agent."):
            names.add(os.fsdecode(name))
        return look_up(environ, name)

    type(os.environ).__getitem__ = spy
    main = _import_everything()
    type(os.environ).__getitem__ = look_up
    # Or each fork would copy every page, as its collector visits them.
    gc.freeze()
    print(json.dumps(sorted(names)), flush=True)
    for line in sys.stdin:
        if not (pid := os.fork()):
            _become(*json.loads(line))
            sys.exit(main())
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
