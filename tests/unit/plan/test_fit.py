import json
import re

import pytest

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES, Installed, Placement
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.plan.software.models import Model, Selection
from inferfleet.plan.software.runtimes import plan_environment
from inferfleet.plan.software.shapes import read_shape
from inferfleet.plan.validate.fit import check_fit
from tests.support import models
from tests.support.models import ERNIE_21B, ERNIE_300B, LLAMA_8B, LLAMA_70B
from tests.support.rendering import GAUDI, NVIDIA


def shape(model):
    return read_shape(json.dumps(model[0]), {"model.safetensors": int(model[1])})


def fit(engine, model, kind="nvidia", cards=8, gib=80, driver=None, **settings):
    """The warnings, or the refusal."""
    service = Service(group="g", engine=engine, model="/m", **settings)
    hardware = Hardware(kind, cards=cards, driver=driver, memory=gib << 30)
    own = tuple(range(service.tensor_parallel or cards))
    needs = ENGINES[engine].launch(service, Placement("/m", 8000, hardware, own)).needs
    files = Selection(("config.json", "model.safetensors"))
    try:
        warnings = check_fit(service, needs, hardware, Model("m", files, shape=shape(model)))
    except SettingError as error:
        return f"refused: {error}"
    return " ".join(f"warned: {text}" for _, text in warnings)


@pytest.mark.parametrize(("engine", "accelerator"), [("fastdeploy", GAUDI), ("vllm", NVIDIA)])
@pytest.mark.parametrize(
    "model", ["baidu/ERNIE-4.5-21B-A3B-PT", "/m/ERNIE-4.5-21B-A3B-Paddle", "./ours"]
)
def test_ernie_21b_on_eight_cards_is_refused_without_a_host(
    render, tmp_path, engine, accelerator, model
):
    models.write_model(tmp_path / "ours", (ERNIE_21B[0], 1))

    assert render.refusal(engine, accelerator, model=model, tensor_parallel=8) == (
        "tensor_parallel: the model's 20 heads and 4 KV heads cannot be split over 8 cards. "
        "Set tensor_parallel to 1, 2 or 4."
    )


@pytest.mark.parametrize(
    ("config", "shards", "kv_bytes"),
    [
        (LLAMA_70B[0], 1, 327_680),
        (LLAMA_70B[0], 8, 40_960),
        (LLAMA_70B[0], 16, 40_960),
        ({"text_config": ERNIE_21B[0]}, 1, 57_344),
        (models.config(32, 4, 48, 2048, 40960, head_dim=128), 1, 98_304),
        (models.config(128, 128, 61, 7168, 1, kv_lora_rank=512, qk_rope_head_dim=64), 8, 70_272),
    ],
)
def test_the_kv_cache_of_a_token_on_one_card(config, shards, kv_bytes):
    assert 2 * shape((config, 1)).kv_numbers(shards) == kv_bytes


def test_weights_are_counted_once_and_as_they_load():
    sizes = {"a.safetensors": 6, "b.safetensors": 4, "consolidated.safetensors": 10}
    sizes |= {"mtp/c.safetensors": 1, "pytorch_model.bin": 10}

    assert read_shape(json.dumps(LLAMA_8B[0]), sizes).weights == 10
    assert read_shape(json.dumps(LLAMA_8B[0] | {"torch_dtype": "float32"}), sizes).weights == 5
    assert read_shape(json.dumps(LLAMA_8B[0]), {"a.safetensors": None}).weights is None
    assert read_shape(None, sizes) is read_shape("{}", sizes) is None
    with pytest.raises(SettingError, match="is damaged"):
        read_shape("{", sizes)


@pytest.mark.parametrize(
    ("engine", "model", "settings", "verdict"),
    [
        ("vllm", LLAMA_70B, {}, ""),
        ("vllm", LLAMA_70B, {"tensor_parallel": 1}, "refused: .*128.5 GiB.* Set it to 2, 4 or 8."),
        ("vllm", LLAMA_70B, {"tensor_parallel": 1, "quantization": "fp8"}, ""),
        ("vllm", LLAMA_70B, {"tensor_parallel": 1, "args": {"cpu-offload-gb": 80}}, ""),
        (
            "vllm",
            ERNIE_300B,
            {"gib": 40},
            "refused: .*hosts_per_replica to 2, or use quantization or a smaller model.",
        ),
        ("vllm", LLAMA_8B, {"cards": 1, "gib": 24}, "warned: the longest request has 131,072.*"),
        ("vllm", LLAMA_8B, {"cards": 1, "gib": 24, "args": {"max-model-len": "8K"}}, ""),
        ("vllm", LLAMA_70B, {"args": {"max-model-len": 8192}}, "refused: .*max-model-len to 4096."),
        ("vllm", LLAMA_70B, {"workload": {"input_tokens": 4096}}, "refused: .*model takes 4096.*"),
        (
            "vllm",
            LLAMA_70B,
            {"tensor_parallel": 2, "workload": {"input_tokens": 2000, "concurrency": 256}},
            "warned: .*requests will wait. Set concurrency to 43 or less.",
        ),
        ("vllm", (models.config(32, 2, 8, 512, 4096), 1), {}, ""),
        ("tgi", (models.config(32, 2, 8, 512, 4096), 1), {}, "refused: .*default.* to 1 or 2."),
        ("fastdeploy", ERNIE_21B, {"kind": "gaudi", "gib": 96, "tensor_parallel": 1}, ""),
        ("fastdeploy", ERNIE_300B, {"kind": "gaudi", "gib": 96}, ""),
        (
            "fastdeploy",
            ERNIE_300B,
            {"kind": "gaudi", "gib": 96, "workload": {"input_tokens": 16000}},
            r"refused: its KV cache takes 2,198,912 tokens.* Set concurrency to \d+ or less.*",
        ),
        (
            "fastdeploy",
            ERNIE_300B,
            {"gib": 141, "args": {"speculative-config": {"method": "mtp"}}},
            "refused: the model has no folder mtp.*",
        ),
        ("vllm", LLAMA_70B, {"driver": "575.51.03"}, "refused: .*needs driver 580 or newer.*"),
        ("vllm", LLAMA_70B, {"driver": "580.95.05"}, "warned: .*made for driver 595.*"),
        ("vllm", LLAMA_70B, {"driver": "610.43.02"}, ""),
        ("vllm", LLAMA_70B, {"driver": "575.51", "runtime": {"version": "0.30.0+cu129"}}, ""),
        ("vllm", LLAMA_70B, {"kind": "gaudi", "driver": "1.24.1-52a555d"}, ""),
        ("vllm", LLAMA_70B, {"kind": "gaudi", "driver": "1.25.0-1"}, "warned: .*driver 1.24,.*"),
    ],
)
def test_what_cannot_work_is_refused_and_what_may_not_is_warned_of(
    engine, model, settings, verdict
):
    outcome = fit(engine, model, **settings)

    assert re.fullmatch(verdict, outcome), outcome


@pytest.mark.parametrize(
    ("engine", "output", "stated", "outcome"),
    [
        ("vllm", "0.30.0\n/site\n", None, Installed("0.30.0", "/site")),
        ("vllm", "0.10.2\n", "0.10", Installed("0.10.2")),
        ("vllm", "0.1.dev9+g1\n", "0.30.0", Installed("0.30.0")),
        ("vllm", "0.30.0\n", "0.29.0", "the host has vllm 0.30.0"),
        ("fastdeploy", "2.4.0.dev0\n", "2.4.0", Installed("2.4.0.dev0")),
        ("tgi", "text-generation-launcher 3.3.6-dev0\n", "3.3.7", Installed("3.3.7")),
        ("tgi", "text-generation-launcher 3.3.6-dev0\n", None, Installed("3.3.6")),
        ("tgi", "text-generation-launcher 3.3.6-dev0\n", "1.2.1", "the host has tgi 3.3.6"),
    ],
)
def test_the_version_on_the_host_is_held_against_the_fleet_file(engine, output, stated, outcome):
    service = Service(group="g", engine=engine, model="/m", runtime={"version": stated})
    reply = {"status": 0, "output": output}

    if isinstance(outcome, str):
        with pytest.raises(SettingError, match=outcome):
            plan_environment(service, ENGINES[engine], {}, reply)
    else:
        assert plan_environment(service, ENGINES[engine], {}, reply).installed == outcome


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        ({"args": {"offload-group-size": 2, "offload-num-in-group": 1}}, True),
        ({"args": {"offload-group-size": 8}}, False),
        ({"args": {"cpu-offload-gb": 60.5}}, True),
        ({"args": {"cpu-offload-gb": 10}}, False),
        ({"args": {"load-format": "bitsandbytes"}}, True),
        ({"args": {"quantization-config": {"linear": "fp8_per_block"}}}, True),
        ({"kind": "gaudi", "env": {"QUANT_CONFIG": "/q.json"}}, True),
        ({"kind": "gaudi"}, False),
    ],
)
def test_weights_that_are_offloaded_or_quantized_take_less_of_the_card(settings, fits):
    outcome = fit("vllm", LLAMA_70B, cards=1, **settings)

    assert outcome.startswith("refused: the weights take") is not fits


@pytest.mark.parametrize(
    "layers",
    [
        {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 8},
        {"layer_types": [*["sliding_attention"] * 3, "full_attention"] * 8},
        {"hybrid_override_pattern": "ME-*" * 8},
        {"full_attention_interval": 4},
    ],
)
def test_only_the_layers_that_keep_a_whole_context_are_counted(layers):
    hybrid = (LLAMA_8B[0] | layers, LLAMA_8B[1])

    assert 4 * shape(hybrid).kv_numbers(1) == shape(LLAMA_8B).kv_numbers(1)
    assert fit("vllm", hybrid, cards=1, gib=24) == ""


def test_the_weights_are_those_that_the_engine_would_read():
    config, sizes = json.dumps(LLAMA_8B[0]), {"new.safetensors": 6, "old.safetensors": 7}
    index = {"model.safetensors.index.json": ["new.safetensors"]}

    assert read_shape(config, sizes, index).loaded_weights == 6
    assert read_shape(config, {"consolidated.safetensors": 9}).loaded_weights == 9


def test_a_model_that_takes_parts_from_other_repositories_is_warned_of():
    parts = {"auto_map": {"AutoModel": "a/code--model.M"}, "audio_model_id": "b/tower"}

    assert "downloads a/code and b/tower" in fit("vllm", (LLAMA_8B[0] | parts, 1))


def test_the_key_that_a_refusal_names_makes_it_a_warning(render):
    settings = {"model": "/m/Llama-2-70b-hf", "args": {"max-model-len": 8192}}

    assert render.refusal("vllm", NVIDIA, **settings).endswith("set allow_unfit: true.")
    warnings = render("vllm", NVIDIA, allow_unfit=True, **settings).warnings
    assert "8192 tokens is more than the model takes" in warnings
