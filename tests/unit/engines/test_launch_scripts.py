"""A service that is copied from a launch script."""

import json

import pytest

from tests.support.rendering import CPU, GAUDI, NVIDIA

LENGTHS = {"max-input-tokens": 3072, "max-total-tokens": 4096}
TGI = {"--model-id", "--hostname", "--port", "--num-shard", "--shard-uds-path"}
VLLM = {"--host", "--port", "--tensor-parallel-size", "--shutdown-timeout"}
FASTDEPLOY = {"--model", "--host", "--port", "--tensor-parallel-size", "--metrics-port"}
FASTDEPLOY |= {"--engine-worker-queue-port", "--cache-queue-port", "--timeout-graceful-shutdown"}
SIZES = {"BATCH_BUCKET_SIZE", "MAX_TOTAL_TOKENS", "HPU_WARMUP_MODEL_LEN", "FD_ENC_DEC_BLOCK_NUM"}


@pytest.mark.parametrize(
    ("engine", "accelerator", "version", "args", "ours"),
    [
        ("vllm", NVIDIA, "0.30.0", {"enforce-eager": True}, VLLM),
        ("vllm", GAUDI, None, {"block-size": 256}, VLLM),
        ("tgi", GAUDI, "2.0.1", LENGTHS, TGI),
        ("tgi", NVIDIA, None, {}, {*TGI, "--usage-stats", "--prometheus-port"}),
        ("fastdeploy", GAUDI, None, {}, {*FASTDEPLOY, "--graph-optimization-config"}),
        ("fastdeploy", NVIDIA, None, {}, FASTDEPLOY),
    ],
)
def test_without_defaults_nothing_sizes_the_engine(
    render, engine, accelerator, version, args, ours
):
    settings = {"tensor_parallel": 1, "args": args, "workload": {"input_tokens": 64}}

    launch = render(engine, accelerator, version, defaults=False, **settings)

    assert set(launch.flags) == ours | {f"--{flag}" for flag in args}
    assert not SIZES & set(launch.env)
    assert set(launch.flags) < set(render(engine, accelerator, version, **settings).flags)


@pytest.mark.parametrize(("runtime", "device"), [({"path": "/opt/mine"}, None), ({}, "none")])
def test_only_the_users_own_llama_cpp_may_then_take_a_gpu(render, runtime, device):
    launch = render("llamacpp", CPU, runtime=runtime, defaults=False, args={"ngl": 29, "c": 4096})

    assert (launch.flags.get("--device"), launch.flags.get("--parallel")) == (device, None)
    assert ("no layer goes to a GPU" in launch.warnings) == bool(device)


def test_all_flags_that_are_refused_are_named_at_once(render):
    refusal = render.refusal("vllm", NVIDIA, args={"port": 1, "dtype": "auto", "zzzz": 2})

    first, second = refusal.splitlines()
    assert first.startswith("args.port: set the service's port")
    assert "args.zzzz: vLLM 0.35.0 does not have this. Check its spelling. For a fork" in second


def test_a_dotted_key_with_a_plus_is_a_list(render):
    args = {"compilation_config.custom_ops+": "+rms_norm,1", "compilation-config.mode": 3}

    config = render("vllm", NVIDIA, args=args).flags["--compilation-config"]

    assert json.loads(config) == {"custom_ops": ["+rms_norm", "1"], "mode": 3}


@pytest.mark.parametrize(
    ("settings", "is_left_over"),
    [
        ({"env": {"LD_LIBRARY_PATH": "/x:${LD_LIBRARY_PATH}"}}, True),
        ({"args": {"chat-template": "~/chat.jinja"}}, True),
        ({"env": {"HF_HOME": "$HOME/hub"}}, True),
        ({"env": {"PRICE": "$5, or ~/10 of $PRICES"}}, False),
    ],
)
def test_what_only_a_shell_would_expand_draws_a_warning(render, settings, is_left_over):
    assert ("no shell expands" in render("vllm", NVIDIA, **settings).warnings) == is_left_over


def test_a_port_that_two_flags_want_is_blamed_on_one_of_them(render):
    args = {"metrics-port": 8182, "cache-queue-port": 8182}

    assert render.refusal("fastdeploy", NVIDIA, args=args).startswith("args.cache-queue-port: ")


def test_a_quantization_in_the_models_name_is_sent_to_its_key(render):
    assert "quantization: Q4_K_M" in render.refusal("llamacpp", CPU, model="owner/repo:Q4_K_M")
