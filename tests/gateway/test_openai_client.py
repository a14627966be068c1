"""OpenAI's own client, through one address, against two real models on lab hosts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.controller import BIN, MODEL, PROJECT
from tests.support.lab import wait_until
from tests.support.pool import GATEWAY_PORT
from tests.support.site import ADDRESS, Site

pytestmark = [pytest.mark.lab, pytest.mark.engine]


@pytest.fixture(scope="module")
def site(all_hosts, tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("site"), all_hosts[:2], all_hosts[3:])
    common = {
        "group": "pool",
        "engine": "llamacpp",
        "gateway": "main",
        "api_key": {"env": "ENGINE"},
        "workload": {"input_tokens": 16, "output_tokens": 4, "concurrency": 2, "requests": 4},
    }
    template = str(PROJECT / "tests/support/tool_template.jinja")
    made.services["chat"] = common | {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "served_name": "chat",
        "files": template,
        "args": {"threads": 1, "ctx-size": 2048, "chat-template-file": "tool_template.jinja"},
    }
    made.services["embed"] = common | {
        "model": MODEL,
        "served_name": "org/embedder",
        "task": "embed",
        "port": 8100,
        "args": {"threads": 1, "pooling": "mean"},
    }
    made.keys["interns"] |= {"models": ["chat"], "concurrent": 1}
    made.gateway["affinity"] = True
    made.save()
    made.serve()
    wait_until(made.holders)
    return made


@pytest.mark.parametrize("release", ["1.55.3", "2.54.0", "3.76.1"])
def test_it_lists_chats_streams_calls_tools_embeds_and_raises(site, tmp_path, release):
    install = [BIN / "pip", "install", "--quiet", "--target", tmp_path, f"openai=={release}"]
    subprocess.run(install, check=True, capture_output=True)
    script, url = Path(__file__).with_name("as_a_client.py"), f"http://{ADDRESS}:{GATEWAY_PORT}/v1"

    done = subprocess.run(
        [sys.executable, "-S", script, url], env={"PYTHONPATH": tmp_path}, capture_output=True
    )

    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout)
    text, chunks = found.pop("streamed")
    assert ("Paris" in found.pop("answer"), "Paris" in text, chunks > 5) == (True, True, True)
    assert found == {
        "models": [["chat", "org/embedder"], ["chat"]],
        "retrieved": "org/embedder",
        "call": ["get_weather", {"city": "Paris"}],
        "dimensions": 576,
        "wrong key": ["AuthenticationError", 401, "invalid_api_key"],
        "forbidden": ["NotFoundError", 404, "model_not_found"],
        "too large": ["APIStatusError", 413, "request_too_large"],
        "large": ["BadRequestError", 400, "400"],
        "upload": ["InternalServerError", 501, "501"],
        "limit": ["RateLimitError", 429, "rate_limit_exceeded"],
    }
