"""Sites that have moved, are busy, or limit what one request or one token gets."""

import hashlib
import random
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferfleet.agent.host import downloads
from inferfleet.agent.rpc.wire import Meter
from inferfleet.agent.storage import store
from inferfleet.artifacts import registry
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout
from tests.support.hub import serving_hub
from tests.support.registry import serving_image
from tests.support.web import serving

BODY = b"weights"


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(downloads, "hung_up", SimpleNamespace(wait=taken.append))
    return taken


def download(path, *replies):
    """The site gives each status with its headers in turn, and then the file."""
    left = list(replies)

    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = left.pop(0) if left else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(BODY if status == 200 else b"")

    entry = {"name": "a", "size": len(BODY), "sha256": hashlib.sha256(BODY).hexdigest()}
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Site)) as site:
        downloads.download_file(path, entry | {"url": site.url}, {}, Meter("", 0))
    return path.read_bytes()


def test_308_is_followed_by_a_python_that_does_not_know_it(tmp_path, monkeypatch):
    monkeypatch.delattr(urllib.request.HTTPRedirectHandler, "http_error_308")

    assert download(tmp_path / "a", (308, {"Location": "/moved"})) == BODY


def test_a_busy_site_is_given_the_time_that_it_asks_for_within_reason(tmp_path, pauses):
    replies = [(429, {"Retry-After": after}) for after in ("7", "86400", "Sat, 26 Dec 2026")]

    assert (download(tmp_path / "a", *replies), pauses) == (BODY, [7, 60, 4])


@pytest.mark.parametrize(("status", "taken"), [(503, [1, 2, 4]), (404, [])])
def test_a_site_that_goes_on_refusing_is_given_up(tmp_path, pauses, status, taken):
    with pytest.raises(Failure, match=f"answers HTTP {status}"):
        download(tmp_path / "a", *[(status, {})] * (len(taken) + 1))

    assert pauses == taken


def entry_of(hub, name):
    body, url = hub.files[name], f"{hub.url}/{hub.repository}/resolve/{hub.commit}/{name}"
    return {"name": name, "size": len(body), "sha256": hashlib.sha256(body).hexdigest(), "url": url}


def test_the_hubs_rate_limit_is_waited_out_and_said_to_be(tmp_path, pauses, monkeypatch):
    said = []
    monkeypatch.setattr(downloads, "report", said.append)
    with serving_hub("o/m", {"a": BODY}) as hub:
        hub.limits["GET"] = [299, 86400]
        downloads.download_file(tmp_path / "a", entry_of(hub, "a"), {}, Meter("", 0))

    assert ((tmp_path / "a").read_bytes(), pauses) == (BODY, [300, 600])
    assert said[0] == f"waiting 300 s, as {hub.url[7:]} limits the rate of requests"


def test_requests_that_remain_are_not_waited_for(tmp_path, pauses):
    download(tmp_path / "a", (429, {"RateLimit": '"api";r=9;t=55'}))

    assert pauses == [1]


@pytest.mark.parametrize(("cut_after", "starts"), [(None, [0, 3, 6]), (2, [0, 2, 4, 6])])
def test_a_huge_file_is_asked_for_in_bounded_ranges(tmp_path, monkeypatch, cut_after, starts):
    monkeypatch.setattr(downloads, "RANGE_BYTES", 3)
    with serving_hub("o/m", {"a": BODY}) as hub:
        hub.most_bytes, hub.cut_after = 3, cut_after
        downloads.download_file(tmp_path / "a", entry_of(hub, "a"), {}, Meter("", 0))

    assert (tmp_path / "a").read_bytes() == BODY
    assert [start for _, _, start in hub.visits] == starts


def test_a_site_that_knows_no_ranges_is_asked_once(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "RANGE_BYTES", 3)
    (tmp_path / "a").write_bytes(BODY[:2])

    assert download(tmp_path / "a", (200, {}), (404, {})) == BODY


@pytest.mark.parametrize(("refused", "fetched"), [("a", ["b", "c", "d"]), ("abc", [])])
def test_a_host_goes_on_after_a_refused_file_but_not_for_ever(tmp_path, refused, fetched):
    layout = Layout(tmp_path)
    with serving_hub("o/m", {name: BODY if name in refused else b"{}" for name in "abcd"}) as hub:
        hub.most_bytes = 2
        store.begin(layout, "models", "m", "llm", [entry_of(hub, name) for name in hub.files])
        with pytest.raises(Failure, match="/a answers HTTP 400"):
            store.download(layout, "models", "m", {})

    assert hub.downloads == fetched


def test_a_layer_that_outlasts_its_token_is_resumed_with_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with serving_image([random.Random(0).randbytes(2500)]) as site:
        site.token_bytes = 1000
        (digest,) = (name for name, (kind, _) in site.blobs.items() if "layer" in kind)
        body, url = site.blobs[digest][1], f"{site.url}/v2/team/engine/blobs/{digest}"
        layer = {"name": "layer", "size": len(body), "sha256": digest[7:], "url": url}
        (path,) = registry.fetch_layers([layer])

    assert (Path(path).read_bytes(), len(site.visitors)) == (body, 3)
