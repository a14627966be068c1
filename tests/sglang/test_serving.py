"""Real SGLang and real models on this machine's CPU, through the real playbooks."""

import json
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from tests.support import hangs, sglang_build
from tests.support.certificates import write_certificate
from tests.support.controller import free_port, json_lines
from tests.support.lab import wait_until

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = "-open-sesame"


@pytest.fixture
def service():
    return {
        "group": "pool",
        "engine": "sglang",
        "runtime": {"path": str(sglang_build.environment())},
        "model": sglang_build.MODEL,
        "port": free_port(),
        "workload": {"input_tokens": 32, "output_tokens": 16, "concurrency": 4},
        "args": dict(sglang_build.ARGS),
        "env": dict(sglang_build.ENV),
        "checks": {"prompt": "The capital of France is", "contains": "Paris"},
        "rollout": {"ready_timeout": 400},
    }


def listening_addresses(local):
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    ours = [line for line in lines if any(f"pid={pid}," in line for pid in local.processes())]
    return [line.split()[3].rpartition(":")[0] for line in ours]


def test_generation_is_served_with_a_key_and_then_run_offline(local, service):
    local.env["KEY"] = KEY
    questions = [f"What is the capital of {country}?" for country in ("France", "Japan", "Italy")]
    (local.folder / "prompts.txt").write_text("\n".join([*questions, "word " * 2000]))
    batch = {"input": "prompts.txt", "chat": True, "stop_service": True}
    local.write_services(llm=service | {"api_key": {"env": "KEY"}, "batch": batch})

    served = local.serve()

    summary = local.summary("@local")
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (16 * 32, 16 * 16)
    assert "peak_kv_cache_usage" in summary["telemetry"]
    assert "Paris" in local.shell(served.curl_line)
    # PyTorch's rendezvous is the one that listens everywhere.
    assert [one for one in listening_addresses(local) if one != "127.0.0.1"] == ["*"]
    info = f"curl -s http://127.0.0.1:{service['port']}/server_info"
    assert "Unauthorized" in local.shell(info)
    shown = local.shell(f'{info} -H "Authorization: Bearer $KEY"')
    assert json.loads(shown)["version"] == sglang_build.SERVING
    assert KEY not in shown
    commands = [Path(f"/proc/{pid}/cmdline") for pid in local.processes()]
    files = [path for path in local.home.rglob("*") if path.is_file()]
    holders = [path.name for path in [*commands, *files] if KEY.encode() in path.read_bytes()]
    assert holders == ["secrets.env"]

    ran = local.pyinfra("batch", "-y", status=1)

    *answers, too_long = json_lines(local.runs()[-1] / "llm.outputs.jsonl")
    for answer, city in zip(answers, ("Paris", "Tokyo", "Rome"), strict=True):
        assert city in answer["text"]
    assert "exceeds the maximum" in too_long["error"]
    assert "llm is back" in ran.output
    assert "start and verify" not in local.serve().output

    local.pyinfra("stop", "-y")
    assert local.processes() == []


def test_a_batch_of_plain_prompts_has_replies_of_a_fixed_length(local, service):
    local.write_services(llm=service | {"batch": {"prompts": 6}})

    local.pyinfra("batch", "-y")

    rows = json_lines(local.runs()[-1] / "llm.outputs.jsonl")
    lengths = [(row["input_tokens"], row["output_tokens"], row["finish_reason"]) for row in rows]
    assert lengths == [(32, 16, "length")] * 6


def test_a_config_file_with_a_template_is_served_over_tls_and_run_offline(local, service):
    (local.folder / "t.jinja").write_text("The capital of {{ messages[0].content }} is")
    (local.folder / "prompts.txt").write_text("Japan")
    config = service["args"] | {"chat-template": "t.jinja", "tp-size": 1}
    (local.folder / "sglang.yaml").write_text(yaml.dump(config))
    write_certificate(local.folder, "tls")
    certificate, key = local.folder / "tls.crt", local.folder / "tls.key"
    args = {"config": "sglang.yaml", "ssl-certfile": str(certificate), "ssl-keyfile": str(key)}
    check = {"prompt": "Japan", "chat": True, "contains": "Tokyo"}
    batch = {"input": "prompts.txt", "chat": True}
    local.write_services(llm=service | {"args": args, "checks": check, "batch": batch})

    local.pyinfra("batch", "-y")
    (row,) = json_lines(local.runs()[-1] / "llm.outputs.jsonl")
    served = local.serve()

    assert (row["input_tokens"], row["text"].split()[0].strip(".,")) == (5, "Tokyo")
    assert f"https://127.0.0.1:{service['port']}" in served.curl_line


def test_embeddings_are_the_same_served_and_offline(local, service):
    texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
    (local.folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    service["args"].pop("context-length")
    check = dict(zip(("prompt", "near", "far"), texts, strict=True))
    embedding = {"model": EMBEDDER, "task": "embed", "checks": check}
    local.write_services(llm=service | embedding | {"batch": {"input": "texts.jsonl"}})

    local.pyinfra("batch", "-y")
    offline = json_lines(local.runs()[-1] / "llm.outputs.jsonl")
    served = local.serve()

    online = json.loads(local.shell(served.curl_line))["data"][0]["embedding"]
    assert len(online) == 384
    assert online == pytest.approx(offline[0]["embedding"], abs=1e-4)
    assert online != pytest.approx(offline[1]["embedding"], abs=1e-4)
    summary = local.summary("@local")
    assert (summary["completed"], summary["total_input_tokens"]) == (16, 16 * 32)


def test_a_reranker_is_served_and_measured(local, service):
    service["args"].pop("context-length")
    check = {"prompt": "Who sleeps?", "near": "A cat sleeps.", "far": "Interest rates rose."}
    local.write_services(llm=service | {"model": RERANKER, "task": "rerank", "checks": check})

    served = local.serve()

    assert json.loads(local.shell(served.curl_line))[0]["score"] is not None
    assert local.summary("@local")["completed"] == 16


def test_a_context_beyond_the_models_is_explained(local, service):
    args = service["args"] | {"context-length": "16Ki"}
    local.write_services(llm=service | {"args": args, "allow_unfit": True})

    output = local.serve(status=1).output

    assert "Likely cause: context-length is more than the model allows" in output


def test_a_long_prompt_is_no_hang_and_a_frozen_scheduler_is_one(local, service):
    # Each step takes a fraction of this, and with PyTorch's attention they grow with the prompt.
    timeout, steps = 10, {"context-length": 2048, "chunked-prefill-size": 32}
    args = service["args"] | steps
    local.write_services(llm=service | {"args": args, "watchdog": timeout, "port": local.port})
    local.serve()

    began = time.monotonic()
    hangs.complete(local.port, " ".join(["river"] * 1600), 1, patience=600, model="m")
    assert time.monotonic() - began > 2 * timeout
    assert hangs.deeds(local.root) == []

    hangs.freeze(local, "sglang::schedul")
    prompt = "The capital of France is"
    assert "Paris" in hangs.complete(local.port, prompt, 4, 30, temperature=0, model="m")


def test_tune_finds_that_one_request_at_a_time_is_slower(local, service):
    args = service["args"] | {"max-running-requests": 1}
    tune = {"args": {"max-running-requests": [1, 4]}}
    service["workload"]["requests"] = 4
    local.write_services(llm=service | {"args": args, "tune": tune})

    output = local.pyinfra("tune", "-y").output

    assert "max-running-requests: 4" in output
    wait_until(lambda: not local.processes())
