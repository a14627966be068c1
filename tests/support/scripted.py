"""Runs scripted_engine.py by itself, on loopback."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

from tests.support.controller import ENGINE, free_port


@contextmanager
def scripted(*flags):
    """Yields its URL."""
    port = free_port()
    argv = [sys.executable, ENGINE, "--port", *map(str, (port, *flags))]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            while not _listens(port):
                assert process.poll() is None, "the scripted engine has exited"
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
