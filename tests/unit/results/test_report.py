import csv
import io
import shutil
import statistics
import subprocess
from collections import Counter
from html.parser import HTMLParser

import pytest

from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.report import reports
from inferfleet.results.storage.reader import read_run
from tests.support.commands import invoke
from tests.support.controller import json_lines, unavailable
from tests.support.runs import write_results

MODEL = "<script>document.title='ran'</script><img src=x>"
HOST = '=1+1 "><u>node|*7*'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), set(), []
        self.feed(html.partition("<body>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def open_in_chromium(path):
    """Returns the document as Chromium has built it, and leaves a picture beside the file."""
    if not (program := shutil.which("chromium")):
        unavailable("the report is opened in chromium; see .ci/run")
    argv = [program, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
    argv += ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    argv += [f"--user-data-dir={path.parent}/profile", "--window-size=1200,4000"]
    argv += [f"--screenshot={path.with_suffix('.png')}", "--dump-dom", path.as_uri()]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.parametrize("others", [0, 49])
def test_the_report_opens_offline_and_shows_markup_as_text(tmp_path, others):
    hosts = {HOST: 1.3 if others else 1, **{f"node{n:02}": 1 for n in range(others)}}
    run = write_results(tmp_path / "run", hosts, MODEL, repeats=3, sweep=(1, 2, 4, 8))
    assert invoke("report", run).status == 0

    page = Page(open_in_chromium(run / "report.html"))

    assert not {"script", "img", "u", "link", "iframe"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert {MODEL, *hosts} <= set(page.texts)
    assert f"on {others + 1} host" in page.texts[1]
    titles = ["Throughput against latency", "Distributions", "Telemetry", "Hosts"]
    titles += ["Cold against warm", "What ran"]
    assert sorted(titles, key=page.texts.index) == titles
    assert page.tags["svg"] >= 10
    stragglers = [text.partition(" is a")[0] for text in page.texts if "is a straggler" in text]
    assert stragglers == [HOST] * bool(others)
    assert (run / "report.png").stat().st_size > 100_000


def test_names_are_text_in_csv_and_markdown_too(tmp_path):
    forms = reports(read_run(write_results(tmp_path / "run", {HOST: 1, "other": 1}, MODEL)))

    rows = list(csv.DictReader(io.StringIO(forms["csv"])))
    assert [row["host"] for row in rows if row["kind"] == "host"] == [f"'{HOST}", "other"]
    assert {row["preemptions"] for row in rows} == {""}
    assert r'| =1+1 "\>\<u\>node\|\*7\* |' in forms["md"]
    assert "<script>" not in forms["md"]


def test_percentiles_across_hosts_are_of_the_pooled_records_or_absent(tmp_path):
    run = write_results(tmp_path / "run", {"a": 1, "b": 1, "c": 5})
    files = sorted(run.glob("*/llm/replica-0/requests.jsonl"))
    firsts = [1000 * row["arrivals"][0] for path in files for row in json_lines(path)]

    def fleet():
        return Fleetwide("llm", read_run(run).services["llm"]).summary

    pooled = statistics.quantiles(firsts, n=100, method="inclusive")
    assert fleet()["median_ttft_ms"] == pytest.approx(pooled[49], abs=0.01)
    assert fleet()["p99_ttft_ms"] == pytest.approx(pooled[98], abs=0.01)
    files[0].write_bytes(files[0].read_bytes()[:-20])
    assert ("output_throughput" in fleet(), "p99_ttft_ms" in fleet()) == (True, False)


def test_a_host_with_other_hardware_is_no_straggler(tmp_path):
    hosts = read_run(write_results(tmp_path / "run", {"a": 1, "b": 1, "c": 2})).services["llm"]
    assert list(Fleetwide("llm", hosts).stragglers) == ["c"]

    hosts[2].machine["hardware"]["model"] = "gaudi"

    assert Fleetwide("llm", hosts).stragglers == {}
