import json

import pytest

from tests.support.rendering import GAUDI, NVIDIA

FP8 = {"quantization": "fp8", "files": ["hqt"], "env": {"QUANT_CONFIG": "./hqt/q.json"}}
IDS = {"SKIP_TOKENIZER_IN_TGI": "true"}


@pytest.mark.parametrize(
    ("version", "bucket", "padding", "attention"),
    [
        ("3.1.1", "128", "32", "default"),
        ("3.2.2", None, "32", "default"),
        ("3.3.7", None, None, "paged"),
    ],
)
def test_each_3x_on_gaudi_gets_only_what_it_reads(render, version, bucket, padding, attention):
    rendered = render("tgi", GAUDI, version)

    names = ("BATCH_BUCKET_SIZE", "PAD_SEQUENCE_TO_MULTIPLE_OF", "ATTENTION")
    assert tuple(map(rendered.env.get, names)) == (bucket, padding, attention)
    assert (rendered.flags["--max-batch-size"], rendered.flags["--usage-stats"]) == ("128", "off")
    assert not {"--max-input-length", "--max-batch-total-tokens"} & set(rendered.flags)
    assert ("--master-port" in rendered.flags) == (attention == "paged")


def test_the_budgets_follow_lengths_that_the_user_overrides(render):
    args = {"max-input-tokens": 3000, "max-total-tokens": 4096}

    rendered = render("tgi", GAUDI, "1.2.1", args=args, workload={"concurrency": 2})

    names = ("--max-input-length", "--max-batch-prefill-tokens", "--max-batch-total-tokens")
    assert [rendered.flags[name] for name in names] == ["3000", "6000", "8192"]
    assert rendered.env["MAX_TOTAL_TOKENS"] == "4096"


def test_on_nvidia_it_sizes_itself_and_one_card_is_not_sharded(render):
    assert render("tgi", NVIDIA, replicas=8, quantization="awq").launches[1].argv == (
        *("text-generation-launcher", "--model-id", "/models/m", "--hostname", "127.0.0.1"),
        *("--port", "8001", "--num-shard", "1"),
        *("--shard-uds-path", "/tmp/text-generation-server-8001"),
        *("--max-concurrent-requests", "1024", "--quantize", "awq", "--usage-stats", "off"),
        *("--prometheus-port", "20003"),
    )


@pytest.mark.parametrize(
    ("accelerator", "version", "settings", "message"),
    [
        (NVIDIA, "2.0.4", {}, "not supported on NVIDIA"),
        (GAUDI, "3.3", {}, "Write all three"),
        (GAUDI, "2.0.6", {"env": {"MAX_INPUT_LENGTH": 1024}}, "write max-input-length under args"),
        (GAUDI, "2.0.6", {"env": {"MAX_TOTAL_TOKENS": 4096}}, "write max-total-tokens under args"),
        (
            NVIDIA,
            None,
            {
                "workload": {"input_tokens": 32, "output_tokens": 16},
                "checks": {"prompt": "a", "contains": "b"},
            },
            "checks[0].max_tokens: TGI is set to give 46 at most",
        ),
        (GAUDI, "3.0.0", {}, "not supported on Gaudi"),
        (GAUDI, "1.2.1", {"replicas": 2}, "for DeepSpeed. Run one to a host."),
        (GAUDI, "1.2.1", {"quantization": "fp8"}, "FP8 needs measurements"),
        (GAUDI, "3.3.7", {"env": {"QUANT_CONFIG": "q"}}, "TGI 3.3.7 ignores it"),
        (GAUDI, "3.3.7", {"env": IDS}, "only the Gaudi fork takes token ids"),
        (GAUDI, "2.0.6", {"api_key": {"env": "KEY"}}, "has no keys"),
        (GAUDI, "1.2.1", {"env": IDS, "checks": {"prompt": "Hi", "contains": "1"}}, "token ids"),
        (GAUDI, "1.2.1", {"args": {"max-total-tokens": 1024}}, "Make it 1025 or more"),
        (GAUDI, "1.2.1", {"args": {"max-batch-prefill-tokens": 9}}, "Make it 1024 or more"),
        (GAUDI, "1.2.1", {"args": {"max-total-tokens": 1030}}, "is set to give 6 at most"),
        (GAUDI, "1.2.1", {"env": {"PAD_SEQUENCE_TO_MULTIPLE_OF": 2048}}, "the longest input"),
        (GAUDI, "1.2.1", {"args": {"usage-stats": "off"}}, "it came in 3.0.0"),
        (NVIDIA, None, {"args": {"sharded": True}}, "set the service's tensor_parallel"),
        (NVIDIA, None, {"quantization": "awq", "args": {"dtype": "float16"}}, "Keep one"),
        (NVIDIA, None, {"task": "embed"}, "task: tgi cannot do this. Use command, fastdeploy,"),
    ],
)
def test_what_its_launcher_would_die_of_is_refused(render, accelerator, version, settings, message):
    assert message in render.refusal("tgi", accelerator, version, **settings)


def test_false_does_not_turn_usage_reports_on(render):
    assert render("tgi", NVIDIA, args={"usage-stats": False}).flags["--usage-stats"] == "off"


def test_a_variable_of_the_fork_draws_a_warning_where_it_is_ignored(render):
    assert "ignores it" in render("tgi", GAUDI, "3.3.7", env={"BATCH_BUCKET_SIZE": 8}).warnings


@pytest.mark.parametrize(
    ("config", "ranks", "cards", "message"),
    [
        ({}, range(8), 8, None),
        ({"scale_method": "unit_scale"}, [], 8, None),
        ({}, range(7), 8, "1 of 8 ranks have no measurements: hqt/m_hooks_maxabs_7_8.npz"),
        ({}, range(4), 4, "Set tensor_parallel to 4, for which they were taken"),
        ({"mode": "MEASURE"}, range(8), 8, "To serve, it needs QUANTIZE"),
    ],
)
def test_fp8_needs_a_measurement_for_every_rank(render, tmp_path, config, ranks, cards, message):
    (tmp_path / "hqt").mkdir()
    (tmp_path / "hqt/q.json").write_text(json.dumps({"dump_stats_path": "./hqt/m", **config}))
    for rank in ranks:
        (tmp_path / f"hqt/m_hooks_maxabs_{rank}_{cards}.npz").touch()

    if message:
        assert message in render.refusal("tgi", GAUDI, "2.0.6", **FP8)
    else:
        assert render("tgi", GAUDI, "2.0.6", **FP8).warnings == ""
