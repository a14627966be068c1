"""How models reach hosts, and what happens when that goes wrong."""

import random
import signal
import time
from contextlib import contextmanager

import pytest

from tests.lab import observe
from tests.support import lab
from tests.support.hub import serving_hub

pytestmark = pytest.mark.lab

MB = 10**6


def weights(seed, megabytes):
    return random.Random(seed).randbytes(MB) * megabytes


@contextmanager
def paused_in_mid_transfer(controller):
    # The agent's code comes first, and some bytes are still on their way.
    enough = lab.bytes_sent() + 4 * MB
    serving = controller.start(controller.playbook_argv("serve", "-y"))
    while lab.bytes_sent() < enough and serving.poll() is None:
        time.sleep(0.002)
    serving.send_signal(signal.SIGSTOP)
    try:
        yield serving
    finally:
        serving.send_signal(signal.SIGCONT)


def test_hosts_download_a_gated_model_themselves_and_resume_it(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    files = {"model.safetensors": weights(1, 3), "pytorch_model.bin": b"again", "a b.json": b"{}"}
    with serving_hub("owner/gated", files, lab.GATEWAY, token="hf_private") as hub:
        controller.env.update(HF_ENDPOINT=hub.url, HF_HOME=str(controller.folder / "hub"))
        controller.write(model=hub.repository)
        assert "needs HF_TOKEN" in controller.serve(status=1).output

        controller.env["HF_TOKEN"], hub.cut_after = hub.token, MB
        served = controller.serve("-vvv")

        starts = [(name, start) for visitor, name, start in hub.visits if visitor == host.address]
        assert starts == [("a b.json", 0), *(("model.safetensors", n * MB) for n in range(3))]
        assert len(hub.visits) == len(starts)
        assert controller.bytes_from(host.address)["internet"] == 3 * MB + 2
        assert hub.token not in served.output
        assert host.run(f"grep -rl {hub.token} /opt /var/log /tmp /run", check=False) == ""

        hub.files["model.safetensors"] = weights(2, 2)
        hub.damaged.add("model.safetensors")
        controller.write(model=f"{hub.repository}@{hub.commit}")
        assert "model.safetensors fails its hash" in controller.serve(status=1).output
        assert len(observe.starts(host)) == 1


def test_hosts_pass_a_model_on_and_one_that_cannot_be_reached_is_done_without(hosts, fleet_of):
    controller = fleet_of(hosts)
    (controller.folder / "model/weights.bin").write_bytes(weights(1, 20))
    controller.write()
    keys = [host.run("find /root /home -path '*.ssh*' -type f | xargs sha256sum") for host in hosts]

    def sources():
        received = [controller.bytes_from(host.address) for host in hosts]
        return [
            [one.get(source, 0) // MB for one in received] for source in ("controller", "hosts")
        ]

    controller.serve()
    assert list(map(sorted, sources())) == [[0, 0, 20], [0, 20, 20]]
    for host, before in zip(hosts, keys, strict=True):
        assert host.run("find /root /home -path '*.ssh*' -type f | xargs sha256sum") == before
        assert host.run("grep -rl 'PRIVATE KEY' /opt /tmp /dev/shm", check=False) == ""
        assert host.run("pgrep -fc '[i]nferfleet.agent.main|[/]proc/self/fd/'", check=False) == "0"

    first, second, third = hosts
    (model,) = observe.stored(first, "models")
    first.run(f"printf bad | dd conv=notrunc of=/opt/inferfleet/models/{model}/weights.bin")
    third.run(f"rm -r /opt/inferfleet/models/{model}")
    second.run(
        "nft 'table inet site { chain c { type filter hook input priority 0; "
        f"ip saddr {third.address} tcp dport != 22 drop; }}; }}'"
    )
    try:
        served = controller.serve()
    finally:
        second.run("nft delete table inet site")
    assert f"from {first.address}: weights.bin fails its hash" in served.output
    assert f"from {second.address}: cannot connect" in served.output
    assert sources() == [[0, 0, 20], [0, 0, 0]]


def test_a_bad_hash_a_cut_and_a_full_disk_leave_the_server_answering_and_resume(hosts, spend):
    host, controller = hosts[0], spend(hosts[:1])
    store, model = "/opt/inferfleet/models", controller.folder / "model"
    host.run(f"mkdir -p {store}; mount -t tmpfs -o size=30m,mode=755 none {store}")
    controller.write()
    controller.serve()
    pid = observe.unit(host, "MainPID")

    def fails_with(words, outcome):
        assert words in outcome.output
        assert observe.unit(host, "MainPID") == pid
        assert observe.answers(host, controller.port)

    for name, seed in (("a.bin", 1), ("b.bin", 2)):
        (model / name).write_bytes(weights(seed, 40))
    controller.inferfleet("bundle")
    for file in model.iterdir():
        file.unlink()
    model.rmdir()
    fails_with(f"{store} has 31 MB free, and needs 80 MB", controller.serve(status=1))

    host.run(f"mount -o remount,size=200m {store}")
    with paused_in_mid_transfer(controller) as serving:
        host.run(f"cat /dev/zero >{store}/filler", check=False)
    fails_with("MB more, and /opt/inferfleet/models has 0 MB free", controller.finish(serving, 1))
    host.run(f"rm {store}/filler")

    with paused_in_mid_transfer(controller) as serving:
        host.run("mv /home/ops/.ssh /home/ops/away; pkill -9 -u ops sshd")
    cut = controller.finish(serving, 1)
    fails_with("does not let us in again. The host keeps what it has: run again to resume", cut)
    host.run("mv /home/ops/away /home/ops/.ssh")

    held = int(host.run(f"cat {store}/.*.part/?.bin | wc -c"))
    assert held > MB
    (damaged,) = controller.folder.glob("fleet.bundle/files/*/b.bin")
    damaged.write_bytes(weights(3, 40))
    refused = controller.serve(status=1)
    fails_with("b.bin fails its hash", refused)
    assert f"It came from {damaged}" in refused.output
    assert controller.bytes_from(host.address)["controller"] == 80 * MB - held

    damaged.write_bytes(weights(2, 40))
    controller.serve()
    assert controller.bytes_from(host.address)["controller"] // MB == 40
    assert observe.unit(host, "MainPID") != pid
