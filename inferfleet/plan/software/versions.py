"""A release in the words of the fleet file: versions and names, in place of hashes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inferfleet.fleet.lock import RuntimePin
from inferfleet.plan.software.wheels import read_name
from inferfleet.probe.records import Manifest

MAX_PACKAGES_SHOWN = 20


@dataclass(frozen=True)
class Versions:
    release: str | None
    manifest: Manifest
    pin: RuntimePin | None = None

    @property
    def engine(self) -> str | None:
        """With its version or, for a runtime that has none, with what the fleet file asked for."""
        runtime = self.manifest.get("runtime", {})
        packages = ", ".join(runtime.get("packages", ()))
        exact = re.fullmatch(r"\S+ ==(\S+)[^,]*", packages)
        version = (runtime.get("installed") or {}).get("version") or (exact and exact[1])
        # A URL's query may hold a token.
        asked = self.pin and re.sub(r"\?[^\s,;]*", "", self.pin.asked)
        source = packages or asked or runtime.get("path")
        words = [self.manifest.get("engine"), version or (source and f"({source})")]
        return " ".join(filter(None, words)) or None

    @property
    def model(self) -> str | None:
        model = self.manifest.get("model", {})
        if commit := model.get("commit"):
            return f"{model.get('asked')} at {commit[:10]}"
        return model.get("folder") or model.get("id")

    @property
    def packages(self) -> dict[str, str]:
        """The version of each that is pinned."""
        if not self.pin:
            return {}
        conda = dict(blob.name.rsplit("-", 2)[:2] for blob in self.pin.conda)
        return conda | {n: str(v) for n, v, *_ in (read_name(w.name) for w in self.pin.all_wheels)}

    def as_json(self) -> dict[str, Any]:
        return {
            "release": self.release,
            "engine": self.engine,
            "model": self.model,
            "replicas": len(self.manifest.get("ports", [])),
            "cards": self.manifest.get("cards", []),
        }

    def changes_to(self, new: "Versions") -> Iterator[str]:
        """Where only the content differs, the ids are all that can be shown."""
        if not self.manifest:
            return
        before, after = (one.manifest.get("runtime", {}).get("image") for one in (self, new))
        if self.engine != new.engine:
            yield f"~ engine {self.engine} -> {new.engine}"
        if self.model != new.model:
            yield f"~ model {self.model} -> {new.model}"
        if (old_count := self.as_json()["replicas"]) != (count := new.as_json()["replicas"]):
            yield f"~ replicas {old_count} -> {count}"
        had, has = self.packages, new.packages
        changed = sorted({name for name, _ in had.items() ^ has.items()}) if had and has else []
        for name in changed[:MAX_PACKAGES_SHOWN]:
            yield f"~ package {name} {had.get(name, 'none')} -> {has.get(name, 'none')}"
        if changed[MAX_PACKAGES_SHOWN:]:
            yield f"~ {len(changed) - MAX_PACKAGES_SHOWN} more packages"
        if self.engine == new.engine and before != after:
            yield f"~ image {before} -> {after}"

    def renamed_in(self, script: str, new: "Versions") -> str:
        """With the new ids for what `changes_to` tells in words, so that no line repeats it."""
        is_told = {
            "runtime": self.engine != new.engine or self.packages != new.packages,
            "model": self.model != new.model,
        }
        old: Any = self.manifest
        wanted: Any = new.manifest
        for part in filter(is_told.get, is_told):
            if (was := old.get(part, {}).get("id")) and (now := wanted[part].get("id")):
                script = script.replace(was, now)
        return script
