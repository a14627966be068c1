"""Debian's Prometheus, on the files that `inferfleet monitoring` has written."""

import json
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from tests.support.controller import free_port, unavailable
from tests.support.lab import wait_until


def require_prometheus():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        unavailable("this needs prometheus and promtool; .ci/run names the Debian package")


@contextmanager
def prometheus(folder):
    """Yields a function that gives the series of a query, each as its labels and its value."""
    require_prometheus()
    place = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    argv = ["prometheus", *options, f"--web.listen-address={place}", "--log.level=warn"]

    def query(expression):
        url = f"http://{place}/api/v1/query?{urlencode({'query': expression})}"
        with urllib.request.urlopen(url) as reply:
            return [
                (one["metric"], float(one["value"][1]))
                for one in json.load(reply)["data"]["result"]
            ]

    def is_up():
        with suppress(OSError):
            return query("vector(1)")
        return False

    with subprocess.Popen(argv) as server:
        try:
            wait_until(is_up)
            yield query
        finally:
            server.terminate()
