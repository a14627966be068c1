"""The probe's survey of a host, as planning reads it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from inferfleet.probe.layout import Layout


class SeenReplica(BaseModel):
    enabled: bool
    running: bool
    answers: bool
    pid: int
    restarts: int
    last_exit: str | None


class SeenService(BaseModel):
    # The path of the fleet file that deployed it.
    fleet: str | None = None
    current: str | None = None
    previous: str | None = None
    manifest: dict[str, Any] = {}
    digests: dict[str, str | None] = {}
    unit_digest: str | None = None
    secrets_digest: str | None = None
    stale: bool = False
    replicas: list[SeenReplica] = []
    proof: dict[str, Any] | None = None

    @property
    def running(self) -> bool:
        return bool(self.replicas) and all(replica.running for replica in self.replicas)

    @property
    def answers(self) -> bool:
        return bool(self.replicas) and all(replica.answers for replica in self.replicas)

    @property
    def restarts(self) -> list[int]:
        return [replica.restarts for replica in self.replicas]

    @property
    def stopped(self) -> bool:
        return not any(replica.enabled or replica.pid for replica in self.replicas)

    def holds(self, bind: str, port: int) -> bool:
        """Whether one of its engines would be in the way of a server on that address."""
        replicas = zip(self.manifest.get("ports", []), self.replicas, strict=False)
        addresses = {bind, self.manifest.get("bind")}
        overlap = len(addresses) == 1 or bool(addresses & {"0.0.0.0", "::"})
        return overlap and any(own == port and replica.pid for own, replica in replicas)

    @property
    def state(self) -> str:
        if not self.current:
            return "not installed"
        if self.stopped:
            return "stopped"
        if not self.running:
            return "down"
        if not self.answers:
            return "not answering"
        return "serving" if self.proof else "unproven"


class Survey(BaseModel):
    root: Path
    supervisor: str
    installed: bool
    machine: dict[str, Any]
    stores: dict[str, list[str]]
    # For each path asked about, its files with size and time; None if it is not there.
    paths: dict[str, dict[str, tuple[int, int]] | None]
    port_problems: dict[int, str | None]
    services: dict[str, SeenService]
    # Services under systemd that this login, having no root, cannot manage.
    system_services: list[str]

    @property
    def layout(self) -> Layout:
        return Layout(self.root, self.supervisor)

    def service(self, name: str) -> SeenService:
        return self.services.get(name) or SeenService()
