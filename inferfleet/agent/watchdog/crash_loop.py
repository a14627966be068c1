"""Tries a replica without its compile cache, once its starts have kept failing."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from inferfleet.agent.storage import caches
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.service.watchdog import read_settings

# So many starts must fail with the cache, and then so many without it.
TRIES = 2


@dataclass
class CrashLoop:
    service: ServiceFolder
    began: float = field(default_factory=time.monotonic)
    failures: int = 0
    # The count of failures at which the cache was set aside.
    aside_at: int | None = None

    def add_failure(self, patience: float) -> bool:
        """Returns whether it has now set the cache aside. A share may be down for `patience`."""
        layout, name = self.service.layout, self.service.name
        self.failures += 1
        if self.aside_at is None:
            is_due = self.failures >= TRIES and time.monotonic() - self.began >= patience
            known = read_settings(self.service).get("failures", [])
            if is_due and caches.set_cache_aside(layout, name, known):
                self.aside_at = self.failures
        elif self.failures == self.aside_at + TRIES:
            caches.settle_cache(layout, name, was_at_fault=False)
        return self.aside_at == self.failures

    def end(self) -> None:
        """A start has passed."""
        if self.aside_at is not None:
            caches.settle_cache(self.service.layout, self.service.name, was_at_fault=True)
