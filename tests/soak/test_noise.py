"""The speed gate must not take noise for a slower release."""

import pytest


@pytest.mark.parametrize("number", range(20))
def test_an_equally_fast_release_is_not_rolled_back(pool, number, record_property):
    note = f"equal-{number}"
    # Each request is some 5% faster or slower than the next, on top of what the machine adds.
    pool.release(note, rollout={"max_slowdown": 0.10, "wave": 3}, noise=0.05)

    served = pool.serve()

    pool.assert_whole(note)
    summaries = [pool.summary(host.address) for host in pool.hosts]
    record_property(
        "ratios", [s["output_throughput"] / s["baseline"]["throughput"] for s in summaries]
    )
    record_property("measured again", served.output.count("measuring again"))
