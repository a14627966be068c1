"""What a run takes home from a host."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from inferfleet.probe.engine_logs import own_logs
from inferfleet.probe.layout import Layout, ServiceFolder, read_text
from inferfleet.probe.supervisors import engine_log


def records_file(service: ServiceFolder, proof: str, replica: int) -> Path:
    return service.proof(proof) / f"requests-{replica}.jsonl"


def evidence(layout: Layout, name: str, proof: str | None) -> dict[str, Any]:
    """Each replica's log and launch script, and the records of `proof` if one is named."""
    service = layout.service(name)
    runtime = layout.stored("runtimes", service.manifest().get("runtime", {}).get("id") or "none")
    wheels = runtime.glob("lib/*/site-packages/*.dist-info")
    return {
        "packages": sorted(path.stem for path in list(runtime.glob("conda-meta/*.json")) or wheels),
        "replicas": [
            {
                "engine.log": engine_log(service, replica),
                "logs": own_logs(service, replica),
                "launch.sh": read_text(service.current / f"launch-{replica}.sh"),
                "requests.jsonl": proof and read_text(records_file(service, proof, replica)),
            }
            for replica in service.replicas()
        ],
    }
