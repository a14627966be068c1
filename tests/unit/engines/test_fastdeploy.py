import json
import math
import re

import pytest

from inferfleet.engines import ENGINES
from inferfleet.errors import Failure
from tests.support.rendering import CPU, GAUDI, NVIDIA, flags_of

GRAPHS = "graph-optimization-config"
MTP = {"speculative-config": {"method": "mtp"}}
# Tokens in and out, sequences, and the user's own reserve of blocks.
CASES = [
    *((2048, 1024, sequences, None) for sequences in (2, 4, 16, 128)),
    *((16, 8, 128, None), (129, 129, 29, None), (1024, 116, 50, None), (2048, 1024, 8, 3)),
    (100, 100, 63, 8),
]


@pytest.mark.parametrize(
    ("workload", "args", "blocks", "warmed", "reserve"),
    [
        ((2048, 1024, 128), {}, 3100, 3072, 8),
        ((2048, 1024, 2), {}, 49, 3072, 8),
        ((1000, 200, 10), {}, 101, 1280, 2),
        ((1000, 200, 10), {"block-size": 64, "max-num-seqs": 20}, 404, 1216, 4),
        ((16, 8, 128), {"kv-cache-ratio": 0.5}, 512, 128, 1),
        # One request of the longest length must fit: (256 + 1) / 0.991.
        ((100, 100, 1), {"max-model-len": 32768}, 260, 256, 1),
    ],
)
def test_on_gaudi_the_cache_and_the_warm_up_follow_the_workload(
    render, workload, args, blocks, warmed, reserve
):
    lengths = dict(zip(("input_tokens", "output_tokens", "concurrency"), workload, strict=True))
    rendered = render("fastdeploy", GAUDI, workload=lengths, args=args)

    assert rendered.flags["--num-gpu-blocks-override"] == str(blocks)
    assert rendered.env["HPU_WARMUP_MODEL_LEN"] == str(warmed)
    assert rendered.env["FD_ENC_DEC_BLOCK_NUM"] == str(reserve)


def sized(render, version, given, made, sequences, reserve, **args):
    """The blocks that are rendered, and how many of them a request takes at a time."""
    workload = {"input_tokens": given, "output_tokens": made, "concurrency": sequences}
    env = {"FD_ENC_DEC_BLOCK_NUM": reserve} if reserve else {}
    rendered = render("fastdeploy", GAUDI, version, workload=workload, env=env, args=args)
    blocks = rendered.flags["--num-gpu-blocks-override"]
    return int(blocks), int(rendered.env["FD_ENC_DEC_BLOCK_NUM"])


@pytest.mark.parametrize("ratio", [0.991, 0.7, 0.58])
@pytest.mark.parametrize("case", CASES)
def test_the_older_scheduler_admits_every_sequence(render, case, ratio):
    given, _, sequences, _ = case
    blocks, reserve = sized(render, "2.4.0", *case, **{"kv-cache-ratio": ratio})

    # FastDeploy 2.4: config.py, CacheConfig.postprocess; engine/resource_manager.py.
    assert int(blocks * ratio) // ((given + 127 + reserve * 128) // 128) >= sequences


@pytest.mark.parametrize("case", CASES)
def test_the_newer_scheduler_preempts_no_sequence(render, case):
    given, made, sequences, _ = case
    blocks, reserve = sized(render, "2.6.0", *case)

    # FastDeploy 2.5 and 2.6: engine/sched/resource_manager_v1.py, schedule.
    held = math.ceil(given / 128)
    for tokens in range(given, given + made + 1):
        held += reserve if held * 128 - tokens <= 12 else 0
    assert blocks >= held * sequences


def test_the_newer_scheduler_gets_one_more_block_and_not_a_second_reserve(render):
    assert sized(render, "2.5.0", 2048, 1024, 128, None) == (25 * 128, 9)
    assert sized(render, "2.5.0", 1000, 200, 10, None) == (100, 2)


def test_the_older_scheduler_needs_its_share_of_blocks_on_top(render):
    args = {"max-model-len": 32768, "num-gpu-blocks-override": 264}

    assert "needs 267 blocks" in render.refusal("fastdeploy", GAUDI, "2.4.0", args=args)
    assert render("fastdeploy", GAUDI, "2.5.0", args=args).warnings == ""


def test_its_own_defaults_are_moved_where_they_would_stop_the_workload(render):
    few = render("fastdeploy", NVIDIA, workload={"concurrency": 2}).flags
    many = render("fastdeploy", NVIDIA, workload={"concurrency": 4096}, args={"max-num-seqs": 256})

    assert (few["--max-model-len"], few["--max-num-batched-tokens"]) == ("3584", "7168")
    assert many.flags["--max-concurrency"] == "8192"


def test_the_kernel_path_starts_in_the_runtime(render):
    path = render("fastdeploy", GAUDI, runtime={"path": "/opt/fd"}).env["GC_KERNEL_PATH"]

    assert path.startswith("/opt/fd/lib/python3.10/site-packages/paddle_custom_device/")


def test_ports_that_the_user_gives_step_on_for_each_replica(render):
    args = {"metrics-port": 9001, "engine-worker-queue-port": 9002, "cache-queue-port": 9003}

    second = flags_of(render("fastdeploy", GAUDI, replicas=2, args=args).launches[1].argv)

    assert [second[f"--{flag}"] for flag in ("port", *args)] == ["8001", "9004", "9005", "9006"]


@pytest.mark.parametrize(
    ("port", "message"),
    [(12000, "port 20000 is wanted by"), (8256, "System V message queue 33 is wanted by")],
)
def test_two_services_whose_internals_would_meet_are_refused(render, port, message):
    service = {"group": "pool", "engine": "fastdeploy", "model": "/m"}

    with pytest.raises(Failure, match=message):
        render.services(GAUDI, one=service, two=service | {"port": port})


@pytest.mark.parametrize("version", ["2.3.0", "2.4.0", "2.5.0", "2.6.0"])
def test_mtp_has_graphs_on_the_target_alone_in_one_pool(render, version):
    flags = render("fastdeploy", NVIDIA, version, args=MTP).flags

    assert json.loads(flags["--speculative-config"]) == {"method": "mtp", "model": "/models/m/mtp"}
    assert json.loads(flags[f"--{GRAPHS}"]) == {
        "use_cudagraph": True,
        "draft_model_use_cudagraph": False,
        "use_unique_memory_pool": True,
    }


def test_the_users_keys_go_over_those_for_mtp_even_as_pasted_json(render):
    args = {
        "speculative_config": '{"method": "mtp", "model": "/drafts/d"}',
        GRAPHS: {"draft_model_use_cudagraph": True, "use_unique_memory_pool": None},
    }

    flags = render("fastdeploy", NVIDIA, args=args).flags

    assert json.loads(flags["--speculative-config"])["model"] == "/drafts/d"
    assert flags[f"--{GRAPHS}"] == '{"use_cudagraph":true,"draft_model_use_cudagraph":true}'
    assert f"--{GRAPHS}" not in render("fastdeploy", NVIDIA).flags


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"args": {GRAPHS: {"use_cuda_graph": True}}},
            f"args.{GRAPHS}.use_cuda_graph: FastDeploy 2.4.0 does not have this. "
            'Did you mean "use_cudagraph"?',
        ),
        (
            {"args": {"speculative-config": {"method": "mtp", "num_spec_tokens": 1}}},
            'Did you mean "num_speculative_tokens"?',
        ),
        ({"args": {"speculative-config": {"verify_strategy": "x"}}}, "it came in 2.6"),
        ({"args": {"speculative-config": {"method": "suffix"}}}, "Choose from: mtp, ngram_match"),
        ({"args": {"speculative-config": "{method: mtp}"}}, "this is not JSON"),
        ({"args": {GRAPHS: {"use_cudagraph": "off"}}}, "write a bare true or false"),
        ({"model": "/models/my model"}, "model: FastDeploy cannot load from a path with ' '"),
        ({"model": "/models/m(2)"}, "cannot load from a path with '('"),
        ({"args": {"use-cudagraph": True}}, "gone since 2.3"),
        ({"args": {"metrics-port": None}}, "write a port"),
        ({"args": {"num-gpu-blocks-override": 10}}, "the longest request needs 58 blocks"),
        ({"args": {"max-num-batched-tokens": 4}}, "write a number from 128 to 458752"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "each replica is given its cards"),
        ({"workload": {"concurrency": 257}}, "workload.concurrency: FastDeploy 2.4.0 runs at most"),
        (
            {"args": {"max-model-len": 192}},
            "workload: a request has 192 tokens, but max-model-len is 192",
        ),
        (
            {
                "workload": {"concurrency": 3},
                "args": {"speculative-config": {"method": "mtp", "num_speculative_tokens": 2}},
            },
            "needs an even number of tokens",
        ),
        ({"version": "2.3.0", "api_key": {"env": "KEY"}}, "api_key: FastDeploy 2.3.0 has no keys"),
        (
            {"task": "embed", "batch": {"prompts": 1}},
            "no offline API for task embed. Use sglang or vllm",
        ),
    ],
)
def test_what_it_would_drop_or_die_of_is_refused(render, settings, message):
    assert message in render.refusal("fastdeploy", NVIDIA, **settings)


@pytest.mark.parametrize(
    ("accelerator", "version", "args", "least"),
    [
        (NVIDIA, "2.5.0", MTP, 128),
        (NVIDIA, "2.6.0", MTP, 256),
        (NVIDIA, "2.6.0", {"max-num-seqs": 8}, 64),
        (GAUDI, "2.4.0", {}, 3584),
        (GAUDI, "2.5.0", {}, 128),
    ],
)
def test_a_step_has_a_least_number_of_tokens(render, accelerator, version, args, least):
    enough, too_few = (args | {"max-num-batched-tokens": size} for size in (least, least - 1))

    assert render("fastdeploy", accelerator, version, args=enough).warnings == ""
    assert f"from {least} to" in render.refusal("fastdeploy", accelerator, version, args=too_few)


def test_it_needs_cards_and_speculates_only_on_nvidia(render):
    assert "needs gaudi or nvidia cards" in render.refusal("fastdeploy", CPU)
    assert "cannot embed on Gaudi" in render.refusal("fastdeploy", GAUDI, task="embed")
    assert "cannot speculate on Gaudi" in render.refusal("fastdeploy", GAUDI, args=MTP)


def test_a_faked_acceptance_rate_is_flagged_beside_the_figures(render):
    args = {"speculative-config": {"method": "mtp", "benchmark_mode": True}}

    rendered = render("fastdeploy", NVIDIA, args=args)

    assert "fakes the acceptance rate" in rendered.warnings
    assert rendered.launches[0].caveats == ("the acceptance rate is faked",)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("ModuleNotFoundError: No module named 'pip'", "Add pip"),
        ("ModuleNotFoundError: No module named 'orjson'", "imports orjson"),
        ("AttributeError: module 'paddle' has no attribute 'enable_compat'", "Paddle 3.3"),
        ("ImportError: cannot import name 'swiglu' from 'paddle.nn.functional'", "==0.4.0"),
        ("TypeError: hybrid_configs is not a attribute of DistributedStrategy", "protobuf<7"),
    ],
)
def test_packages_that_resolve_but_do_not_work_together_are_named(line, advice):
    failures = ENGINES["fastdeploy"].failures

    assert advice in next(cause for sign, cause in failures.items() if re.search(sign, line))


def test_its_one_flag_with_an_underscore_keeps_it(render):
    assert "--lm_head-fp32" in render("fastdeploy", NVIDIA, args={"lm_head-fp32": True}).flags
