"""What a run fetches from a host: each file's name there, and a way to read it."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from inferfleet.probe.files import link_name, read_json, read_text
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.masking import masked_blocks
from inferfleet.probe.service.checkpoints import latest_proof
from inferfleet.probe.service.engine_logs import is_within, own_logs
from inferfleet.probe.service.supervisors import engine_log

BLOCK = 1 << 20
BENCH_RECORD = "record.json"
BENCH_PROMPTS = "prompts.json"
# The kind of a replica's folder of LoadGen's logs.
LOADGEN = "loadgen"
_KINDS = ("requests", "trials", "telemetry")

# Reads a file from its start, each time that it is called.
Source = Callable[[], Iterable[bytes]]


def replica_file(folder: Path, kind: str, replica: int) -> Path:
    return folder / f"{kind}-{replica}.jsonl"


def harness_folder(service: ServiceFolder, replica: int) -> Path:
    return service.bench / f"command-{replica}"


def harness_log(service: ServiceFolder, replica: int) -> Path:
    return service.bench / f"command-{replica}.log"


def measurements(layout: Layout, name: str) -> dict[str, Any]:
    """The current release's proof, the last bench's record, and the summary of the last failure."""
    service = layout.service(name)
    proof = latest_proof(service, link_name(service.current))
    return {
        "proof": service.read_proof(proof),
        "bench": read_json(service.bench / BENCH_RECORD),
        "failure": read_json(service.failed / "summary.json"),
    }


def installed_packages(service: ServiceFolder) -> list[str]:
    item = service.manifest().get("runtime", {}).get("id") or "none"
    runtime = service.layout.stored("runtimes", item)
    wheels = runtime.glob("lib/*/site-packages/*.dist-info")
    return sorted(path.stem for path in list(runtime.glob("conda-meta/*.json")) or wheels)


def sources(
    service: ServiceFolder, proof: str | None, bench: bool = False, failure: bool = False
) -> Iterator[tuple[str, Source]]:
    """Each replica's logs and launch script, and the records of `proof` or the last `bench`."""
    folder = service.bench if bench else service.proof(proof) if proof else None
    for replica in service.replicas():
        texts = {f"logs/{name}": text for name, text in own_logs(service, replica).items()}
        texts["engine.log"] = engine_log(service, replica)
        texts["launch.sh"] = read_text(service.current / f"launch-{replica}.sh")
        files = {name: partial(_encoded, text) for name, text in texts.items() if text}
        for kind in _KINDS:
            if folder and _has_content(path := replica_file(folder, kind, replica)):
                files[f"{kind}.jsonl"] = partial(_blocks, path, folder)
        for path in sorted(service.bench.glob(f"{LOADGEN}-{replica}/*")) if bench else ():
            files[f"{LOADGEN}/{path.name}"] = partial(_blocks, path, service.bench)
        files.update(_of_harness(service, replica) if bench else ())
        yield from ((f"replica-{replica}/{name}", source) for name, source in files.items())
    if failure:
        for kept in (service.failed, service.incidents):
            for path in sorted(filter(Path.is_file, kept.rglob("*"))):
                yield str(path.relative_to(service.path)), partial(_blocks, path, kept)


def _of_harness(service: ServiceFolder, replica: int) -> Iterator[tuple[str, Any]]:
    def masked(path: Path, within: Path) -> Iterator[bytes]:
        return masked_blocks(_blocks(path, within), service.secrets().values())

    work, log = harness_folder(service, replica), harness_log(service, replica)
    if _has_content(log):
        yield "command.log", partial(masked, log, service.bench)
    for pattern in read_json(service.bench / BENCH_RECORD).get("command", {}).get("collect", ()):
        for match in sorted(work.glob(pattern)):
            for path in [match, *sorted(match.rglob("*"))]:
                if path.is_file() and is_within(path, work):
                    yield f"command/{path.relative_to(work)}", partial(masked, path, work)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _encoded(text: str) -> Iterator[bytes]:
    data = text.encode(errors="replace")
    return (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))


def _blocks(path: Path, within: Path) -> Iterator[bytes]:
    """Judged once it is open, as the engine's account can put a link there, and we may be root."""
    with (
        suppress(FileNotFoundError),
        open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
    ):
        is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_plain and is_within(f"/proc/self/fd/{file.fileno()}", within):
            yield from iter(partial(file.read, BLOCK), b"")
