import json
import re

import pytest

from inferfleet.engines import ENGINES
from inferfleet.errors import Failure
from inferfleet.probe.layout import Layout
from tests.support.models import LLAMA_8B, write_model
from tests.support.rendering import CPU, GAUDI, NVIDIA


def test_it_spans_every_card_and_leaves_the_memory_to_a_release_that_sizes_it(render):
    assert render("vllm", NVIDIA, "0.35.0", model="owner/name").launches[0].argv == (
        *("vllm", "serve", "/opt/inferfleet/models/name-ID", "--host", "127.0.0.1"),
        *("--port", "8000", "--served-model-name", "owner/name", "--tensor-parallel-size", "8"),
        *("--max-num-seqs", "256", "--kv-cache-dtype", "auto", "--shutdown-timeout", "60"),
    )
    assert render("vllm", NVIDIA, "0.33.0").flags["--gpu-memory-utilization"] == "0.92"


@pytest.mark.parametrize(
    ("version", "flag", "value"),
    [
        ("0.6.4", "--task", "embedding"),
        ("0.10.0", "--task", "embed"),
        ("0.10.1", "--runner", "pooling"),
        ("0.35.0", "--runner", "pooling"),
    ],
)
def test_embedding_is_asked_for_in_each_releases_way(render, version, flag, value):
    flags = render("vllm", NVIDIA, version, task="embed", args={"max-model-len": 512}).flags

    assert flags[flag] == value
    assert (flags["--tensor-parallel-size"], flags["--max-model-len"]) == ("8", "512")


@pytest.mark.parametrize(
    ("version", "args", "words"),
    [
        ("0.6.6", {"enable-chunked-prefill": False}, "--enable-chunked-prefill false"),
        ("0.30.0", {"enable-chunked-prefill": False}, "--no-enable-chunked-prefill"),
        ("0.30.0", {"no_enable_prefix_caching": True}, "--no-enable-prefix-caching"),
        ("0.30.0", {"disable-log-requests": True}, "--no-enable-log-requests"),
        ("0.30.0", {"disable-log-requests": False}, "--enable-log-requests"),
        ("0.6.6", {"enable-log-requests": False}, "--disable-log-requests"),
        ("0.30.0", {"cuda-graph-sizes": [1, 2]}, "--cudagraph-capture-sizes 1 2"),
        ("0.30.0", {"allowed-origins": ["a", "b"]}, '--allowed-origins ["a","b"]'),
        ("0.8.4", {"limit-mm-per-prompt": {"image": 2, "video": 0}}, "image=2,video=0"),
        ("0.30.0", {"-sc": {"method": "mtp"}}, '--speculative-config {"method":"mtp"}'),
        ("0.30.0", {"O": 2}, "--optimization-level 2"),
        ("0.30.0", {"middleware": ["a", "b"]}, "--middleware a --middleware b"),
        ("0.30.0", {"speculative-config": {"method": "mtp"}}, '{"method":"mtp"}'),
    ],
)
def test_a_flag_is_spelt_for_the_release(render, version, args, words):
    assert " ".join(render("vllm", CPU, version, args=args).launches[0].argv).endswith(words)


@pytest.mark.parametrize(
    ("version", "args", "message"),
    [
        ("0.30.0", {"swap-space": 4}, "args.swap-space: gone since vLLM 0.18.0. Remove it"),
        ("0.99.0", {"swap-space": 4}, "gone since vLLM 0.18.0"),
        ("0.9.2", {"speculative-model": "x"}, "Write speculative-config: {model: ...}"),
        ("0.6.6", {"runner": "pooling"}, "it came in 0.10.1"),
        ("0.30.0", {"max_model_lenn": 9}, 'Did you mean "max-model-len"?'),
        ("0.30.0", {"max-model-l": 9}, 'Did you mean "max-model-len"?'),
        ("0.30.0", {"-tp": 2}, "set the service's tensor_parallel"),
        ("0.30.0", {"hf-token": "x"}, "Pass it under env, as a secret"),
        ("0.30.0", {"enforce-eager": "yes"}, "this is a switch"),
        ("0.30.0", {"dtype": True}, "takes a value"),
        ("0.30.0", {"compilation-config.": 3}, "write compilation-config: {key: value}"),
        ("0.30.0", {"-zz": "{}"}, "Write the flag's long name"),
        ("0.30.0", {"cc": {"mode": 0}, "cc.mode": 3}, "--compilation-config.mode is given twice"),
        ("0.30.0", {"compilation-confg.mode": 3}, 'Did you mean "compilation-config"?'),
        ("0.30.0", {"served-model-name": "a"}, "set the service's served_name"),
        ("0.30.0", {"pp": 16}, "args: this service requires 16 cards"),
        ("0.30.0", {"gpu-memory-utilization": 92, "pp": 2}, "expected a share"),
        ("0.30.0", {"max-num-batched-tokens": 128}, "at least max-num-seqs, which is 256"),
        ("0.30.0", {"enable-lora": True, "no-enable-lora": True}, "given twice"),
        ("0.5.0", {}, "runtime.version: vLLM 0.5.0 is not supported"),
        ("latest", {}, "runtime.version: vLLM latest is not supported"),
    ],
)
def test_a_flag_that_would_fail_later_is_refused(render, version, args, message):
    assert message in render.refusal("vllm", NVIDIA, version, args=args)


def test_dotted_flags_become_one_mapping_with_jsons_types(render):
    args = {
        "compilation-config": {"pass_config": {"fuse_norm": True}},
        "compilation_config.pass_config.fuse_act": False,
        "-cc.cudagraph_mode": "FULL",
        "--compilation-config.compile_sizes": [1, 8],
        "limit-mm-per-prompt.image": 0,
    }

    flags = render("vllm", NVIDIA, args=args).flags

    assert flags["--limit-mm-per-prompt"] == '{"image":0}'
    assert json.loads(flags["--compilation-config"]) == {
        "pass_config": {"fuse_norm": True, "fuse_act": False},
        "cudagraph_mode": "FULL",
        "compile_sizes": [1, 8],
    }


def test_a_model_may_have_several_names(render):
    args = {"served-model-name": ["chat", "gpt-4"]}

    assert render("vllm", CPU, model="a/b", args=args).flags["--served-model-name"] == "chat gpt-4"
    assert "served_name" in render.refusal("vllm", CPU, served_name="chat", args=args)


@pytest.mark.parametrize(
    ("accelerator", "version", "args", "address"),
    [
        (NVIDIA, "0.26.0", {"distributed-executor-backend": "ray"}, None),
        (NVIDIA, "0.35.0", {"dp": 2, "data-parallel-backend": "ray"}, None),
        (GAUDI, "0.6.6", {}, None),
        (GAUDI, "0.6.6", {"distributed-executor-backend": "mp"}, "127.0.0.1"),
        (GAUDI, "0.26.0", {}, "127.0.0.1"),
    ],
)
def test_under_ray_it_keeps_the_hosts_own_address(render, accelerator, version, args, address):
    assert render("vllm", accelerator, version, args=args).env.get("VLLM_HOST_IP") == address


def test_awq_on_gaudi_gets_the_plug_ins_name(render):
    assert render("vllm", GAUDI, quantization="awq").flags["--quantization"] == "awq_hpu"
    assert render("vllm", NVIDIA, quantization="awq").flags["--quantization"] == "awq"


def test_the_memory_shares_other_name_replaces_the_default(render):
    args = {"device-memory-utilization": 0.5}

    assert render("vllm", NVIDIA, "0.33.0", args=args).flags["--gpu-memory-utilization"] == "0.5"
    assert "VLLM_CPU_KVCACHE_SPACE" not in render("vllm", CPU, args=args).env


def test_a_batch_cannot_be_data_parallel(render):
    assert "Use replicas" in render("vllm", NVIDIA, args={"dp": 2}, batch={"prompts": 1}).warnings


def test_a_refusal_names_the_line_of_the_flag_as_it_was_spelt(render):
    text = "groups: {g: {hosts: a}}\nservices:\n  llm:\n    group: g\n    engine: vllm\n"
    text += "    model: /m\n    args:\n      seed: 1\n      swap_space: 4\n"

    with pytest.raises(Failure, match=r"fleet\.yaml:9: services\.llm\.args\.swap_space: gone"):
        render.fleet(text)


@pytest.mark.parametrize("version", ["0.99.0", "0.9.0+gaudi", "0.30.1.dev5"])
def test_a_build_that_was_not_read_gets_unknown_flags_with_a_warning(render, version):
    rendered = render("vllm", CPU, version, args={"brand-new": 1})

    assert rendered.flags["--brand-new"] == "1"
    assert "args.brand-new: not known in vLLM" in rendered.warnings


def test_on_gaudi_the_warm_up_follows_the_workload_and_its_cache_is_kept(render):
    workload = {"input_tokens": 2048, "output_tokens": 512, "concurrency": 64}
    rendered = render("vllm", GAUDI, replicas=2, workload=workload)

    assert (rendered.flags["--max-model-len"], rendered.flags["--max-num-seqs"]) == ("3072", "64")
    assert "--gpu-memory-utilization" not in rendered.flags
    assert rendered.launches[1].env["HABANA_VISIBLE_MODULES"] == "4,5,6,7"
    assert rendered.env["PT_HPU_RECIPE_CACHE_CONFIG"].endswith("/,False,20480")


def test_measured_fp8_on_gaudi_is_called_inc(render):
    flags = render("vllm", GAUDI, quantization="fp8", env={"QUANT_CONFIG": "/q.json"}).flags

    assert (flags["--quantization"], flags["--kv-cache-dtype"]) == ("inc", "fp8_inc")


def test_on_the_cpu_its_cache_is_bounded_unless_the_user_bounds_it(render):
    assert render("vllm", CPU).env["VLLM_CPU_KVCACHE_SPACE"] == "4"
    bounded = render("vllm", CPU, args={"kv-cache-memory-bytes": "1G"})
    assert "VLLM_CPU_KVCACHE_SPACE" not in bounded.env
    older = render("vllm", CPU, "0.19.0", args={"kv-cache-memory-bytes": "1G"})
    assert older.env["VLLM_CPU_KVCACHE_SPACE"] == "4"


def test_a_derived_length_stays_within_the_model_and_bf16_is_no_quantization(render):
    model, workload = "/m/Llama-2-70b-hf", {"input_tokens": 3500, "output_tokens": 500}

    flags = render("vllm", GAUDI, model=model, workload=workload, quantization="bf16").flags

    assert (flags["--max-model-len"], flags["--dtype"]) == ("4096", "bfloat16")
    assert "--quantization" not in flags


def test_a_healthy_start_suggests_no_cause():
    healthy = "Free memory on device (79/80 GiB) on startup. Desired GPU memory utilization is 0.9"

    assert not any(re.search(pattern, healthy) for pattern in ENGINES["vllm"].failures)


def test_a_pipeline_takes_more_cards_than_its_tensor_parallelism(render):
    rendered = render("vllm", NVIDIA, replicas=2, args={"pp": 2})

    assert rendered.flags["--tensor-parallel-size"] == "2"
    assert rendered.launches[1].env["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"


def test_a_public_bind_names_the_routes_that_a_key_leaves_open(render, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")

    assert "/invocations" in render("vllm", CPU, bind="::", api_key={"env": "KEY"}).warnings
    assert render("vllm", CPU).warnings == ""


@pytest.mark.parametrize(
    ("version", "words"),
    [("0.22.0", "--optimization-level 3"), ("0.8.5", '--compilation-config {"level":3}')],
)
@pytest.mark.parametrize("flag", ["-O3", "O3"])
def test_an_optimization_level_may_be_written_as_one_word(render, version, flag, words):
    assert " ".join(render("vllm", CPU, version, args={flag: True}).launches[0].argv).endswith(
        words
    )


@pytest.mark.parametrize("flag", ["omni", "swap-space", "-zz"])
def test_the_key_that_a_refusal_names_lets_the_flag_through(render, flag):
    refusal = render.refusal("vllm", CPU, args={flag: True})
    rendered = render("vllm", CPU, args={flag: True}, allow_unknown_flags=True)

    assert refusal.endswith("set allow_unknown_flags: true.")
    assert "Did you mean" not in refusal
    assert rendered.launches[0].argv[-1].lstrip("-") == flag.lstrip("-")
    assert "It is passed on as it is." in rendered.warnings


@pytest.mark.parametrize(
    ("flag", "advice"), [("api-k", "api_key"), ("tensor-parallel", "tensor_p")]
)
def test_the_start_of_a_reserved_flag_is_not_let_through(render, flag, advice):
    refusal = render.refusal("vllm", NVIDIA, args={flag: 2}, allow_unknown_flags=True)

    assert f"set the service's {advice}" in refusal


def test_a_launch_across_hosts_by_hand_is_refused(render):
    assert "set hosts_per_replica" in render.refusal("vllm", NVIDIA, args={"nnodes": 2})
    assert render("vllm", NVIDIA, args={"nnodes": 1}).flags["--nnodes"] == "1"


def test_with_a_certificate_it_is_asked_over_tls(render):
    args = {"ssl-certfile": "/etc/c.pem", "ssl-keyfile": "/etc/k.pem"}

    assert render("vllm", CPU, args=args).spec.manifest()["tls"] is True
    assert "Add ssl-certfile" in render.refusal("vllm", CPU, args={"ssl-keyfile": "/k"})
    assert "no client cert" in render.refusal("vllm", CPU, args=args | {"ssl-cert-reqs": 2})


@pytest.mark.parametrize(
    ("version", "flag", "value"), [("0.9.2", "--task", "score"), ("0.30.0", "--runner", "pooling")]
)
def test_a_reranker_is_asked_for_in_each_releases_way(render, version, flag, value):
    rendered = render("vllm", CPU, version, task="score")

    assert (rendered.flags[flag], rendered.launches[0].dialect) == (value, {"api": "rerank"})


@pytest.mark.parametrize("files", [[], ["conf/c.yaml"]])
def test_a_config_file_gives_the_launch_that_its_flags_would(render, tmp_path, files):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/c.yaml").write_text(
        "model: other/model\nport: 9000\ntensor_parallel_size: 2\nmax-model-len: 4096\nseed: 1\n"
        "enforce-eager: yes\nmiddleware: []\ncompilation-config: {pass_config: {fuse: no}}\n"
    )
    args = {"seed": 2, "max-model-len": 4096, "enforce-eager": True}
    args |= {"compilation-config": {"pass_config": {"fuse": False}}}
    config = {"config": "c.yaml" if files else "conf/c.yaml", "seed": 2}

    through_file = render("vllm", NVIDIA, args=config, files=files).launches

    assert through_file == render("vllm", NVIDIA, args=args, port=9000, tensor_parallel=2).launches


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nmax_model_lenn: 9\n", r"c\.yaml:2: max_model_lenn: .*Did you mean"),
        ("\nport: eighty\n", r"c\.yaml:2: port: expected a whole number"),
        ("api-key: sesame\n", r"c\.yaml:1: api-key: set the service's api_key in place of \S+$"),
        ("- seed\n", r"c\.yaml:1: expected a mapping"),
        (None, r"fleet\.yaml:\d+: services\.llm\.args\.config: \S+ is not a file"),
    ],
)
def test_a_fault_in_a_config_file_is_shown_at_its_own_line(render, tmp_path, text, message):
    if text:
        (tmp_path / "c.yaml").write_text(text)

    with pytest.raises(Failure, match=message):
        render("vllm", NVIDIA, args={"config": "c.yaml"})


def test_a_config_file_on_the_hosts_is_passed_on_with_a_warning(render):
    rendered = render("vllm", CPU, args={"config": "/etc/c.yaml"})

    assert rendered.flags["--config"] == "/etc/c.yaml"
    assert "a file on the hosts is not checked" in rendered.warnings


def test_on_gaudi_a_checkpoint_in_fp8_keeps_its_own_method(render, tmp_path):
    config = LLAMA_8B[0] | {"quantization_config": {"quant_method": "fp8"}}
    write_model(tmp_path / "m", (config, 1))

    rendered = render("vllm", GAUDI, model="./m", quantization="fp8", env={"QUANT_CONFIG": "/q"})

    assert "--quantization" not in rendered.flags


@pytest.mark.parametrize(
    ("tag", "env", "outcome"),
    [
        ("v0.22.0-cu129", {}, "made for driver 575"),
        ("v0.22.0-cuda12.8", {}, ""),
        ("v0.22.0", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, "made for driver 580"),
        ("v0.22.0", {}, "needs driver 580"),
        ("v0.15.1-cu130", {}, "needs driver 580"),
    ],
)
def test_an_images_tag_tells_its_cuda_release(render, tag, env, outcome):
    cards = NVIDIA | {"driver": "570.86.15"}
    settings = {"runtime": {"image": f"vllm/vllm-openai:{tag}"}, "env": env}

    if outcome.startswith("needs"):
        assert outcome in render.refusal("vllm", cards, **settings)
    else:
        warnings = render("vllm", cards, **settings).warnings
        assert (outcome in warnings, bool(warnings)) == (True, bool(outcome))


def test_an_image_runs_as_root_only_when_told_to(render):
    def script(**more):
        spec = render("vllm", CPU, runtime={"image": "a/vllm:v0.22.0", **more}).spec
        return spec.release(Layout()).files["container.sh"].content

    assert b"--user=" in script()
    assert b"--user=" not in script(root=True)


def test_a_card_on_the_hosts_own_memory_is_not_left_to_the_usual_share(render):
    gb10, args = {"kind": "nvidia", "model": "gb10", "count": 1}, {"gpu-memory-utilization": 0.8}

    assert "Set this to 0.8 or less" in render("vllm", gb10).warnings
    assert "own memory" not in render("vllm", gb10, args=args).warnings
