"""Downloads over HTTP, from any offset. Hosts and the controller's worker both use it."""

from __future__ import annotations

import http.client
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Union
from urllib.parse import urlsplit

from inferfleet.agent.host.files import BLOCK, Entry, bytes_held, fill
from inferfleet.agent.rpc.wire import Meter, hung_up, report
from inferfleet.probe.errors import Failure

CONNECT_SECONDS = 5
SILENCE_SECONDS = 120
TRIES = 3
# Before each further try at a site that is busy, unless it names a time itself.
PAUSES = (1, 2, 4)
MAX_PAUSE = 60
# The hub counts requests in windows of five minutes, and names the end of this one.
MAX_WINDOW = 600
# The hub refuses to send some hundred GB in one reply, and its storage's limit has been 50 GB.
RANGE_BYTES = 10**10

# A function is asked anew for each request, as a token may have expired meanwhile.
Headers = Union[Mapping[str, str], Callable[[], Mapping[str, str]]]


class _Refusal(Failure):
    """A site's last word, as against a connection that broke."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """A token is for the site that it came from, not for the storage that this points to."""

    # Python knows 308 only from 3.11 on. To a GET it means what 307 does.
    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_307

    def redirect_request(self, req: Any, fp: Any, code: int, *rest: Any) -> Any:
        request = super().redirect_request(req, fp, 307 if code == 308 else code, *rest)
        if request and urlsplit(request.full_url)[:2] != urlsplit(req.full_url)[:2]:
            request.remove_header("Authorization")
        return request


def open_url(url: str, headers: Headers, byte_range: str | None = None) -> Any:
    for usual in PAUSES:
        try:
            return _open(url, headers, byte_range)
        except urllib.error.HTTPError as error:
            if not wait_if_busy(url, error.code, error.headers, usual):
                raise
            error.close()
    return _open(url, headers, byte_range)


def wait_if_busy(url: str, status: int, headers: Any, usual: int) -> bool:
    """Whether to try again, after a reply with this status and these headers."""
    if not (status == 429 or status >= 500):
        return False
    asked = headers.get("Retry-After", "").strip()
    seconds = min(int(asked), MAX_PAUSE) if asked.isdecimal() else usual
    # As in "resolvers";r=0;t=55: no request remains for 55 s, rounded down.
    window = re.search(r";\s*r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    if status == 429 and window:
        seconds = min(int(window[1]) + 1, MAX_WINDOW)
    why = "limits the rate of requests" if status == 429 else f"answers HTTP {status}"
    report(f"waiting {seconds} s, as {urlsplit(url).netloc} {why}")
    return not hung_up.wait(seconds)


def _open(url: str, headers: Headers, byte_range: str | None) -> Any:
    request = urllib.request.Request(
        url, headers={"User-Agent": "inferfleet", **(headers() if callable(headers) else headers)}
    )
    if byte_range:
        request.add_header("Range", f"bytes={byte_range}")
    return urllib.request.build_opener(_Redirects).open(request, timeout=SILENCE_SECONDS)


@contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        raise _Refusal(f"{url} answers HTTP {error.code}.") from None
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"cannot get {url}: {getattr(error, 'reason', error)}.") from None


def is_reachable(url: str) -> bool:
    """Finds out in seconds that a firewall drops the packets, which a download would not."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and not urllib.request.proxy_bypass(parts.netloc):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    try:
        address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        socket.create_connection(address, CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def download_file(path: Path, entry: Entry, headers: Headers, meter: Meter) -> None:
    """Tries again for as long as each of the last few tries got further."""
    stalls, has_old_part = 0, path.exists()
    while (offset := bytes_held(path, entry)) is not None:
        try:
            fill(path, entry, offset, meter.count(_blocks(entry, offset, headers)))
        except _Refusal:
            raise
        except Failure:
            got_further = (bytes_held(path, entry) or 0) > offset
            stalls = 0 if got_further else stalls + 1
            # It has failed its hash, and been deleted. Only an old part can excuse that.
            is_wrong = not path.exists()
            if stalls == TRIES or (is_wrong and not has_old_part):
                raise
            has_old_part &= not is_wrong


def _blocks(entry: Entry, offset: int, headers: Headers) -> Iterator[bytes]:
    url, size = entry["url"], entry["size"]
    for start in range(offset, size, RANGE_BYTES):
        end = min(start + RANGE_BYTES, size)
        byte_range = None if end - start == size else f"{start}-{end - 1}"
        with explained(url), open_url(url, headers, byte_range) as reply:
            # A server that knows no ranges sends it all, from the beginning.
            position = start if reply.status == 206 else 0
            while block := reply.read1(BLOCK):
                yield block[max(0, start - position) :]
                position += len(block)
        if position != end:
            return
