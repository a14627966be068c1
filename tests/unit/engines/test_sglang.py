import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from inferfleet.engines import ENGINES
from inferfleet.engines.base import Rank, Toolchain
from inferfleet.errors import Failure
from inferfleet.plan.workloads.batches import BatchSpec
from inferfleet.probe.layout import Layout
from inferfleet.probe.llm.embeddings import Score
from inferfleet.probe.loadgen.metrics import read_page
from tests.support.rendering import CPU, NVIDIA, flags_of


def across_two_hosts(render, accelerator=NVIDIA, **settings):
    service = {"group": "pool", "engine": "sglang", "model": "/m", "hosts_per_replica": 2}
    pool = {"hosts": ["a", "b"], "accelerator": accelerator}
    return render.fleet({"groups": {"pool": pool}, "services": {"llm": service | settings}})


def test_it_spans_every_card_and_sizes_itself(render):
    (launch,) = render("sglang", NVIDIA, model="owner/name").launches

    assert launch.argv == (
        *("sglang", "serve", "/opt/inferfleet/models/name-ID", "--host", "127.0.0.1"),
        *("--port", "8000", "--served-model-name", "owner/name", "--tp-size", "8"),
        "--enable-metrics",
    )
    assert (launch.env["SGLANG_HOST_IP"], launch.internal_ports) == ("127.0.0.1", {})
    assert (launch.needs.driver_floor, launch.needs.compiles) == ("580", "always")


def test_on_the_cpu_it_leaves_the_host_memory_unless_defaults_are_off(render):
    usual, bare = render("sglang", CPU), render("sglang", CPU, defaults=False)

    assert (usual.flags["--max-total-tokens"], usual.env["SGLANG_USE_CPU_ENGINE"]) == ("32768", "1")
    assert set(usual.flags) - set(bare.flags) == {"--max-total-tokens", "--sleep-on-idle"}
    assert bare.flags["--device"] == "cpu"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "embed"}, "--is-embedding --disable-radix-cache --chunked-prefill-size -1"),
        ({"task": "rerank", "defaults": False}, "--is-embedding --disable-radix-cache"),
        ({"quantization": "fp8"}, "--quantization fp8"),
        ({"quantization": "bf16"}, "--dtype bfloat16"),
        ({"card_share": 0.4}, "--mem-fraction-static 0.4"),
        ({"pipeline_parallel": 2}, "--tp-size 4 --pp-size 2"),
        ({"args": {"dp": 2}}, "--tp-size 4 --enable-metrics --dp-size 2"),
        ({"args": {"ep": 8}}, "--tp-size 8 --enable-metrics --ep-size 8"),
        ({"args": {"attn-dp-size": 8}}, "--tp-size 8 --enable-metrics --attn-dp-size 8"),
        ({"version": "0.5.21", "args": {"dp": 8, "enable-dp-attention": True}}, "--tp-size 8"),
        ({"args": {"cuda-graph-bs": [1, 2]}}, "--cuda-graph-bs-decode 1 2"),
        ({"args": {"sidecar-args": ["a", "b"]}}, '--sidecar-args ["a","b"]'),
    ],
)
def test_a_setting_becomes_flags(render, settings, words):
    assert words in " ".join(render("sglang", NVIDIA, **settings).launches[0].argv)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"args": {"tp": 2}}, "set the service's tensor_parallel"),
        ({"args": {"pp-size": 2}}, "set the service's pipeline_parallel"),
        ({"args": {"api-key": "x"}}, "set the service's api_key"),
        ({"args": {"admin-api-key": "x"}}, "Pass it under env, as a secret"),
        ({"args": {"nccl-init-addr": "a:1"}}, "set hosts_per_replica"),
        ({"args": {"enable-dp-attention": True}}, "gone since SGLang 1.0.1. Write attn-dp-size"),
        ({"args": {"context-len": 9}}, 'Did you mean "context-length"?'),
        ({"args": {"attn-dp-size": 3}}, "3 attention groups cannot share 8 cards"),
        ({"args": {"attn-dp-size": 2, "dp": 2}}, "no copies of a model beside attention groups"),
        ({"args": {"context-length": "1Ki"}, "workload": {"input_tokens": 1024}}, "is 1024"),
        ({"args": {"ssl-keyfile": "/k"}}, "TLS takes both"),
        ({"version": "0.5.21", "args": {"attn-dp-size": 2}}, "it came in 0.5.22"),
        ({"version": "0.5.21", "api_key": {"env": "KEY"}}, "shows its key in its log"),
        ({"version": "0.5.18"}, "Name 0.5.19 or newer"),
    ],
)
def test_what_cannot_work_is_refused(render, settings, message):
    assert message in render.refusal("sglang", NVIDIA, **settings)


def test_the_key_reaches_its_parser_and_not_its_command_line(render, tmp_path):
    (tmp_path / "sglang/cli").mkdir(parents=True)
    (tmp_path / "sglang/cli/main.py").write_text(
        "import json, sys\ndef main(): print(json.dumps([sys.argv[-1], sys.orig_argv]))"
    )
    _, *words = render("sglang", CPU, api_key={"env": "KEY"}).launches[0].argv
    env = os.environ | {ENGINES["sglang"].key_variable: "-s3cret"}

    output = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=env)

    last, command = json.loads(output)
    assert (last, command[1:]) == ("--api-key=-s3cret", words)
    assert "s3cret" not in str(words)


def test_its_health_route_runs_no_model(render):
    old, new = (render("sglang", CPU, version) for version in ("0.5.19", "0.5.20"))

    assert [one.spec.manifest()["health_route"] for one in (old, new)] == ["/health", "/ready"]
    assert old.env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] == "0"


def test_a_cache_of_a_set_size_takes_the_place_of_a_cards_share(render):
    shared = render("sglang", NVIDIA, card_share=0.4)
    sized = render("sglang", NVIDIA, card_share=0.4, args={"max-total-tokens": "64k"})

    assert "Set max-total-tokens" in shared.warnings
    assert "max-total-tokens" not in sized.warnings
    assert "--mem-fraction-static" not in sized.flags


def test_a_host_without_nvcc_is_warned_of(render):
    spec = render("sglang", NVIDIA).spec

    for nvcc in (True, False):
        (launch,) = replace(spec, toolchain=Toolchain(nvcc=nvcc)).usual_launches
        assert ("no nvcc" in str(launch.warnings)) != nvcc


def test_the_attention_groups_of_neighbours_share_no_port(render):
    launches = render("sglang", NVIDIA, replicas=4, args={"attn-dp-size": 2}).launches

    ports = [port for launch in launches for port in launch.internal_ports.values()]
    assert len(set(ports)) == 4 * 8
    assert [port - ports[0] for port in ports[:8]] == [0, 1, 2, 3, 4, 5, 6, 13]
    assert flags_of(launches[0].argv)["--dist-init-addr"] == f"127.0.0.1:{ports[0]}"


def test_ranks_differ_only_in_their_number_and_their_own_address(render):
    spec = across_two_hosts(render).spec
    ranks = [Rank(n, ("a", "b"), ("10.0.0.1", "10.0.0.2"), "eth1") for n in (0, 1)]

    head, worker = (replace(spec, rank=rank).usual_launches[0] for rank in ranks)

    assert " ".join(head.argv).endswith(
        "--tp-size 8 --pp-size 2 --enable-metrics --dist-init-addr 10.0.0.1:14170 "
        "--nnodes 2 --node-rank 0"
    )
    assert worker.argv == (*head.argv[:-1], "1")
    assert worker.env == head.env | {"SGLANG_HOST_IP": "10.0.0.2"}
    assert (head.internal_ports, head.needs.stages) == ({"--dist-init-addr": 14170}, 2)


def test_across_hosts_only_attention_is_data_parallel(render):
    flags = across_two_hosts(render, tensor_parallel=16, args={"attn-dp-size": 16}).flags

    assert (flags["--tp-size"], "--pp-size" in flags) == ("16", False)
    with pytest.raises(Failure, match="no copies of a model across hosts"):
        across_two_hosts(render, args={"dp-size": 2})


def test_across_cpu_hosts_it_wants_its_cores_named(render):
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0-3"}

    assert "NUMA node" in across_two_hosts(render, CPU).warnings
    assert "NUMA node" not in across_two_hosts(render, CPU, env=cores).warnings


def test_a_config_file_fills_in_the_services_keys(render):
    (render.folder / "c.yaml").write_text("model-path: /x\ntp-size: 2\npp-size: 2\npage-size: 64")

    flags = render("sglang", NVIDIA, args={"config": "c.yaml"}).flags

    assert [flags[f"--{name}-size"] for name in ("tp", "pp", "page")] == ["2", "2", "64"]


def test_a_batch_has_the_servers_stages_and_no_key(render):
    settings = {"pipeline_parallel": 2, "api_key": {"env": "KEY"}, "batch": {"prompts": 1}}

    (launch,) = BatchSpec.of(render("sglang", NVIDIA, **settings).spec).launches(Layout())

    assert launch.argv[2:4] == ("--model", "/models/m")
    assert "--tp-size 4 --pp-size 2" in " ".join(launch.argv)


def test_a_request_is_counted_once_however_many_stages_hold_it():
    page = "\n".join(
        f'sglang:num_running_reqs{{dp_rank="{group}",pp_rank="{stage}",tp_rank="{group}"}} {count}'
        for group, count in enumerate((3, 4))
        for stage in (0, 1)
    )

    assert read_page(page) == {"running": 7}


def test_a_rerankers_bare_list_is_read():
    reply = Score()
    reply.feed(b'[{"score": 2.5, "index": 0, "meta_info": {"prompt_tokens": 9}}]', 0)

    assert (reply.close(200, 0), reply.text, reply.input_tokens) == (None, "2.5", 9)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ValueError: Loaded weights leave no GPU memory for the KV cache under", "no room"),
        ("AttributeError: 'PPMissingLayer' object has no attribute 'quant_method'", "tied"),
        ("AssertionError: SGLANG_CPU_OMP_THREADS_BIND is not set, in this case", "NUMA nodes"),
        ("RuntimeError: Gloo connectFullMesh failed with", "do not reach each other"),
    ],
)
def test_a_failed_start_is_explained(line, cause):
    failures = ENGINES["sglang"].failures

    assert cause in next(text for pattern, text in failures.items() if re.search(pattern, line))
