"""Control codes from an engine stay text, in whatever is printed or written."""

import json
import shlex
import unicodedata
from dataclasses import asdict
from pathlib import Path

from inferfleet.fleet import Service, Ssh
from inferfleet.fleet.inputs.prompts import Prompt
from inferfleet.probe.llm.client import Dialect
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.batch_outputs import Outputs
from inferfleet.results.storage.folder import write_json
from inferfleet.results.terminal.curl import curl_line
from inferfleet.results.terminal.table import one_line
from tests.support.commands import invoke
from tests.support.runs import write_results

C0_AND_C1 = {chr(n) for n in range(256) if unicodedata.category(chr(n)) == "Cc"} - set("\t\n")
CODES = C0_AND_C1 | set("\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
SAID = "a\x1b[2Jb" + "".join(sorted(CODES))


def test_no_file_or_output_of_a_run_holds_one_and_json_keeps_the_value(tmp_path):
    run = write_results(tmp_path / "run", {"a": 1, "b": 1}, SAID, repeats=2)
    path = run / "b/llm/summary.json"
    errors = {"failed": 1, "error_counts": {SAID: 1}, "model_id": f"other {SAID}"}
    write_json(path, json.loads(path.read_text()) | errors)

    said = invoke("report", run).output + invoke("compare", run, run).output

    files = {file.name: file.read_bytes().decode() for file in run.rglob("*.*")}
    assert [name for name, text in (files | {"output": said}).items() if CODES & set(text)] == []
    assert json.loads(path.read_text())["model_id"] == f"other {SAID}"
    assert r"other a\u001b[2Jb" in files["report.html"]


def test_the_line_to_try_holds_none_and_still_asks_for_that_model():
    proof, manifest = {"dialect": asdict(Dialect(SAID))}, {"bind": "127.0.0.1", "ports": [80]}
    result = ServiceResult("@local", "llm", manifest=manifest, proof=proof)

    line = curl_line(result, Service.model_construct(), Ssh(), "")

    assert not CODES & set(line)
    assert json.loads(shlex.split(line)[-1])["model"] == SAID


def test_the_outputs_of_a_batch_hold_none_and_keep_their_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = Outputs("llm", [Prompt(1, "Why?")], ["r"])
    outputs.add("run", "a", json.dumps({"key": outputs.missing[0], "recipe": "r", "text": SAID}))

    text = Path(outputs.write("run", {})).read_bytes().decode()

    assert not CODES & set(text)
    assert json.loads(text)["text"] == SAID


def test_the_scripts_and_emoji_that_need_joiners_are_left_alone():
    assert one_line("\x1b[31mمی\u200cروم\u202e 👩\u200d💻") == "می\u200cروم 👩\u200d💻"
