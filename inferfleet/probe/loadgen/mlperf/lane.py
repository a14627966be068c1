"""One replica as LoadGen's system under test. It runs in a forked process, which alone imports it.

LoadGen allows one test in a process, and cannot be interrupted. Ending the process does that.
"""

from __future__ import annotations

import asyncio
import importlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.llm.client import Client, Record
from inferfleet.probe.llm.stream import NO_TOKENS
from inferfleet.probe.loadgen.mlperf.first_token import announce_first_tokens, on_first_token
from inferfleet.probe.loadgen.prompts import Script

MODULE = "mlperf_loadgen"
# LoadGen draws from a library of samples. Our prompts ignore its choice, so that none is replayed.
_LIBRARY_SIZE = 1024
# Its default is audit.config, in the working folder, which would override every setting.
_NO_AUDIT_CONFIG = ""


@dataclass(frozen=True)
class LoadGenLane:
    replica: int
    client: Client
    script: Script
    # "offline" or "server".
    scenario: str
    # The most requests in flight. None sets no cap.
    slots: int | None
    # Fields of LoadGen's TestSettings.
    settings: Mapping[str, float]
    logs: Path
    # The folder that has LoadGen, where this Python does not.
    library: str | None = None
    _numbers: Iterator[int] = field(default_factory=itertools.count, init=False)

    async def send(self, began: float, keep: Callable[[Record], None]) -> None:
        loadgen, loop = self._import(), asyncio.get_running_loop()
        announce_first_tokens()
        # Each sample's id, and when it was issued. None follows the last.
        issued: asyncio.Queue[tuple[int, float] | None] = asyncio.Queue()
        room, in_flight = asyncio.Semaphore(self.slots or sys.maxsize), set()

        def issue(samples: list[Any]) -> None:
            now = time.perf_counter()
            for sample in samples:
                loop.call_soon_threadsafe(issued.put_nowait, (sample.id, now))

        def finish(task: asyncio.Future[None]) -> None:
            room.release()
            if task.exception():
                # LoadGen would wait for that sample for ever.
                issued.put_nowait(None)
            else:
                in_flight.discard(task)

        in_flight.add(test := loop.run_in_executor(None, self._test, loadgen, issue))
        test.add_done_callback(lambda _: issued.put_nowait(None))
        while sample := await issued.get():
            await room.acquire()
            in_flight.add(task := asyncio.ensure_future(self._answer(loadgen, *sample, keep)))
            task.add_done_callback(finish)
            # Or the first one's clock would run while thousands more are being prepared.
            await asyncio.sleep(0)
        await asyncio.gather(*in_flight)

    async def _answer(
        self, loadgen: Any, sample: int, issued: float, keep: Callable[[Record], None]
    ) -> None:
        is_server = self.scenario == "server"
        # Offline issues every sample at once and judges no latency. Ours is that of a closed loop.
        untold = [loadgen.QuerySampleResponse(sample, 0, 0)] if is_server else []

        def tell_of_first_token() -> None:
            if untold:
                loadgen.FirstTokenComplete([untold.pop()])

        on_first_token.set(tell_of_first_token)
        line = self.script.line(self.client.dialect, next(self._numbers))
        record = await self.client.generate(*line, issued if is_server else None)
        if not (record.error or record.output_tokens):
            record = replace(record, error=NO_TOKENS)
        tell_of_first_token()
        tokens = 0 if record.error else record.output_tokens
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample, 0, 0, tokens)])
        keep(record)

    def _test(self, loadgen: Any, issue: Callable[[list[Any]], None]) -> None:
        """Returns when every sample is complete, and the logs are written."""
        settings, logging = loadgen.TestSettings(), loadgen.LogSettings()
        settings.scenario = getattr(loadgen.TestScenario, self.scenario.capitalize())
        settings.mode, settings.use_token_latencies = loadgen.TestMode.PerformanceOnly, True
        for name, value in self.settings.items():
            setattr(settings, name, value)
        self.logs.mkdir(parents=True, exist_ok=True)
        logging.log_output.outdir, logging.enable_trace = str(self.logs), False
        system = loadgen.ConstructSUT(issue, lambda: None)
        samples = loadgen.ConstructQSL(_LIBRARY_SIZE, _LIBRARY_SIZE, lambda _: None, lambda _: None)
        loadgen.StartTestWithLogSettings(system, samples, settings, logging, _NO_AUDIT_CONFIG)

    def _import(self) -> Any:
        if self.library:
            sys.path.insert(0, self.library)
        try:
            return importlib.import_module(MODULE)
        except ImportError as error:
            fix = f"delete {self.library}" if self.library else "install mlcommons-loadgen again"
            raise Failure(
                f"LoadGen does not load: {error}. Install any library that it lacks, or {fix}."
            ) from None
