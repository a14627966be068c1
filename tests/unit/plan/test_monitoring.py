"""The keys for monitoring, and the files for Prometheus."""

import json

import pytest
import yaml

from inferfleet.fleet import load_fleet
from tests.support.commands import invoke

FLEET = """\
name: lab
groups:
  pool: {hosts: [a, b, c], overrides: {c: {out: sold}}}
services:
  llm: {group: pool, engine: llamacpp, model: /m.gguf, %s}
%s
"""


@pytest.fixture
def write(tmp_path):
    def write(service="", top=""):
        (tmp_path / "fleet.yaml").write_text(FLEET % (service, top))
        return tmp_path / "fleet.yaml"

    return write


@pytest.mark.parametrize(
    ("written", "timeout"),
    [("", 120), ("true", 120), ("false", None), ("off", None), ("30", 30), ("{timeout: 45}", 45)],
)
def test_the_watchdog_is_a_switch_or_a_timeout(write, written, timeout):
    watchdog = load_fleet(write(f"watchdog: {written} ")).fleet.services["llm"].watchdog

    assert (watchdog and watchdog.timeout) == timeout


@pytest.mark.parametrize(
    ("service", "top", "complaint"),
    [
        ("watchdog: {timeout: 0}", "", "fleet.yaml:5: services.llm.watchdog.timeout"),
        ("watchdog: {timout: 5}", "", 'Did you mean "timeout"?'),
        ("", "monitoring: {scrapers: prom.example.com}", "Write an IP address, or a network"),
        ("", "monitoring: {port: 8000}", 'fleet.yaml:6: monitoring.port: "llm" has this port'),
        ("watchdog: false", "", "no host offers metrics. Set monitoring.scrapers"),
    ],
)
def test_what_is_refused(write, tmp_path, service, top, complaint):
    refused = invoke("monitoring", write(service, top), "--out", tmp_path / "out")

    assert complaint in refused.stderr
    assert not (tmp_path / "out").exists()


def test_the_usual_port_gives_way_to_a_service_and_a_host_that_is_out_is_not_scraped(
    write, tmp_path
):
    written = invoke("monitoring", write("port: 19480, replicas: 2"), "--out", tmp_path)

    hosts, _ = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    assert [one["targets"] for one in hosts["static_configs"]] == [["a:19482"], ["b:19482"]]
    assert "Put Prometheus's address in monitoring.scrapers" in written.stderr
    titles = [
        one["title"] for one in json.loads((tmp_path / "dashboard.json").read_text())["panels"]
    ]
    assert "Requests waiting" in titles
    assert not {"KV cache in use", "Power"} & {*titles}
