"""How a replica is laid over hosts, and what each rank is started with."""

import json
from dataclasses import replace

import pytest
import yaml

from inferfleet.cli.validation import load_offline
from inferfleet.engines.base import Rank
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.schema.hosts import form_replicas
from inferfleet.plan.release.preview import on_host
from inferfleet.plan.rollout.waves import connected
from inferfleet.probe.host import fabric
from inferfleet.probe.layout import Layout
from tests.support.rendering import CPU, GAUDI, NVIDIA, flags_of

FOUR_CARDS = NVIDIA | {"count": 4}
ADDRESSES = ("10.0.0.1", "10.0.0.2")


@pytest.fixture
def load(tmp_path):
    """Returns each host's spec, and the warnings."""

    def load(accelerator=NVIDIA, hosts="ab", group=(), **settings):
        service = {"group": "pool", "engine": "vllm", "model": "/models/m", "hosts_per_replica": 2}
        pool = {"hosts": list(hosts), "accelerator": accelerator, **dict(group)}
        fleet = {"groups": {"pool": pool}, "services": {"llm": service | settings}}
        (tmp_path / "fleet.yaml").write_text(yaml.dump(fleet, sort_keys=False))
        file, specs, warnings = load_offline(str(tmp_path / "fleet.yaml"))
        own = [on_host(file, specs["llm"], host) for host in file.fleet.hosts_of("llm")]
        return own, "\n".join(warnings)

    return load


def placed(spec, **facts):
    return replace(spec, rank=Rank(spec.rank.index, ("a", "b"), ADDRESSES, "bond0", **facts))


def flags(spec):
    return flags_of(spec.usual_launches[0].argv)


@pytest.mark.parametrize(
    ("hosts", "out", "replicas"),
    [
        ("abcde", "", ["ab", "cd"]),
        ("abcde", "a", ["eb", "cd"]),
        ("abcde", "be", ["ab", "cd"]),
        ("abcde", "abd", ["ab", "ce"]),
    ],
)
def test_hosts_pair_in_order_and_a_spare_mends_what_it_can(hosts, out, replicas):
    assert list(map("".join, form_replicas(hosts, 2, out))) == replicas


def test_links_join_through_others_and_keep_the_order():
    assert connected({1: [], 2: [9], 3: [1], 4: [9], 5: []}) == [[1, 3], [2, 4], [5]]


@pytest.mark.parametrize(
    ("accelerator", "hosts", "settings", "cards", "tensor", "pipeline"),
    [
        (NVIDIA, 2, {}, 8, 8, 2),
        (NVIDIA, 3, {}, 8, 8, 3),
        (NVIDIA, 2, {"tensor_parallel": 16}, 8, 16, None),
        (NVIDIA, 4, {"tensor_parallel": 16}, 8, 16, 2),
        (NVIDIA, 2, {"tensor_parallel": 4}, 4, 4, 2),
        (NVIDIA, 2, {"pipeline_parallel": 1}, 8, 16, None),
        (NVIDIA, 2, {"pipeline_parallel": 4}, 8, 4, 4),
        (NVIDIA, 1, {"args": {"pp": 2}}, 8, 4, 2),
        (NVIDIA, 2, {"args": {"dp": 2}}, 8, 8, None),
        (NVIDIA, 2, {"args": {"dp": 16, "ep": True}}, 8, 1, None),
        (NVIDIA, 4, {"args": {"dp": 2}}, 8, 8, 2),
        (NVIDIA, 2, {"cards": [0, 1]}, 2, 2, 2),
        (NVIDIA, 1, {"pipeline_parallel": 2}, 8, 4, 2),
        (FOUR_CARDS, 2, {"tensor_parallel": 8}, 4, 8, None),
        (CPU, 2, {}, 0, 1, 2),
        (CPU, 3, {"tensor_parallel": 3}, 0, 3, None),
        (CPU, 2, {"args": {"dp": 2}}, 0, 1, None),
    ],
)
def test_a_layer_is_split_within_a_host_unless_the_sizes_say_otherwise(
    load, accelerator, hosts, settings, cards, tensor, pipeline
):
    (head, *_), _ = load(accelerator, "abcd"[:hosts], hosts_per_replica=hosts, **settings)

    sizes = [flags(head).get(f"--{kind}-parallel-size") for kind in ("tensor", "pipeline")]
    assert sizes == [str(tensor), pipeline and str(pipeline)]
    assert sum(map(len, head.cards)) == cards


def test_each_rank_of_vllm_gets_its_place_and_all_share_one_release(load):
    specs, _ = load(hosts="abcd", args={"api-server-count": 2}, gateway="lb")
    head, worker = placed(specs[0]), placed(specs[1], rdma=("mlx5_0:1", "mlx5_1:1"))

    names = ("--nnodes", "--node-rank", "--master-addr", "--headless", "--api-server-count")
    assert [flags(head).get(name) for name in names] == ["2", "0", "10.0.0.1", None, "2"]
    assert [flags(worker).get(name) for name in names] == ["2", "1", "10.0.0.1", True, None]
    assert worker.manifest()["internal_ports"] == [int(flags(head)["--master-port"])]
    assert worker.usual_launches[0].env.items() >= {
        ("VLLM_HOST_IP", "10.0.0.2"),
        ("GLOO_SOCKET_IFNAME", "bond0"),
        ("NCCL_SOCKET_IFNAME", "=bond0"),
        ("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:1"),
    }
    assert ["gateway" in one.manifest() for one in (head, worker)] == [True, False]
    assert len({one.release(Layout()).id for one in (*specs, head, worker)}) == 1
    other = load(hosts="abcd", args={"api-server-count": 2}, gateway="lb", pipeline_parallel=1)
    assert other[0][0].release(Layout()).id != head.release(Layout()).id


def test_an_image_gets_the_rdma_devices_only_across_hosts(load):
    runtime = {"image": "example.com/vllm:1", "version": "0.30.0"}
    specs = (load(runtime=runtime, hosts_per_replica=hosts)[0][0] for hosts in (1, 2))

    scripts = [spec.release(Layout()).files["container.sh"].content for spec in specs]

    assert [b"/dev/infiniband/*" in script for script in scripts] == [False, True]


def test_gaudi_is_experimental_and_gets_hccl_its_interface(load):
    (head, _), warnings = load(GAUDI)

    assert "across Gaudi hosts is experimental" in warnings
    assert placed(head).usual_launches[0].env["HCCL_SOCKET_IFNAME"] == "bond0"


def test_fastdeploy_runs_one_command_on_every_host(load):
    specs, warnings = load(engine="fastdeploy")
    head, worker = map(placed, specs)

    assert flags(head) == flags(worker)
    assert flags(head).items() >= {
        ("--ips", "10.0.0.1,10.0.0.2"),
        ("--tensor-parallel-size", "16"),
        ("--no-enable-prefix-caching", True),
        ("--disable-custom-all-reduce", True),
    }
    assert json.loads(flags(head)["--graph-optimization-config"]) == {"use_cudagraph": False}
    assert "use 2.4" not in warnings
    assert "use 2.4" in load(engine="fastdeploy", runtime={"version": "2.5.0"})[1]
    with pytest.raises(SettingError, match=r"which is 127\.0\.1\.1\. Give that name the address"):
        flags(placed(specs[1], named_address="127.0.1.1"))


def test_a_command_is_told_its_rank_only_where_the_key_is_set(load):
    command = ["run", "{rank}/{hosts}", "--master={head}"]
    (_, worker), _ = load(engine="command", command=command)
    assert placed(worker).usual_launches[0].argv == ("run", "1/2", "--master=10.0.0.1")

    (alone, _), _ = load(engine="command", command=command, hosts_per_replica=1)
    assert alone.usual_launches[0].argv == ("run", "0/1", "--master=127.0.0.1")

    (as_ever, _), warnings = load(engine="command", command=command, hosts_per_replica=None)
    assert as_ever.usual_launches[0].argv == tuple(command)
    assert 'Write "{head}", and set hosts_per_replica.' in warnings


def test_fit_counts_every_host_and_names_the_key(load, tmp_path):
    (tmp_path / "model").mkdir()
    config = {"num_attention_heads": 64, "num_hidden_layers": 4, "hidden_size": 4096}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with (tmp_path / "model/model.safetensors").open("wb") as file:
        file.truncate(900 << 30)

    def validate(hosts):
        fleet = yaml.safe_load((tmp_path / "fleet.yaml").read_text())
        fleet["services"]["llm"] |= {"model": "./model", "hosts_per_replica": hosts}
        (tmp_path / "fleet.yaml").write_text(yaml.dump(fleet))
        return load_offline(str(tmp_path / "fleet.yaml"), hashes=False)

    load()
    with pytest.raises(Failure, match="Set hosts_per_replica to 2"):
        validate(1)
    assert validate(2)[1]["llm"].usual_launches[0].needs.stages == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hosts_per_replica": 3}, "hosts_per_replica: the service has 2 hosts."),
        ({"hosts_per_replica": 0}, "hosts_per_replica: "),
        ({"hosts": ["a", "@local"]}, "other hosts cannot reach @local"),
        ({"replicas": 2}, "replicas: with hosts_per_replica"),
        ({"batch": {"prompts": 1}}, "batch: this is for a replica on one host"),
        ({"bind": "10.0.0.1"}, "bind: a replica's hosts cannot all have this address"),
        ({"group": {"network": "10.0.0.1"}}, 'network: "10.0.0.1" is not an IPv4 network'),
        ({"engine": "tgi"}, "tgi cannot do this. Use command, fastdeploy, sglang or vllm."),
        ({"engine": "fastdeploy", "pipeline_parallel": 2}, "pipeline_parallel: fastdeploy cannot"),
        ({"engine": "fastdeploy", "accelerator": FOUR_CARDS}, "FastDeploy takes 8 cards on each"),
        ({"engine": "fastdeploy", "args": {"ips": "a,b"}}, "and set hosts_per_replica."),
        ({"engine": "command", "command": ["run"]}, "each host must know its part"),
        ({"args": {"node-rank": 0}}, "args.node-rank: inferfleet sets this for each host."),
        ({"args": {"headless": True}}, "and set hosts_per_replica."),
        ({"args": {"distributed-executor-backend": "ray"}}, "across hosts, vLLM runs on mp"),
        ({"args": {"pp": 2}}, "set the service's pipeline_parallel in place of this flag"),
        ({"args": {"dp": 3}}, "cannot lay 3 copies over 2 hosts"),
        ({"runtime": {"version": "0.10.2"}}, "without Ray from 0.11.1 on"),
        ({"tensor_parallel": 3, "pipeline_parallel": 1}, "3 cards cannot be spread evenly"),
        (
            {"tensor_parallel": 32},
            "16 cards on each host, but a host has 8. With hosts_per_replica: 4",
        ),
        ({"accelerator": CPU, "tensor_parallel": 4}, "on the CPU a host runs one worker"),
        ({"accelerator": CPU, "args": {"enforce-eager": True}}, "dies at its first request"),
    ],
)
def test_what_cannot_span_hosts_is_refused(load, settings, message):
    with pytest.raises(Failure, match=r"fleet\.yaml:\d+") as caught:
        load(**settings)

    assert message in str(caught.value)


def test_active_rdma_ports_are_of_one_kind(tmp_path, monkeypatch):
    """As the kernel's drivers/infiniband/core/sysfs.c writes them."""
    monkeypatch.setattr(fabric, "RDMA_DEVICES", tmp_path)

    def add(device, state, layer):
        (port := tmp_path / device / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text(f"{layer}\n")

    add("mlx5_0", "4: ACTIVE", "Ethernet")
    add("mlx5_1", "1: DOWN", "InfiniBand")
    assert fabric.active_rdma_ports() == ["mlx5_0:1"]
    add("mlx5_2", "4: ACTIVE", "InfiniBand")
    assert fabric.active_rdma_ports() == ["mlx5_2:1"]
