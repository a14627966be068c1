"""What a run leaves undone to be quick, and its account of its time."""

import re

import pytest

from tests.support.controller import BIN, Controller
from tests.support.preloaded import Preloaded


def test_a_change_accounts_for_its_time_and_a_no_op_loads_only_what_it_needs(local):
    local.write(args={"note": "first"})
    local.serve()
    first = local.record()["hosts"]["@local"]
    spans = {span["phase"]: span for span in first["timeline"]}
    runtime, model = spans["install runtimes"], spans["fetch models"]
    assert model["began"] < runtime["began"] + runtime["seconds"]
    assert first["services"]["llm"]["out_of_service"] is None

    local.write(args={"note": "second", "load-seconds": 0.3})
    local.serve()
    record = local.record()
    assert [phase["phase"] for phase in record["phases"]] == [
        *("connect", "survey", "plan", "stage", "roll out", "wave 1", "close the rollout"),
        *("collect results", "prune"),
    ]
    assert sum(phase["seconds"] for phase in record["phases"]) == pytest.approx(record["seconds"])
    host = record["hosts"]["@local"]
    spent = sum(span["seconds"] for span in host["timeline"])
    assert spent == pytest.approx(sum(host["seconds"].values()))
    outage = host["services"]["llm"]["out_of_service"]
    assert 0.3 < outage["until_ready"] < outage["until_proved"] < record["seconds"]

    local.env["PYTHONVERBOSE"] = "1"
    rerun = local.start([BIN / "inferfleet", "serve", "-y", "-vv"]).communicate()[1]
    assert re.findall(r"inferfleet agent: (\w+)", rerun) == ["survey", "answer_at_once"]
    imported = set(re.findall(r"(?m)^import '([\w.]+)'", rerun))
    assert "inferfleet.steps.deploy.serve" in imported
    assert not imported & {"inferfleet.results.report", "inferfleet.steps.workloads.tune", "numpy"}


def test_too_few_open_files_are_refused_before_any_connection(tmp_path):
    controller = Controller(tmp_path, ["127.0.0.[1-100]"], {"port": 1, "known_hosts": "known"})
    controller.write()

    controller.prefix = ["sh", "-c", 'ulimit -n 150; exec "$@"', "sh"]
    assert "100 hosts take 200 open files, and 150 are" in controller.serve(status=1).output

    controller.prefix = ["sh", "-c", 'ulimit -Sn 30; exec "$@"', "sh"]
    refused = controller.serve(status=1).output
    assert "Too many open files" not in refused
    assert "127.0.0.[1-100]: cannot connect" in refused
    assert len(refused.splitlines()) < 15


@pytest.mark.quick
def test_the_preloaded_process_takes_a_usual_run_but_none_that_would_import_differently(local):
    """If an import came to read every variable, the tests would all pass, and take far longer."""
    preloaded = local.preloaded or Preloaded()

    assert preloaded.suits(local.env | {"LLM_KEY": "sesame"})
    for name in ("NO_COLOR", "PYTHONVERBOSE"):
        assert not preloaded.suits(local.env | {name: "changed"})
