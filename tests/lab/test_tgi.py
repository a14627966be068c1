"""TGI's recipes on hosts with stand-ins for the cards and the engine."""

import json

import pytest

from tests.lab import observe
from tests.support import accelerated
from tests.support.controller import steady_warnings
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab


def write_measurements(folder, ranks):
    (folder / "hqt").mkdir(exist_ok=True)
    config = {"mode": "QUANTIZE", "observer": "maxabs", "dump_stats_path": "./hqt/measure"}
    (folder / "hqt/quant.json").write_text(json.dumps(config))
    for rank in ranks:
        (folder / f"hqt/measure_hooks_maxabs_{rank}_8.npz").write_bytes(b"rank %d" % rank)


def test_the_mlperf_recipe_serves_token_ids_and_then_fp8(hosts, recipe):
    host, visitor = hosts[:2]
    controller, service = recipe("llama-70b-tgi-mlperf", [host], driver="1.14.0-9e8ecf8")
    controller.write_services(llm=service)

    served = controller.serve()

    assert "services.llm" not in served.output
    ports = observe.starts(host)[0]["internal_ports"]
    assert 29500 in ports
    assert observe.reachable(host, host, ports) == ports
    assert observe.reachable(visitor, host, ports) == []
    summary = controller.summary(host.address)
    assert summary["total_input_tokens"] == summary["total_output_tokens"] == 128 * 1024
    assert steady_warnings(summary) == []
    assert '"id": 3681' in controller.shell(served.curl_line)

    env = service["env"] | {"QUANT_CONFIG": "hqt/quant.json"}
    fp8 = {"quantization": "fp8", "files": ["hqt"], "env": env}
    workload = {"scenario": "server", "concurrency": 8, "output_tokens": 64}
    controller.write_services(llm=service | fp8 | {"workload": workload})
    write_measurements(controller.folder, ranks=[0, 1, 2, 3, 4, 6, 7])
    refused = controller.serve(status=1).output
    assert "hqt/measure_hooks_maxabs_5_8.npz is not among" in refused
    assert len(observe.starts(host)) == 1

    write_measurements(controller.folder, ranks=[5])
    controller.serve()
    scales = f"{observe.SERVICE}/work/0/hqt/measure_hooks_maxabs_MAXABS_HW_5_8.npz"
    assert host.run(f"cat {scales}") == "rank 5"
    assert observe.starts(host)[1]["env"]["PREFILL_BATCH_BUCKET_SIZE"] == "4"
    assert "start and verify" not in controller.serve().output


def serve_tgi_3(hosts, recipe, name, tgi, **settings):
    """Two replicas serve text, with their key out of sight and their rendezvous closed."""
    host, visitor = hosts[:2]
    controller, service = recipe(name, [host], tgi=tgi)
    controller.env["LLM_KEY"] = "sesame-1234"
    controller.write_services(llm=service | {"api_key": {"env": "LLM_KEY"}} | settings)

    served = controller.serve()

    in_sight = host.run("ps -ww -eo args; journalctl")
    assert "text-generation-router" in in_sight
    assert "sesame" not in in_sight
    assert observe.starts(host)[0]["env"]["API_KEY"] == "sesame-1234"
    ports = [p for i in range(2) for p in observe.starts(host, i)[0]["internal_ports"]]
    assert len(set(ports)) == 4
    assert observe.reachable(host, host, ports) == ports
    assert observe.reachable(visitor, host, ports) == []
    summary = controller.summary(host.address)
    assert summary["failed"] == 0
    assert summary["answers"][0]["answers"][0].startswith(" Paris")
    return controller, served


def test_tgi_3_serves_on_nvidia(hosts, recipe):
    controller, _ = serve_tgi_3(hosts, recipe, "llama-70b-tgi-nvidia", "3.3.6-dev0")

    # The stand-in for nvidia-smi always throttles its second card.
    assert steady_warnings(controller.summary(hosts[0].address)) == ["card 1 was throttled"]


def test_tgi_3_is_held_to_its_gaudi_cards_at_each_start(hosts, recipe):
    host, own = hosts[0], [[0, 1, 2, 3], [4, 5, 6, 7]]
    workload = {"input_tokens": 64, "output_tokens": 8, "concurrency": 2, "requests": 2}

    def taken():
        return [sorted(observe.starts(host, replica)[-1]["cards"]) for replica in (0, 1)]

    def start_by_hand():
        for replica in (0, 1):
            host.run(f"systemctl start inferfleet-llm@{replica}")
            ask = f"curl -s 127.0.0.1:{8080 + replica}/info"
            wait_until(lambda ask=ask: host.run(ask, check=False))

    controller, served = serve_tgi_3(
        hosts, recipe, "llama-70b-tgi-gaudi", "3.3.5-dev0", replicas=2, workload=workload
    )
    assert "made for driver 1.21, and may fail on 1.22.0" in served.output
    assert steady_warnings(controller.summary(host.address)) == []
    assert taken() == own

    host.run("systemctl stop 'inferfleet-llm@*'")
    accelerated.deal_indexes(host, [6, 7, 4, 2, 3, 5, 0, 1])
    start_by_hand()
    assert taken() == own

    # As an earlier inferfleet has left them.
    host.run(
        "systemctl stop 'inferfleet-llm@*'; rm -r /run/systemd/system.control/inferfleet-* "
        "/etc/systemd/system/inferfleet-llm@.service.d/*cards*; systemctl daemon-reload"
    )
    start_by_hand()
    assert taken() == [[2, 4, 6, 7], [0, 1, 3, 5]]
    release = observe.link(host, "current")

    mended = controller.serve()

    assert "(replica 0 was given cards 0,1,2,3 and has taken cards 2,4,6,7;" in mended.output
    assert (taken(), observe.link(host, "current")) == (own, release)
