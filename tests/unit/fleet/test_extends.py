"""A fleet file that extends another, and a lock that goes from one to the other."""

import pytest

from inferfleet.cli.acceptance.secrets import secrets_of
from inferfleet.cli.lock.promotion import promote_lock
from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure
from inferfleet.fleet import load_fleet
from inferfleet.fleet.lock import DriverPin, Lock, load_lock

BASE = """\
name: base
groups:
  pool:
    hosts: [a, b]
    ssh: {user: ops, port: 2222}
    accelerator: {kind: nvidia, driver: "580"}
services:
  llm:
    group: pool
    engine: vllm
    model: /models/m
    api_key: {env: KEY}
    args: {max_model_len: 4096, seed: 1, hf-overrides: {a: 1}}
    rollout: {wave: 2}
  side: {group: pool, engine: vllm, model: /models/s, port: 9000}
"""


@pytest.fixture
def write(tmp_path):
    def make(text, name="own.yaml", base=BASE):
        (tmp_path / "base.yaml").write_text(base)
        (tmp_path / name).write_text(f"extends: base.yaml\n{text}")
        return tmp_path / name

    return make


def refusal(path):
    with pytest.raises(Failure) as caught:
        load_offline(str(path))
    return str(caught.value).replace(f"{path.parent}/", "")


def test_mappings_are_merged_and_all_else_is_replaced(write):
    fleet = load_fleet(
        write("""\
groups: {pool: {hosts: [c], ssh: {port: 22}}}
services:
  side: null
  llm:
    api_key: {file: key}
    args: {--max-model-len: 8192, hf-overrides: {b: 2}}
    rollout: {max_slowdown: null}
""")
    ).fleet

    (llm,), pool = fleet.services.values(), fleet.groups["pool"]
    assert (fleet.name, pool.hosts, pool.ssh.user, pool.ssh.port) == (None, ["c"], "ops", 22)
    assert [*llm.args.items()] == [
        ("--max-model-len", "8192"),
        ("--seed", "1"),
        ("--hf-overrides", {"b": 2}),
    ]
    assert (llm.api_key.env, llm.rollout.wave, llm.rollout.max_slowdown) == (None, "2", None)


@pytest.mark.parametrize(
    ("own", "base", "message"),
    [
        (
            "services: {llm: {port: 1}}",
            BASE.replace("wave: 2", "wave: x"),
            "base.yaml:14: services",
        ),
        ("services:\n  llm: {prot: 1}", BASE, "own.yaml:3: services.llm.prot: unknown key"),
        ("services: {llm: {args: {seed: 2}}}", BASE.replace("4096", "x"), "base.yaml:13: serv"),
        ("", "extends: own.yaml", "base.yaml:1: extends: own.yaml extends itself"),
        ("", "extends: gone.yaml", "base.yaml:1: extends: gone.yaml is not a file"),
        ("", "extends: [a, b]", "base.yaml:1: extends: expected the path of one"),
        ("", "- a list", "base.yaml:1: expected a mapping"),
    ],
)
def test_a_fault_is_shown_in_the_file_that_has_it(write, own, base, message):
    assert refusal(write(own, base=base)).startswith(message)


def test_a_short_form_is_merged_like_its_mapping(write):
    base = BASE.replace('{kind: nvidia, driver: "580"}', "nvidia")

    path = write("groups: {pool: {accelerator: {count: 4}}}", base=base)

    assert load_fleet(path).fleet.groups["pool"].accelerator.kind == "nvidia"


def test_a_hardware_test_masks_what_the_base_has_written_out(write):
    assert "hunter2hunter2" in secrets_of(
        write("", base=BASE.replace("seed: 1", "token: hunter2hunter2"))
    )


def test_a_chain_has_a_limit(tmp_path):
    for number in range(9):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")

    assert "7.yaml:1: extends: at most 8 files" in refusal(tmp_path / "0.yaml")


def test_a_lock_is_promoted_only_to_a_file_that_asks_for_the_same(write, tmp_path):
    pin = DriverPin(asked="580", version="580.95.05")
    (tmp_path / "staging.lock").write_text(Lock(version=1, drivers={"lab": pin}).text())
    other = load_fleet(write("groups: {pool: {accelerator: {driver: '595'}}}"))
    with pytest.raises(Failure, match=r"own.yaml:2: groups.pool.accelerator.driver: .*\n.*Nothing"):
        promote_lock(other, tmp_path / "staging.yaml")
    assert not load_lock(other)

    promote_lock(file := load_fleet(write("")), tmp_path / "staging.yaml")

    assert load_lock(file).drivers == {"pool": pin}
