"""Power cuts and full disks under supervisord, where an engine's log shares the disk."""

import random
import signal
import time

import pytest

from tests.support import faults
from tests.support.disks import Disk, freeze, send
from tests.support.pool import can_connect

# In ever smaller pieces, to the last block. Never on any disk but the test's own.
FILL = """for size in 64M 4M 256K 4K; do
    while mountpoint -q "$(dirname "$FILLER")" &&
        fallocate -o "$(stat -c %s "$FILLER" || echo 0)" -l $size "$FILLER"; do :; done
done 2>/dev/null"""
ENGINE = 'python3 engine.py --port "$0" "$@"'


@pytest.fixture
def disk(local):
    with Disk(local.folder / "disk.img", local.root.parent) as made:
        yield made
        # While it is still mounted, as an engine may be filling it.
        send(freeze(local.processes), signal.SIGKILL)


def write(local, disk, note, script=f"exec {ENGINE}", **args):
    command = ["sh", "-c", script, "{port}", "--bind={bind}"]
    local.write(command=command, args={"note": note, **args}, env={"FILLER": str(disk.filler)})


def serve(local, disk, *arguments):
    write(local, disk, *arguments)
    local.serve()
    return local.link("current")


def cut_power(local, disk):
    """The controller is on the same machine, and goes too."""
    running = freeze(local.processes)
    disk.lose_unwritten()
    send(running, signal.SIGKILL)


# A host that is alone has no gateway to admit it, and never passes a release that is undone.
PHASES = [p for p in (*faults.FORWARD, *faults.BACKWARD) if p not in ("admit", "readmit")]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("fault", faults.DISK_FAULTS)
def test_one_rerun_ends_on_a_proved_release(local, disk, fault, phase):
    old, is_bad = serve(local, disk, "old"), phase in faults.BACKWARD
    write(local, disk, "new", garble=is_bad)
    first = local.start(local.playbook_argv("serve", "-y", "-vvv"))
    faults.read_until_phase(first, "@local", phase)
    time.sleep(random.Random(f"{faults.SEED} {fault} {phase}").random() / 20)

    if fault == "full disk":
        disk.fill()
    else:
        cut_power(local, disk)

    output = "".join(first.communicate(timeout=300))
    assert "STUCK" not in output
    assert "Traceback" not in output
    if fault == "full disk":
        assert can_connect("127.0.0.1", local.port), output
        disk.make_room()
    local.serve(status=int(is_bad))
    assert (local.link("current") == old) == is_bad
    assert not (local.home / "checkpoints/open").exists()
    write(local, disk, "old" if is_bad else "new", garble=False)
    local.inferfleet("status")


def test_a_power_cut_does_not_undo_a_rollout_that_has_succeeded(local, disk):
    serve(local, disk, "one")
    two = serve(local, disk, "two")

    cut_power(local, disk)

    assert all(path.stat().st_size for path in local.home.glob("proofs/*/requests-0.jsonl"))
    write(local, disk, "three", garble=True)
    local.serve(status=1)
    assert local.link("current") == two


def test_a_host_is_put_back_when_the_old_engine_fills_the_disk_as_it_stops(local, disk):
    old = serve(local, disk, "old", f"trap '{FILL}; exit' TERM; {ENGINE} & wait")
    write(local, disk, "new", garble=True)

    failed = local.serve(status=1)

    assert disk.filler.stat().st_size > 50e6
    assert f"llm is back on release {old}, and has been verified" in failed.output


def test_a_host_is_put_back_when_the_new_engine_keeps_the_disk_full(local, disk):
    old = serve(local, disk, "old")
    write(local, disk, "new", f"while :; do {FILL}; sleep 0.05; done & sleep 1; {ENGINE}")

    failed = local.serve(status=1)

    assert "Make room there" in failed.output
    assert f"llm is back on release {old}, and has been verified" in failed.output


def test_rollback_works_on_a_full_disk(local, disk):
    old = serve(local, disk, "old")
    serve(local, disk, "new")
    disk.fill()

    local.pyinfra("rollback", "-y")

    assert local.link("current") == old


def test_no_engine_is_stopped_without_room_to_go_back(local, disk):
    serve(local, disk, "old")
    (local.root / "reserve").unlink()
    disk.fill()

    refused = local.pyinfra("restart", "-y", status=1)

    assert f"the disk of {local.root} is too full for a revert" in refused.output
    assert len(local.starts()) == 1
