"""The speed gate must not take noise for a slower release."""

import pytest

# Two seconds of benchmark, so that what is forgiven for the scheduler hardly counts.
SETTINGS = {"rollout": {"max_slowdown": 0.10, "wave": 3}, "workload": {"output_tokens": 40}}


@pytest.mark.parametrize("number", range(20))
def test_an_equally_fast_release_is_not_rolled_back(pool, number, record_property):
    note = f"equal-{number}"
    # Each request is some 5% faster or slower than the next, on top of what the machine adds.
    pool.release(note, noise=0.05, **SETTINGS)

    served = pool.serve()

    pool.assert_whole(note)
    summaries = [pool.summary(host.address) for host in pool.hosts]
    record_property(
        "ratios", [s["output_throughput"] / s["baseline"]["throughput"] for s in summaries]
    )
    record_property("measured again", served.output.count("measuring again"))


def test_the_same_gate_catches_a_release_that_has_lost_a_quarter(pool):
    old = pool.running()[0]
    pool.release("slower", noise=0.05, slower=4 / 3, **SETTINGS)

    assert 'stopped at gate "slowdown"' in pool.serve(status=1).stderr

    pool.assert_whole(old)
