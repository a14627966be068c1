"""Real llama.cpp, real conda-forge packages and a real model, on this machine."""

import json
import urllib.request

import pytest
import tokenizers
import yaml

from tests.support import hangs
from tests.support.controller import MODEL, PROJECT, steady_warnings

pytestmark = pytest.mark.engine

TEXTS = [
    "The year 2024 had 366 days; pi is 3.14159.",
    "  leading spaces,\ttabs and\n\n\nblank lines  ",
    "don't, we'll, I'M naïve café 日本語 🦙",
    "def f(x):\n    return x**2  # 1000000",
    "<|im_start|>user\nhi<|im_end|>\n",
]


def test_the_demo_fleet_serves_a_correctly_converted_model(local, real_model):
    fleet = yaml.safe_load((PROJECT / "inventories/local.yaml").read_text())
    # With more threads it would spin, waiting for the cores that other tests have.
    demo = fleet["services"]["smol"] | {"group": "pool", "port": local.port, "args": {"threads": 1}}

    # These come first, or the demo would be warmed up again after each.
    local.write_services(llm=demo | {"args": {"no-such-flag": 1}})
    assert "invalid argument: --no-such-flag" in local.serve(status=1).output

    (local.folder / "broken.gguf").write_text("not a model")
    local.write_services(llm=demo | {"model": "./broken.gguf"})
    failed = local.serve(status=1).output
    assert "the engine exited (exit status 1)" in failed
    # llama.cpp logs this from a thread, which it does not wait for when it exits.
    log = (local.home / "supervisord/0/engine.log").read_text()
    assert ("invalid magic characters" in failed) == ("invalid magic characters" in log)

    local.write_services(llm=demo)
    served = local.serve()

    assert "answered  The capital of France is Paris." in served.stdout
    summary = local.summary("@local")
    assert (summary["completed"], summary["failed"], steady_warnings(summary)) == (16, 0, [])
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (16 * 64, 16 * 32)
    answer = json.loads(local.shell(served.curl_line))
    assert "Paris" in answer["choices"][0]["message"]["content"]

    reference = tokenizers.Tokenizer.from_file(f"{real_model}/tokenizer.json").compile()
    for text in TEXTS:
        body = json.dumps({"content": text, "add_special": True}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{local.port}/tokenize", body) as reply:
            assert json.load(reply)["tokens"] == reference.encode(text).ids

    # A release that loads and reports healthy, and whose numbers have run off.
    garbling = {"override-kv": "llama.attention.layer_norm_rms_epsilon=float:1000"}
    local.write_services(llm=demo | {"checks": None, "args": demo["args"] | garbling})
    undone = local.serve(status=1)
    assert 'stopped at gate "output"' in undone.stderr
    assert "Paris" in local.shell(served.curl_line)

    local.pyinfra("remove", "-y")
    assert not local.root.exists()


def test_llama_cpp_is_left_alone_while_overloaded_and_restarted_once_frozen(local, real_model):
    """tests/soak/test_busy_engine.py has twenty minutes of this."""
    # In steps of 64 tokens, a long prompt takes longer than the timeout, and no step does.
    args = {"threads": 1, "ctx-size": 8192, "batch-size": 64}
    workload = {"input_tokens": 16, "output_tokens": 8, "concurrency": 2, "requests": 8}
    real = {"engine": "llamacpp", "model": MODEL, "command": None, "files": None}
    local.write(**real, args=args, workload=workload, watchdog=5)
    local.serve()

    endings = hangs.overload_thrice(local, seconds=10, long_words=1500, patience=15)

    assert endings.keys() <= {"short", "long", "gave up"}
    assert endings["gave up"] > endings["short"] > 0
    assert hangs.deeds(local.root) == []

    hangs.freeze(local, "llama-server")
    assert "Paris" in hangs.complete(local.port, "The capital of France is", 4, 30, temperature=0)
