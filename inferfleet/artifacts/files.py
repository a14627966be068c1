"""Downloads pinned files into the controller's cache."""

import base64
import fcntl
import hashlib
import netrc
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from inferfleet.agent.host.downloads import download_file, explained, open_url
from inferfleet.agent.host.files import BLOCK, bytes_held
from inferfleet.agent.host.packages import fetch_key
from inferfleet.agent.rpc.wire import Meter
from inferfleet.artifacts.cache import cache_folder
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob
from inferfleet.probe.errors import HashMismatch
from inferfleet.probe.layout import Layout

Headers = Mapping[str, str]


def netrc_headers(url: str) -> Headers:
    """Only for a machine that is named: a default entry would go to every site."""
    with suppress(OSError, netrc.NetrcParseError):
        if login := netrc.netrc().hosts.get(urlsplit(url).hostname or ""):
            secret = base64.b64encode(f"{login[0]}:{login[2] or ''}".encode()).decode()
            return {"Authorization": f"Basic {secret}"}
    return {}


def fetch(
    blobs: Sequence[Mapping[str, Any]], headers_for: Callable[[str], Headers] = netrc_headers
) -> list[str]:
    """The path of each, resumed if it was begun, and verified."""
    paths = [cache_folder() / "files" / Blob(**blob).shelf for blob in blobs]
    pairs = list(zip(paths, blobs, strict=True))
    due = [(path, blob) for path, blob in pairs if bytes_held(path, blob) is not None]
    meter = Meter("downloading", sum(blob["size"] for _, blob in due))
    for path, blob in due:
        if not blob["url"]:
            raise Failure(f"{blob['name']} is not on this machine, nor in a bundle. Restore it.")
        _download(path, blob, partial(headers_for, blob["url"]), meter)
    return list(map(str, paths))


def _download(
    path: Path, blob: Mapping[str, Any], headers: Callable[[], Headers], meter: Meter
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            download_file(path, blob, headers, meter)
        except Failure as failure:
            advice = "Check this machine's access to that site, or use a bundle."
            if isinstance(failure, HashMismatch):
                advice = f"{blob['url']} has changed. If you trust it: inferfleet lock --update."
            raise Failure(f"{failure} {advice}") from None


def read_key(url: str) -> str:
    """A repository's signing key, in base64."""
    return fetch_key(Layout(), url)


def measure(name: str, url: str) -> Blob:
    """For a file whose site gives no hash, or no size."""
    digest, meter = hashlib.sha256(), Meter(name, 0)
    with explained(url), open_url(url, netrc_headers(url)) as reply:
        for block in meter.count(iter(lambda: reply.read(BLOCK), b"")):
            digest.update(block)
        if getattr(reply, "length", None):
            raise Failure(f"{url} was cut off. Run again.")
    return Blob(name=name, size=meter.done, sha256=digest.hexdigest(), url=url)
