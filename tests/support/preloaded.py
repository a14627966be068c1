"""Runs pyinfra in forks of one process that has done the imports, which are most of a short run.

It reads one line of JSON for each run, [argv, log], and answers with the exit status.
"""

import json
import os
import sys
from importlib import import_module

from pyinfra_cli.main import main

from inferfleet import steps
from inferfleet.steps.rpc.zipapp import first_zipapp, zipapp


def serve():
    for line in sys.stdin:
        argv, log = json.loads(line)
        if not (pid := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.dup2(1, 2)
            sys.argv[1:] = argv
            sys.exit(main())
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    for name in steps.__all__:
        getattr(steps, name)
    for name in ("inferfleet.steps.hooks.inventory", "inferfleet.results.report"):
        import_module(name)
    first_zipapp(), zipapp()
    serve()
