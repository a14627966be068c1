"""Hosts of eight stand-in cards and of four, and a host that is added later."""

import pytest

from tests.lab import observe
from tests.support import accelerated, wheels
from tests.support.controller import json_lines

pytestmark = pytest.mark.lab


@pytest.fixture
def unequal(hosts, fleet_of):
    accelerated.dress(hosts[0], "nvidia", cards=8, failed=[5])
    accelerated.dress(hosts[1], "nvidia", cards=4)
    controller = fleet_of(hosts[:2])
    controller.group["accelerator"] = "nvidia"
    yield controller
    for host in hosts[:2]:
        accelerated.undress(host)


def running(host):
    """The note, the cards and the share of each engine, from the host's own process table."""
    found = []
    for line in host.run("pgrep -af '[e]ngine.py'").splitlines():
        pid, *argv = line.split()
        env = dict(
            one.partition("=")[::2] for one in host.run(f"cat /proc/{pid}/environ").split("\0")
        )
        note, share = (argv[argv.index(flag) + 1] for flag in ("--note", "--card-share"))
        found.append((env["CUDA_VISIBLE_DEVICES"], note, share))
    return sorted(found)


def test_one_service_fills_both_hosts_beside_two_that_share_a_card(unequal, hosts):
    def service(note, port, args=(), **settings):
        usual = unequal.service(port=port, args={"note": note, **dict(args)}, **settings)
        usual["rollout"]["max_slowdown"] = None
        return usual | {"command": [*usual["command"], "--card-share", "{card_share}"]}

    def write(note, **faults):
        unequal.write_services(
            llm=service(note, 8000, faults, replicas="fill"),
            small=service("small", 9000, card_share=0.25),
            other=service("other", 9100, card_share=0.5),
        )

    def assert_runs(note):
        sharing = [("0", "other", "0.5"), ("0", "small", "0.25")]
        for host, cards in zip(hosts, ("123467", "123"), strict=False):
            assert running(host) == [*sharing, *((card, note, "1") for card in cards)]

    write("old")
    assert "card 5 has run out of spare memory rows" in unequal.serve().output
    assert_runs("old")
    assert "cards: 7 healthy, 1 failed" in unequal.inferfleet("status").stdout

    write("new")
    unequal.serve()
    assert_runs("new")
    write("bad", garble=True, **{"only-on": hosts[1].name})
    assert "stopped at gate" in unequal.serve(status=1).output
    assert_runs("new")
    unequal.inferfleet("rollback", "-y")

    assert_runs("old")
    for host in hosts[:2]:
        assert len(json_lines(host.path("/opt/inferfleet/services/small/work/0/starts.log"))) == 1


def test_a_later_host_gets_the_old_model_and_runtime_from_its_neighbour(hosts, fleet_of):
    controller, (first, later) = fleet_of(hosts[:2]), hosts[:2]

    def serve(note, version, chosen):
        (controller.folder / "model/weights.bin").write_text(note)
        wheel = wheels.build_wheel(controller.folder / note, "helper", version)
        controller.group["hosts"] = [host.address for host in chosen]
        controller.write(args={"note": note}, runtime={"wheels": [f"./{note}/{wheel.name}"]})
        controller.serve()

    serve("old", "1.0", [first])
    serve("new", "2.0", [first])
    serve("new", "2.0", [first, later])

    done = controller.inferfleet("rollback", "-y")

    assert f"of llm from {first.address}" in done.output
    assert [start["argv"][-1] for start in observe.starts(later)] == ["new", "old"]
    ask = "python3 -c \"import importlib.metadata as m; print(m.version('helper'))\""
    assert later.run(f"PATH={observe.starts(later)[-1]['env']['PATH']} {ask}").strip() == "1.0"
    assert "old" in later.run("cat /opt/inferfleet/models/*/weights.bin")
    serve("old", "1.0", [first, later])
    assert len(observe.starts(later)) == 2
