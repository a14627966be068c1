"""Just enough of the Hugging Face hub for the real client to download from."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.web import serving


class Hub(ThreadingHTTPServer):
    def __init__(self, repository, files, address, token):
        super().__init__((address, 0), _Handler)
        self.repository, self.files, self.token = repository, files, token
        # The files asked for, and who asked from which byte on.
        self.downloads, self.visits = [], []
        # Bytes after which each reply is cut off, and files whose content is not as described.
        self.cut_after, self.damaged = None, set()

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer()[: self.server.cut_after])

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = unquote(path).removeprefix(f"/{hub.repository}/resolve/{hub.commit}/")
        status, body = 200, hub.files.get(name)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, body = 401, b"{}"
        elif path.startswith(f"/api/models/{hub.repository}"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": hub.repository, "sha": hub.commit, "siblings": siblings})
            body = body.encode()
        elif body is None:
            status, body = 404, b"{}"
        elif self.command == "GET":
            hub.downloads.append(name)
            hub.visits.append((self.client_address[0], name, start))
        self.send_response(206 if start else status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        return (body[::-1] if name in hub.damaged else body)[start:]

    def log_message(self, *arguments):
        pass


def serving_hub(repository, files, address="127.0.0.1", token=None):
    return serving(Hub(repository, files, address, token))
