"""Releases of real llama.cpp that are fluent and fast, and worse. The tests share one fleet."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.gateway.tools import EXAMPLE, WEATHER
from tests.support import lab
from tests.support.controller import MODEL, PROJECT, Controller
from tests.support.questions import write_questions

pytestmark = [pytest.mark.lab, pytest.mark.engine]

LM_EVAL = Path("/var/tmp/inferfleet-lm-eval")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHECKS = [
    {"prompt": "The capital of France is", "matches": r"^ Paris\b", "max_tokens": 4},
    {"prompt": "Name the capital of France.", "json_schema": CITY, "contains": "Paris"},
    {"messages": EXAMPLE, "prompt": "What is the weather in Paris?", "contains": "Paris"}
    | {"tools": [WEATHER], "calls": "get_weather"},
    {"fact": "The secret number is 7312.", "prompt": "The secret number is", "input_tokens": 400}
    | {"contains": "7312", "max_tokens": 8},
]
# Easy enough for every faulty release, so that each reaches the later gates.
COUNTS = [{"prompt": "17, 18, 19, 20,", "contains": "21", "max_tokens": 4}]


class Fleet(Controller):
    def release(self, checks=COUNTS, quality=None, model=MODEL, **args):
        template = {"chat-template-file": "tool_template.jinja"}
        self.write(
            **{"engine": "llamacpp", "model": model, "command": None, "api_key": {"env": "KEY"}},
            files=str(PROJECT / "tests/support/tool_template.jinja"),
            args={"threads": 1, "ctx-size": 2048, **template, **args},
            workload={"input_tokens": 16, "output_tokens": 4, "concurrency": 2, "requests": 4},
            rollout={"max_slowdown": None},
            checks=checks,
            quality=quality,
        )

    def stopped_at(self, gate):
        """Returns the output, once the canary has failed there and the other host is untouched."""
        output, (canary, other) = self.serve(status=1).output, self.group["hosts"]
        print(output[output.rindex(f"{canary}: llm: ") :][:2500])
        assert f'stopped at gate "{gate}" on {canary}.' in output
        assert f"{other}: llm is untouched" in output
        return output


@pytest.fixture(scope="module")
def fleet(all_hosts, tmp_path_factory):
    ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
    made = Fleet(tmp_path_factory.mktemp("fleet"), [host.address for host in all_hosts[:2]], ssh)
    made.env["KEY"] = "open-sesame"
    write_questions(made.folder)
    made.release(CHECKS)
    made.serve()
    return made


@pytest.fixture(scope="module")
def four_bits(fleet, all_hosts):
    host, name = all_hosts[0], "SmolLM2-135M-Instruct-Q4_0.gguf"
    quantize = "/opt/inferfleet/runtimes/*/bin/llama-quantize --allow-requantize"
    host.run(f"{quantize} /opt/inferfleet/models/*/model.gguf /srv/{name} q4_0")
    (fleet.folder / name).write_bytes(host.path(f"/srv/{name}").read_bytes())
    return {"model": f"./{name}"}


def test_a_flag_that_breaks_tool_calls_is_stopped_by_a_check(fleet):
    fleet.release(CHECKS[2:3], **{"no-jinja": True, "chat-template-file": None})

    assert "HTTP 500" in fleet.stopped_at("checks")


# A wrong RoPE base costs this model none of its short questions. That is what drift is for.
@pytest.mark.parametrize(
    ("fault", "gate"),
    [("four bits", "drift"), ("four bits", "questions"), ("a wrong RoPE base", "drift")],
)
def test_a_worse_release_is_stopped(fleet, four_bits, fault, gate):
    quality = {"max_drift": 0.01} if gate == "drift" else {"questions": "questions.jsonl"}
    fleet.release(quality=quality, **four_bits if "bits" in fault else {"rope-freq-base": 10_000})

    fleet.stopped_at(gate)


def test_eval_runs_lm_eval_through_ssh(fleet):
    if not (LM_EVAL / "bin/lm_eval").exists():
        subprocess.run([sys.executable, "-m", "venv", LM_EVAL], check=True)
        subprocess.run([LM_EVAL / "bin/pip", "install", "-q", "lm-eval[api]==0.4.13"], check=True)
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Nowhere"}
    rows = ({"q": f"What is the capital of {c}?", "a": city} for c, city in capitals.items())
    (fleet.folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    last_name = {"function": "regex", "regex_pattern": r"is (\w+)"}
    task = {
        **{"task": "capitals", "dataset_path": "json", "test_split": "test"},
        "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
        **{"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"},
        "generation_kwargs": {"max_gen_toks": 12},
        "filter_list": [{"name": "city", "filter": [last_name, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    }
    (fleet.folder / "capitals.yaml").write_text(yaml.dump(task))
    fleet.env |= {"PATH": f"{LM_EVAL}/bin:{fleet.env['PATH']}", "HF_DATASETS_OFFLINE": "1"}
    fleet.release(CHECKS, {"tasks": "capitals.yaml", "max_drift": 0.01})

    output = fleet.inferfleet("eval", "-y").output

    print(output)
    scores = fleet.summary(fleet.group["hosts"][0])["quality"]["tasks"]["capitals"]
    assert scores["exact_match,city"] == pytest.approx(2 / 3)
    files = (path for path in fleet.runs()[-1].rglob("*") if path.is_file())
    assert [path for path in files if b"open-sesame" in path.read_bytes()] == []
