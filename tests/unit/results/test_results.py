import io
from pathlib import Path

from rich.console import Console

from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import find_results, service_folder, write_summary
from inferfleet.results.terminal.table import failure_lines, plain_console, print_results

RUN = "20260101-120000-abcd"
PROOF = {"run": RUN, "benchmark": {"output_throughput": 1234.56, "median_ttft_ms": 80.4}}


def printed(result, width):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    print_results(console, [result])
    return [line.split() for line in console.file.getvalue().splitlines()[2:]]


def test_a_narrow_terminal_gets_the_results_folder_on_a_line_of_its_own():
    row = ["[red]node", "llm", "0123456789", "serving", "1,234.6", "80", "ms"]
    result = ServiceResult(*row[:2], "serving", row[2], proof=PROOF, results=Path("results", RUN))

    assert printed(result, 120) == [[*row, f"results/{RUN}"]]
    assert printed(result, 80) == [row, ["Results:", f"results/{RUN}"]]


def test_a_server_that_is_not_serving_shows_no_figures():
    result = ServiceResult("node", "llm", "stopped", proof=PROOF)

    assert printed(result, 120) == [["node", "llm", "-", "stopped", "-", "-", "-"]]


def test_a_terminal_that_knows_only_ascii_gets_the_rest():
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")

    plain_console(terminal).print("9 ± 1")

    assert terminal.buffer.getvalue() == b"9 ? 1\n"


def test_hosts_with_one_cause_share_one_message():
    failures = {f"n{number}": "full\x1b" for number in range(7)} | {"other": "gone"}

    assert list(failure_lines(failures)) == ["n0, n1, n2, n3, n4 and 2 more: full", "other: gone"]


def test_the_results_of_a_proof_are_found_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = ServiceResult("node", "llm", "serving", proof=PROOF)
    assert find_results(result) is None

    write_summary(service_folder("20260202-000000-0000", result), result)
    Path("results/20260102-notes.txt").touch()

    assert find_results(result) == Path("results/20260202-000000-0000")
