"""Each file under a host's root folder is emptied, truncated and deleted in turn."""

import os
import random
from itertools import product

import pytest

from inferfleet.probe.layout import Layout
from inferfleet.probe.service.damage import item_damage
from inferfleet.steps.install.artifacts import SUPERVISOR, supervisord_artifact
from tests.lab import observe
from tests.support import lab
from tests.support.controller import Controller
from tests.support.damage import COMMANDS, HARMS, deliver, harm, host
from tests.support.wheels import engine_wheel

__all__ = ["host"]

SEED = os.environ.get("DAMAGE_SEED", "20261229")
CASES = list(product(HARMS, ("up", "down")))


FOLDERS = [".", "services", "services/llm", "models", "tools"]
FOLDERS += [f"services/llm/{name}" for name in ("releases", "proofs", "checkpoints", "supervisord")]


def choose(host):
    """Of supervisord's own files, only two: the last test goes through them all."""
    files = [path for path in host.paths() if path.is_symlink() or path.is_file()]
    library = [path for path in files if "supervisor" in path.relative_to(host.root).parts]
    left_out = random.Random(SEED).sample(library, len(library) - 2)
    return [path for path in files if path not in left_out]


@pytest.mark.parametrize(("how", "engine"), CASES)
def test_no_damaged_file_gives_a_false_success_and_serve_repairs_each(host, subtests, how, engine):
    for number, path in enumerate(choose(host)):
        # Over the six cases, each file meets every command.
        chance = random.Random(f"{SEED} {number}")
        command = chance.sample([*COMMANDS, "serve"], len(CASES))[CASES.index((how, engine))]
        with subtests.test(f"{path.relative_to(host.root)}, then {command}"):
            host.suffer(path, how, engine == "up", command, share=chance.random())


@pytest.mark.parametrize("command", COMMANDS)
def test_nor_does_a_folder_that_is_deleted_under_a_running_engine(host, subtests, command):
    for name in FOLDERS:
        with subtests.test(name):
            host.suffer(host.root / name, "delete", True, command)


@pytest.mark.parametrize("how", HARMS)
def test_each_file_of_supervisord_is_named_and_alone_is_sent_again(tmp_path, how):
    layout, artifact = Layout(tmp_path), supervisord_artifact()
    files = {name: path.read_bytes() for name, path in artifact.locate([]).items()}
    folder = layout.stored("tools", SUPERVISOR)
    deliver(layout, "tools", SUPERVISOR, files)
    for name in (name for name in files if files[name] or how == "delete"):
        harm(folder / name, how)

        assert name in item_damage(folder)
        # Another file of the same content is linked instead.
        assert deliver(layout, "tools", SUPERVISOR, files) in ([name], [])
        assert (item_damage(folder), (folder / name).read_bytes()) == (None, files[name])


def test_a_runtime_is_built_again_from_the_wheels_on_the_host(local):
    wheel = engine_wheel(local.folder / "dist")
    local.write(command=["engine", "--port", "{port}"], files=None, runtime={"wheels": ["dist"]})
    local.serve()
    (module,) = local.root.glob("runtimes/*/lib/*/site-packages/my_engine/server.py")
    whole = module.read_bytes()

    harm(module, "truncate")
    assert "my_engine/server.py has " in local.inferfleet("status", status=3).output
    assert "repair runtime" in local.serve().output
    assert (module.read_bytes(), len(local.starts())) == (whole, 2)
    assert local.bytes_from("@local").get("controller", 0) == 0

    local.pyinfra("stop", "-y")
    module.write_bytes(b"#" * len(whole))
    harm(next(local.root.glob(f"packages/*/{wheel.name}")), "empty")
    assert "my_engine/server.py fails its hash" in local.serve(status=1).output
    local.serve()
    assert local.bytes_from("@local")["controller"] == wheel.stat().st_size
    local.inferfleet("status")


@pytest.mark.lab
def test_under_systemd_and_behind_a_gateway(all_hosts, tmp_path, subtests):
    host, door = all_hosts[:2]
    ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
    controller = Controller(tmp_path, [host.address], ssh)
    controller.env["LLM_KEY"] = "sesame"
    controller.write(api_key={"env": "LLM_KEY"}, gateway={"host": door.address, "port": 8080})
    ask = "curl -sf -H 'Authorization: Bearer sesame' 127.0.0.1:8080/v1/models"
    cases = [
        (host, "truncate -s0 services/llm/state.json services/llm/current/release.json"),
        (host, "truncate -s3 models/*/weights.bin services/llm/masking.py"),
        (host, "cd /; rm -r /opt/inferfleet"),
        (door, "truncate -s9 gateways/llm/gateway.json"),
        (door, "truncate -s-3 gateways/llm/keys.map"),
        (door, "rm gateways/llm/haproxy.cfg"),
    ]
    controller.serve()
    for where, command in cases:
        with subtests.test(command):
            where.run(f"cd /opt/inferfleet; {command}")

            status = controller.start(controller.playbook_argv("status", "-y"))
            assert "Traceback" not in "".join(status.communicate())
            assert status.returncode in (1, 3)
            controller.serve()
            controller.inferfleet("status")
            assert door.run(ask)

    host.run("rm -r /opt/inferfleet/services")
    controller.pyinfra("remove", "-y")
    assert [observe.traces(one) for one in (host, door)] == ["", ""]
