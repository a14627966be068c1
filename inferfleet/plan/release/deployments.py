"""One service on one host: what it should be, and how that differs from what the host has."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from inferfleet.engines import Launch
from inferfleet.plan.host.survey import ObservedService, Survey
from inferfleet.plan.ids import content_id, sha256
from inferfleet.plan.release.spec import Release, ReleaseSpec
from inferfleet.plan.software.versions import Versions
from inferfleet.probe.files import exports
from inferfleet.probe.records import items_of
from inferfleet.probe.service.watchdog import FAILING, HUNG, OK


@dataclass(frozen=True)
class Deployment:
    spec: ReleaseSpec
    secrets: Mapping[str, str] = field(repr=False)
    host: Survey
    # The driver that the host has yet to get.
    new_driver: str | None = None

    @property
    def seen(self) -> ObservedService:
        return self.host.service(self.spec.name)

    @cached_property
    def release(self) -> Release:
        return self.spec.release(self.host.layout)

    @cached_property
    def launches(self) -> list[Launch]:
        return self.spec.launches(self.host.layout)

    @property
    def versions(self) -> Versions:
        return Versions(self.release.id, self.spec.manifest(), self.spec.environment.pin)

    @property
    def secrets_file(self) -> str:
        return exports(self.secrets)

    @property
    def lacking(self) -> list[tuple[str, str]]:
        """The items that the release needs and the host does not have, each with its store."""
        items = items_of(self.spec.manifest())
        return [(store, item) for store, item in items if item not in self.host.stores[store]]

    @property
    def has_new_runtime(self) -> bool:
        """Whether inferfleet installs one that the service has not run on."""
        environment, old = self.spec.environment, self.seen.manifest.get("runtime", {})
        is_same = (old.get("id"), old.get("image")) == (environment.id, environment.image)
        return bool(environment.id or environment.image) and not (is_same and self.seen.running)

    @property
    def release_is_in_place(self) -> bool:
        return self.seen.current == self.release.id and all(
            self.seen.digests.get(name) == file.digest for name, file in self.release.files.items()
        )

    @property
    def start_reason(self) -> str | None:
        """Why the engine must be started, or started again; None when it can be left running."""
        seen = self.seen
        unit = self.release.files.get("unit.service")
        if not seen.current:
            return seen.damage[0] if seen.damage else "first install"
        if self.new_driver:
            return f"driver {self.new_driver}"
        if seen.current != self.release.id:
            return f"replaces {seen.current}"
        wanted = self.spec.manifest()
        if seen.manifest and any(seen.manifest.get(k) != wanted.get(k) for k in ("cards", "cache")):
            return "its cards or their driver changed"
        if seen.manifest and seen.manifest.get("rank") != wanted.get("rank"):
            return "its replica has other hosts or addresses"
        if seen.manifest and seen.manifest.get("host") != wanted.get("host"):
            return "its host has another name"
        if not self.release_is_in_place or (unit and unit.digest != seen.unit_digest):
            return "its files on the host were changed"
        if seen.damage:
            return seen.damage[0]
        if seen.secrets_digest != sha256(self.secrets_file.encode()):
            return "a secret changed"
        if self.lacking:
            return "its runtime or model was missing or damaged"
        if not seen.running or not all(replica.enabled for replica in seen.replicas):
            return "it is disabled" if seen.running else "it is not running"
        has_passed = all(one.watchdog for one in seen.replicas) or (seen.proof and seen.answers)
        if self.spec.rank and not (has_passed and seen.verdicts == {OK}):
            # Unless this very process has passed, the ranks may be from different starts.
            return f"it is {seen.state}"
        return next((f"it is {one}" for one in (HUNG, FAILING) if one in seen.verdicts), None)

    @property
    def proof_key(self) -> str:
        service = self.spec.service
        # A command's model and route are in no file of its release, unlike any other engine's.
        asked = service.dialect if service.engine == "command" else {}
        return content_id(
            {
                "release": self.release.id,
                "driver": self.spec.hardware.driver,
                # Defaults are left out, so that a new optional key voids no verification record.
                "checks": [check.model_dump(exclude_defaults=True) for check in service.checks],
                "workload": service.workload.model_dump(exclude_defaults=True),
                "request": service.request,
                **({"dialect": asked} if asked else {}),
                # A head and a worker share a release, and a host may be each in turn.
                **({"worker": True} if self.spec.is_worker else {}),
            }
        )

    def needs_proof(self, steps: Iterable[str], code: Mapping[str, str] | None = None) -> bool:
        """An engine that has just started is cold, whatever its release has passed before.

        `code` has a hash for each of the `steps` that is the user's own.
        """
        proof = self.seen.proof
        if self.start_reason or proof is None or self.seen.verdicts != {OK}:
            return True
        if (code or {}).items() - proof.get("code", {}).items():
            return True
        return proof["key"] != self.proof_key or not set(steps) <= set(proof["steps"])
