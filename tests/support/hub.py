"""Just enough of the Hugging Face hub, on loopback, for the real client to download from."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self, repository, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repository, self.files, self.downloads = repository, files, []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.removeprefix(f"/{hub.repository}/resolve/{hub.commit}/")
        status, body = 200, hub.files.get(name)
        if path.startswith(f"/api/models/{hub.repository}"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": hub.repository, "sha": hub.commit, "siblings": siblings})
            body = body.encode()
        elif body is None:
            status, body = 404, b"{}"
        elif self.command == "GET":
            hub.downloads.append(name)
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(repository, files):
    with Hub(repository, files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
