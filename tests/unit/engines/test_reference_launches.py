"""launches.json holds what the public reference scripts start, each beside its fleet file."""

import json
from pathlib import Path

import pytest

from tests.support.controller import PROJECT
from tests.support.rendering import flags_of

CASES = json.loads(Path(__file__).with_name("launches.json").read_text())
MANUAL = (PROJECT / "docs/reference/engines.md").read_text()
ADDED = {
    "fastdeploy": {
        *("--host", "DO_NOT_TRACK", "FD_LOG_DIR", "HABANA_LOGS"),
        *("FLAGS_intel_hpu_recipe_cache_config", "--timeout-graceful-shutdown"),
    },
    "tgi": {"--hostname", "HABANA_VISIBLE_MODULES", "HABANA_LOGS", "PT_HPU_RECIPE_CACHE_CONFIG"},
    "vllm": {
        *("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"),
        *("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"),
        "NCCL_SOCKET_IFNAME",
    },
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reference_launch_is_rendered_whole_with_only_documented_additions(render, case):
    engine = case["fleet"]["services"]["llm"]["engine"]
    (launch,) = render.fleet(case["fleet"]).launches
    argv = list(launch.argv)
    if engine == "vllm":
        argv[:2] = [*case["argv"][:3], "--model"]
    ours, theirs = flags_of(argv) | launch.env, flags_of(case["argv"]) | case["env"]
    if engine == "tgi":
        theirs["--shard-uds-path"] = "/tmp/text-generation-server-8080"

    assert argv[0] == case["argv"][0]
    assert {name: ours.get(name) for name in theirs} == theirs
    assert set(ours) - set(theirs) == ADDED[engine]
    assert [name for name in ADDED[engine] if f"`{name}" not in MANUAL] == []
