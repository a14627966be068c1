"""The records that cross the wire. Most are stored too, so a key keeps its name for good."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

FINGERPRINT_VERSION = 1


class Job(TypedDict):
    """Slow work on one service, which the host does detached."""

    # Asking for an equal job again re-attaches to it.
    id: str
    # The name of a function in probe/jobs/tasks.py, or "batch".
    task: str
    arguments: dict[str, Any]
    # Each replica's restart count. One more, and the job fails.
    restarts: list[int]
    # Seconds for the engine to become ready.
    timeout: float
    # Patterns in the engine's log, each with what it means.
    failures: dict[str, str]


class RankRecord(TypedDict):
    """A host's place in a replica that spans several. The lists go by rank, head first."""

    index: int
    hosts: list[str]
    addresses: list[str]


class Manifest(TypedDict, total=False):
    """release.json: a release's description of itself. A key that says nothing is left out."""

    format: int
    service: str
    engine: str
    runtime: dict[str, Any]
    model: dict[str, Any]
    companions: dict[str, dict[str, Any]]
    bind: str
    ports: list[int]
    internal_ports: list[int]
    closed_ports: str | None
    health_route: str
    base_path: str
    tls: bool
    key_variable: str
    gateway: bool
    cards: list[list[int]]
    card_share: float | None
    cache: str | None
    log_folder: str | None
    logs: list[str]
    copies_files: bool
    batch: bool
    trial: bool
    rank: RankRecord
    # The volumes' paths on the host, and the host's name if the launch holds that.
    volumes: list[str]
    host: str | None


class Fingerprint(TypedDict):
    version: int
    # "chat", "completions" or "embeddings".
    route: str
    # For each prompt: its positions, or the start of its embedding as 16-bit floats.
    replies: list[Any]


class Quality(TypedDict, total=False):
    """What a release's answers were like, and how they compared with the release before it."""

    # As probe/quality/drift.py takes it, and its distance from another of the same release.
    fingerprint: Fingerprint
    noise: float
    # "against", "measure", "value" and "limit", or else why it was "skipped".
    drift: dict[str, Any]
    # "file", "digest", "max_drop", "outcomes" as 1s and 0s, and any release it was held "against".
    questions: dict[str, Any]
    # From `eval`: each of lm-eval's tasks with its scores, and whether the host has failed.
    tasks: dict[str, dict[str, float]]
    failed: bool


class Proof(TypedDict, total=False):
    """proof.json: the record that a release has passed its gates, and what each gate found."""

    format: int
    key: str
    release: str
    driver: str | None
    run: str
    began: str
    steps: list[str]
    # For each of the steps that is the user's own, a hash of its code.
    code: dict[str, str]
    workload: dict[str, int]
    caveats: Sequence[str]
    ready_timeout: float
    dialect: dict[str, Any]
    answers: list[dict[str, Any]]
    samples: list[str]
    routes: list[str]
    quality: Quality
    under_load: dict[str, Any]
    warm_up: dict[str, Any]
    benchmark: dict[str, Any]
    baseline: dict[str, Any] | None


class WatchdogSettings(TypedDict, total=False):
    """watchdog.json: what the fleet file asks of the host's watchdog, for one service."""

    format: int
    # Seconds that a replica may make no progress. None if it is not to be judged.
    timeout: float | None
    # Where gateways and Prometheus ask. None if the service has no use for the watchdog at all.
    port: int | None
    bind: str
    # The networks that may read the metrics, beside the host itself.
    scrapers: list[str]
    # The kind of accelerator, and the arguments of a CardMeter.
    kind: str
    meter: Mapping[str, Any] | None
    # Patterns in the engine's log that explain a failed start.
    failures: list[str]


class Verdict(TypedDict, total=False):
    """verdicts/REPLICA.json: what is known of a replica's process since inferfleet started it."""

    format: int
    # As probe/service/watchdog.py names it.
    process: str | None
    # "ok", "hung", "verifying", "failing" or "given up".
    verdict: str
    detail: str | None
    since: float
    hangs: int
    restarts: int
    # Restarts with no steady hour between them.
    streak: int


def listens(manifest: Manifest) -> bool:
    """A batch has no API. A trial of `tune` is run like one, but has."""
    return bool(manifest.get("trial") or not manifest.get("batch"))


def is_worker(manifest: Manifest) -> bool:
    """A rank other than the head. It takes no requests."""
    return "rank" in manifest and manifest["rank"]["index"] > 0


def hosts_in(manifest: Manifest) -> list[str]:
    """Those of its replica, head first. Empty for a replica on one host."""
    return manifest["rank"]["hosts"] if "rank" in manifest else []


def without_figures(proof: Proof) -> Proof:
    """For another host than the one on which they were measured."""
    figures = ("benchmark", "baseline", "warm_up")
    return cast(Proof, {key: value for key, value in proof.items() if key not in figures})


def items_of(manifest: Manifest) -> list[tuple[str, str]]:
    """What a release needs from the stores, and from the container engine's store of "images"."""
    runtime, model = manifest.get("runtime", {}), manifest.get("model", {})
    items = [
        ("images", runtime.get("image")),
        ("runtimes", runtime.get("base")),
        ("runtimes", runtime.get("id")),
        ("models", None if model.get("folder") else model.get("id")),
        *(("models", companion["id"]) for companion in manifest.get("companions", {}).values()),
    ]
    return [(store, item) for store, item in items if item]


def item_paths(manifest: Manifest) -> list[str]:
    """Each as STORE/ITEM."""
    return [f"{store}/{item}" for store, item in items_of(manifest)]
