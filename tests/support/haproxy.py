"""A real HAProxy on loopback, that runs a shared gateway's configuration.

The variable HAPROXY names another build than the one on the PATH.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from inferfleet.plan.gateway.routing import Listener
from inferfleet.plan.gateway.shared import Settings, SharedBackend, SharedRouting, TeamAccess
from inferfleet.probe.files import digest_of
from inferfleet.probe.layout import GatewayFolder
from inferfleet.probe.service.gateways import running_layout, workers
from tests.support.controller import free_port
from tests.support.lab import wait_until

PROGRAM = os.environ.get("HAPROXY") or shutil.which(
    "haproxy", path=f"{os.environ['PATH']}:/usr/sbin"
)
ENGINE_KEY = "key-of-the-engines"


class Folder(GatewayFolder):
    @property
    def sockets(self):
        return self.path


def team(*keys, **access):
    return TeamAccess(keys=list(map(digest_of, keys)), **access)


def backend(service, ports, models=None, **more):
    own = {"address": "127.0.0.1", "health_route": "/health", "key": digest_of(ENGINE_KEY)}
    return SharedBackend(service=service, ports=ports, models=models or [service], **own | more)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]


class Gateway:
    def __init__(self, path):
        self.folder, self.process = Folder(path), None
        self.port, self.metrics_port = free_port(), free_port()
        self.layout = SimpleNamespace(gateway=lambda name: self.folder)
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def load(self, members, teams, **settings):
        """Start it, or have it reload."""
        usual = {"affinity": False, "max_request_mb": 16, "scrapers": []}
        routing = SharedRouting(
            fleet="test",
            front=Listener(bind="127.0.0.1", port=self.port),
            settings=Settings(teams=teams, metrics_port=self.metrics_port, **usual | settings),
            members=members,
        )
        folder, config = self.folder, routing.config(self.folder)
        if os.geteuid() != 0:
            config = re.sub(r" (user|group) haproxy", "", config)
        folder.config_file.write_text(config)
        folder.keys_file.write_text(f"{digest_of(ENGINE_KEY)} {ENGINE_KEY}\n")
        for path, text in routing.files(folder, "host").items():
            Path(path).write_text(text)
        check = subprocess.run([PROGRAM, "-c", "-f", folder.config_file], capture_output=True)
        assert check.returncode == 0, check.stderr.decode()
        if self.process:
            self.process.send_signal(signal.SIGUSR2)
        else:
            argv = [PROGRAM, "-W", "-db", "-f", folder.config_file, "-S", folder.path / "master"]
            with (folder.path / "log").open("a") as log:
                self.process = subprocess.Popen(argv, stdout=log, stderr=log)
        wait_until(lambda: running_layout(folder) == routing.layout_id(folder), 10)

    @property
    def log(self):
        return (self.folder.path / "log").read_text(errors="replace")

    @property
    def worker(self):
        return workers(self.folder)[0]

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=30)

    def send(self, body, key, path="/v1/chat/completions", headers=(), over=None, method=None):
        """A `body` of None makes it a GET, and an iterator is sent in chunks."""
        connection = over or self.connect()
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **dict(headers)}
        content = json.dumps(body) if isinstance(body, dict) else body
        content = content.encode() if isinstance(content, str) else content
        try:
            # A refusal may come before the whole body has been sent.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(
                    method or ("GET" if body is None else "POST"), path, content, headers
                )
            reply = connection.getresponse()
            return Reply(reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read())
        finally:
            if not over:
                connection.close()


@contextmanager
def running_gateway():
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o711)
        gateway = Gateway(Path(folder))
        try:
            yield gateway
        finally:
            if gateway.process:
                gateway.process.terminate()
                gateway.process.wait()


class _Echo(BaseHTTPRequestHandler):
    """Tells who it is and what it got. With the header Hold, it waits for the server's `go`."""

    def do_GET(self):
        self.reply({})

    def do_POST(self):
        if self.headers["Content-Length"]:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        if self.headers["Hold"]:
            self.server.held.append(self)
            self.server.go.wait(30)
        got = {"path": self.path, "headers": {k.lower(): v for k, v in self.headers.items()}}
        self.reply({"port": self.server.server_port, "crc": zlib.crc32(body), **got})

    def reply(self, data):
        body = json.dumps(data).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _EchoServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        pass


@contextmanager
def echoing():
    with _EchoServer(("127.0.0.1", 0), _Echo) as server:
        server.go, server.held = threading.Event(), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go.set()
        server.shutdown()
