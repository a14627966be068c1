import asyncio

import pytest

from inferfleet.probe.loadgen import other_traffic

REQUEST = {(8000, 40000, 1)}


@pytest.mark.parametrize(
    ("first", "last", "verdict"),
    [(REQUEST, REQUEST, True), (REQUEST, set(), False), (set(), set(), False), (None, None, None)],
)
def test_a_stage_shorter_than_the_pause_between_looks_is_judged(monkeypatch, first, last, verdict):
    looks = [last, first]
    monkeypatch.setattr(other_traffic, "requests_of_others", lambda ports, quiet_ms: looks.pop())
    monkeypatch.setattr(other_traffic, "SIGHTING_SECONDS", 3600)
    watch = other_traffic.TrafficMonitor([8000])

    async def stage():
        looking = asyncio.ensure_future(watch.keep_looking())
        while len(looks) == 2:
            await asyncio.sleep(0.001)
        looking.cancel()

    asyncio.run(stage())

    assert watch.conclude() is verdict
