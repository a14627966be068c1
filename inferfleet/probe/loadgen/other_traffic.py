"""Decides whether other people used a service while it was measured."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from inferfleet.probe.host.traffic import requests_of_others

SIGHTING_SECONDS = 0.05
OTHERS_SHARE = 0.1


@dataclass
class TrafficMonitor:
    ports: Sequence[int]
    sightings: list[bool] = field(default_factory=list)

    async def keep_looking(self) -> None:
        # A look walks the kernel's whole table, which takes milliseconds even when it is empty.
        # It must neither hold up the reading of tokens nor take the engine's time.
        while True:
            cost = await asyncio.to_thread(self._look)
            if not self.sightings:
                return  # The kernel will not say.
            await asyncio.sleep(max(SIGHTING_SECONDS, 50 * cost))

    def conclude(self) -> bool | None:
        """Whether others were there more than health checks would be. None if nobody can say."""
        # A short stage can end within the first pause, and one sighting says too little.
        self._look()
        if not self.sightings:
            return None
        return sum(self.sightings) >= max(2, OTHERS_SHARE * len(self.sightings))

    def _look(self) -> float:
        """Returns the processor time that it took."""
        began = time.thread_time()
        requests = requests_of_others(self.ports, quiet_ms=int(1000 * SIGHTING_SECONDS))
        if requests is not None:
            self.sightings.append(bool(requests))
        return time.thread_time() - began
