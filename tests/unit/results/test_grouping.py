"""What equal hosts have in common is said once."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.fleet.schema.hosts import expand_hosts, fold_hosts
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.terminal.grouping import HeldLines, name_hosts
from inferfleet.results.terminal.status import ReplicaStatus, Status, print_status
from inferfleet.results.terminal.table import plain_console, print_results
from inferfleet.results.timeline import Clock
from inferfleet.steps.console import _Bars

NODES = expand_hosts(["node[001-100]"])
names = st.builds(
    "{}{:0{}}{}".format,
    st.sampled_from(["a", "r1-n", "10.0.0."]),
    st.integers(7, 12),
    st.integers(1, 3),
    st.sampled_from(["", ".lan"]),
)


def rows(print_table, content, grouped):
    file = io.StringIO()
    print_table(plain_console(file), content, grouped)
    return [" ".join(line.split()) for line in file.getvalue().splitlines()[2:]]


@given(st.sets(names | st.sampled_from(["@local", "box", "fe80::1"])).map(sorted))
def test_folded_hosts_expand_to_the_same_hosts(hosts):
    folded = fold_hosts(hosts)

    assert expand_hosts([pattern for pattern, _ in folded]) == hosts
    assert sum(count for _, count in folded) == len(hosts)


@pytest.mark.parametrize(
    ("hosts", "named"),
    [
        (NODES[:2], "node001, node002"),
        (NODES[:6] + NODES[7:], "node[001-006], node[008-100]"),
        (expand_hosts(["10.0.0.[8-13]", "lb"]), "10.0.0.[8-13], lb"),
        (NODES[:10:2] + NODES[10:], "node001, node003, node005, node007, node009 and 90 more"),
    ],
)
def test_many_hosts_are_named_by_ranges(hosts, named):
    assert name_hosts(hosts, crowded=True) == named


def test_equal_lines_become_one_with_the_spread_of_their_figures():
    held = HeldLines(NODES)
    for number, host in reversed(list(enumerate(NODES))):
        assert held.hold(f"    [{host}]{' ' * (number % 3)} llm: {990 + number:,}.5 tokens/s")
    for host, wave in (("node001", 1), ("node002", 2), ("node003", 2)):
        assert held.hold(f"[{host}] will start, in wave {wave} of 2")

    assert list(held.release()) == [
        "    [node[001-100]] llm: 990.5 to 1,089.5 tokens/s",
        "[node001] will start, in wave 1 of 2",
        "[node002, node003] will start, in wave 2 of 2",
    ]
    assert list(held.release()) == []


def test_a_host_that_lags_keeps_the_order_of_its_lines():
    held = HeldLines(["a", "b"])
    held.hold("[a] ready")
    assert list(held.release(goes_on=True)) == ["[a] ready"]
    for line in ("[a] warm", "[b] ready", "[b] warm"):
        held.hold(line)

    assert list(held.release()) == ["[b] ready", "[a, b] warm"]


def test_coloured_lines_are_joined_whatever_their_padding():
    held = HeldLines(["a", "bcd"])
    for host, padding in (("a", "   "), ("bcd", " ")):
        assert held.hold(f"\x1b[0m[\x1b[1m{host}\x1b[0m]{padding}\x1b[32mConnected\x1b[0m")

    assert list(held.release()) == ["\x1b[0m[\x1b[1ma, bcd\x1b[0m] \x1b[32mConnected\x1b[0m"]


@pytest.mark.parametrize("line", ["Wave 1 of 5: node001", "[node0011] Connected", "--> Results:"])
def test_other_lines_are_not_held(line):
    assert not HeldLines(NODES).hold(line)


def test_the_closing_table_has_a_row_for_each_kind_of_host():
    def result(number, host):
        figures = {"completed": 1, "output_throughput": 100 + number, "median_ttft_ms": 20}
        state = "failed" if host == "node050" else "serving"
        return ServiceResult(host, "llm", state, "abc", proof={"benchmark": figures})

    service_results = [result(*pair) for pair in enumerate(NODES)]

    assert rows(print_results, service_results, grouped=True) == [
        "node[001-049], node[051-100] llm abc serving 100.0 to 199.0 20 ms -",
        "node050 llm abc failed - - -",
    ]
    assert len(rows(print_results, service_results, grouped=False)) == 100


def test_status_sets_apart_a_host_that_has_restarted():
    replicas = [
        ReplicaStatus(host, "llm", 0, "serving", uptime_seconds=600 + 6 * n, restarts=int(not n))
        for n, host in enumerate(NODES)
    ]

    assert rows(print_status, Status(replicas), grouped=True) == [
        "node001 llm - serving 0 10m 1 - -",
        "node[002-100] llm - serving 0 10m to 19m 0 - -",
    ]


def test_a_terminal_shows_the_oldest_bars_and_counts_the_rest():
    bars, file = _Bars("{task.description}"), io.StringIO()
    for host in NODES:
        bars.add_task(host)

    plain_console(file).print(bars)

    assert file.getvalue().split() == [*NODES[:10], "and", "90", "more"]


def test_a_run_is_cut_into_phases_without_a_gap():
    clock = Clock(iter([100, 103, 103.5]).__next__)
    for phase in ("connect", "survey", "plan"):
        clock.begin(phase)

    assert clock.phases(until=9) == [
        {"phase": "connect", "began": 0, "seconds": 3},
        {"phase": "survey", "began": 3, "seconds": 0.5},
        {"phase": "plan", "began": 3.5, "seconds": 5.5},
    ]
