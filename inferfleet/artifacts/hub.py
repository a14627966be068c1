"""Models from the Hugging Face hub, in its own client's cache."""

import io
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from inferfleet.agent.host.downloads import PAUSES, download_file, wait_if_busy
from inferfleet.agent.host.files import Entry
from inferfleet.agent.rpc.wire import Meter, report
from inferfleet.errors import Failure
from inferfleet.probe.service.damage import file_digest

LIST_TIMEOUT = 60
AT_ONCE = 8


def list_repository(repository: str, revision: str | None) -> dict[str, Any]:
    with _explained(repository):
        info = _model_info(repository, revision)
    return {"commit": info.sha, "files": [file.rfilename for file in info.siblings or ()]}


def _model_info(repository: str, revision: str | None) -> huggingface_hub.ModelInfo:
    """The client waits for a busy hub when it asks about a file, but not here."""
    options: dict[str, Any] = {"revision": revision, "timeout": LIST_TIMEOUT}
    ask = partial(huggingface_hub.model_info, repository, files_metadata=True, **options)
    for usual in PAUSES:
        try:
            return ask()
        except HfHubHTTPError as error:
            reply = error.response
            if not wait_if_busy(constants.ENDPOINT, reply.status_code, reply.headers, usual):
                raise
    return ask()


def describe_files(repository: str, commit: str, files: list[str]) -> list[dict[str, Any]]:
    """The size and SHA-256 of each. The hub knows that of large files; the others are fetched."""

    def describe(name: str) -> dict[str, Any]:
        if large := _if_large(repository, commit, name):
            return {key: large[key] for key in ("name", "size", "sha256")}
        path = Path(_download(repository, commit, name))
        return {"name": name, "size": path.stat().st_size, "sha256": file_digest(path)}

    with _explained(repository), ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(describe, files))


def _if_large(repository: str, commit: str, name: str) -> Entry | None:
    """None for a file that git itself holds, whose ETag is no SHA-256."""
    url = huggingface_hub.hf_hub_url(repository, name, revision=commit)
    # The hub limits the rate of requests, and a large model has hundreds of files.
    known = huggingface_hub.get_hf_file_metadata(url, timeout=LIST_TIMEOUT, retry_on_errors=True)
    if known.size is None or not re.fullmatch("[0-9a-f]{64}", known.etag or ""):
        return None
    return {"name": name, "size": known.size, "sha256": known.etag, "url": url}


def hub_access() -> dict[str, Any]:
    """What a host needs to download for itself; nothing when this machine is told to stay off."""
    if constants.HF_HUB_OFFLINE:
        return {}
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else huggingface_hub.get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return {"endpoint": constants.ENDPOINT, "headers": headers}


def download(repository: str, commit: str, files: list[str]) -> str:
    """Return the folder that holds `files`."""
    cached = partial(huggingface_hub.try_to_load_from_cache, repository, revision=commit)
    with _explained(repository), ThreadPoolExecutor(AT_ONCE) as pool:
        due = [name for name in files if not isinstance(cached(name), str)]
        large = list(filter(None, pool.map(partial(_if_large, repository, commit), due)))
        meter = Meter("downloading", sum(entry["size"] for entry in large))
        list(pool.map(partial(_fill_blob, repository, meter), large))
        paths = [_download(repository, commit, name) for name in files]
    return str(Path(paths[0]).parents[files[0].count("/")])


def _fill_blob(repository: str, meter: Meter, entry: Entry) -> None:
    """Put a large file where the client will find it. The client begins anew in each process."""
    cache, digest = Path(constants.HF_HUB_CACHE), entry["sha256"]
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    blob, lock = cache / folder / "blobs" / digest, cache / ".locks" / folder / f"{digest}.lock"
    # By this ending, `hf cache prune` knows it.
    part = blob.with_suffix(".inferfleet.incomplete")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        # Under the client's own lock, any other part is that of a process that was killed.
        for other in blob.parent.glob(f"{digest}*.incomplete"):
            if other != part or blob.exists():
                other.unlink()
        if blob.exists():
            return
        try:
            download_file(part, entry, build_hf_headers(), meter)
        except Failure:
            if not part.exists() or part.stat().st_size:
                raise
            # Not a byte came. The client may have another way, by Xet or SOCKS, or can say why not.
            part.unlink()
        else:
            part.replace(blob)


def _download(repository: str, commit: str, name: str) -> str:
    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "file": io.StringIO(), "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            report(f"{name} (MB)", int(self.n / 1e6), int((self.total or 0) / 1e6))

        def update_transfer(self, _: object) -> None:
            """Without this, Xet counts the network's bytes on a second bar of the same name."""

        set_transfer_postfix_str = staticmethod(lambda *_, **__: None)

    return huggingface_hub.hf_hub_download(repository, name, revision=commit, tqdm_class=Bar)


def _report_wait(record: logging.LogRecord) -> bool:
    """The client only logs that it waits for the hub's rate limit."""
    if found := re.search(r"Rate limited. Waiting (\d+)", record.getMessage()):
        report(f"waiting {found[1]} s, as the hub limits the rate of requests")
    return True


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    logging.getLogger("huggingface_hub.utils._http").addFilter(_report_wait)
    try:
        yield
    except Exception as error:  # The client lets its HTTP library's errors through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise Failure(
                f"the hub does not give out {repository} at that revision (HTTP {status}). "
                "Check the spelling; a gated or private model needs HF_TOKEN."
            ) from None
        raise Failure(
            f"cannot get {repository} from the hub: {error}\n"
            "Check this machine's access to the internet, or name a ./folder here."
        ) from None
