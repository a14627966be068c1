"""What one host has compiled reaches the others, as files that their engines own."""

import pytest

from tests.lab import observe
from tests.support.controller import json_lines

pytestmark = pytest.mark.lab


def compiled_by(host):
    """For each start, the host whose compiled files it has used."""
    return json_lines(host.path(f"{observe.SERVICE}/work/0/compiled.log"))


def test_later_waves_and_a_new_host_start_from_the_canarys_cache(hosts, fleet_of):
    controller, names = fleet_of(hosts), [host.name for host in hosts]

    def write(weights, count):
        (controller.folder / "model/weights.bin").write_text(weights)
        controller.group["hosts"] = [host.address for host in hosts[:count]]
        controller.write(args={"compiles": 0}, rollout={"max_slowdown": None, "ready_timeout": 60})

    write("old", 2)
    controller.serve()
    write("new", 2)
    controller.serve()
    assert controller.bytes_from(hosts[1].address)["hosts"] > 10_000
    write("new", 3)
    controller.serve()

    assert list(map(compiled_by, hosts)) == [[names[0]] * 2, [names[1], names[0]], [names[0]]]
    for host in hosts:
        assert not host.run("find /opt/inferfleet/caches -mindepth 1 ! -user inferfleet")
        assert observe.stored(host, "packages") == []

    # As a power cut may leave it.
    hosts[2].run("truncate --size 0 /opt/inferfleet/caches/*/inductor/fxgraph/model")
    restarted = controller.inferfleet("restart", "-y", "--limit", hosts[2].address)
    assert "its compile cache broke the start, and was dropped" in restarted.output
    assert compiled_by(hosts[2]) == [names[0], names[2]]

    write("newer", 3)
    controller.serve()
    assert len(observe.stored(hosts[0], "caches")) == 2
