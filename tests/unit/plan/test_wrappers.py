"""`wrapper`, and `{host}` and `{replica}` there and in `env`."""

import subprocess

import pytest

from inferfleet.plan.rollout.revisions import revision
from inferfleet.plan.workloads.batches import BatchSpec
from inferfleet.probe.layout import Layout
from tests.support.commands import invoke
from tests.support.controller import Controller
from tests.support.rendering import CPU, GAUDI

NUMA = ["numactl", "--cpunodebind", "{replica}"]


@pytest.mark.parametrize("engine", ["fastdeploy", "llamacpp", "sglang", "tgi", "vllm"])
def test_the_wrapper_goes_before_a_command_that_stays_as_it_was(render, engine):
    cards = GAUDI if engine in ("fastdeploy", "tgi") else CPU
    plain = render(engine, cards, replicas=2)

    wrapped = render(engine, cards, replicas=2, wrapper=NUMA)

    assert wrapped.launches[1].argv == ("numactl", "--cpunodebind", "1", *plain.launches[1].argv)
    assert wrapped.spec.trial(Layout()) == plain.spec.trial(Layout())
    assert len({revision(one.spec.service, one.spec, None) for one in (plain, wrapped)}) == 2


def test_a_batch_is_wrapped_and_takes_none_of_the_wrappers_flags(render):
    plain, wrapped = (
        BatchSpec.of(render("vllm", CPU, batch={"prompts": 1}, wrapper=words).spec)
        for words in ([], NUMA)
    )

    expected = [word.replace("{replica}", "0") for word in NUMA]
    assert wrapped.usual_launches[0].argv == (*expected, *plain.usual_launches[0].argv)
    assert wrapped.recipe != plain.recipe


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("numactl -l", "expected a list"),
        (["numactl -l"], "[0]: name a program, with commas between words"),
        (["-l"], "[0]: name a program"),
        (["A=1", "nice"], "Move it to env"),
        (["./pin.sh"], "./pin.sh is not among the service's files"),
    ],
)
def test_a_wrapper_that_is_no_program_is_refused(render, wrapper, message):
    assert message in render.refusal("vllm", CPU, wrapper=wrapper)


def test_a_wrapper_among_the_files_must_be_executable(render, tmp_path):
    settings = {"wrapper": ["./pin.sh"], "files": ["pin.sh"]}
    (tmp_path / "pin.sh").touch()
    assert "Run chmod +x" in render.refusal("vllm", CPU, **settings)

    (tmp_path / "pin.sh").chmod(0o755)

    assert render("vllm", CPU, **settings).launches[0].argv[:2] == ("./pin.sh", "vllm")


@pytest.mark.parametrize(
    ("program", "is_found"),
    [("nice", True), ("/bin/sh", True), ("cd", False), ("/etc/passwd", False), ("$(id)", False)],
)
def test_the_wrapper_is_looked_for_as_exec_would(render, program, is_found):
    script = render("vllm", CPU, wrapper=[program]).spec.wrapper_search(Layout())

    said = subprocess.check_output(["sh", "-s"], input=script, text=True)

    assert said == ("" if is_found else f"no wrapper: {program}\n")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"wrapper": ["pin", "$REPLICA"]}, 'no shell expands $REPLICA here. Write "{replica}"'),
        ({"wrapper": ["pin", "${host}"]}, 'no shell expands ${host} here. Write "{host}"'),
        ({"wrapper": ["pin", "-p={port}"]}, "only {host} and {replica} are filled in"),
        ({"command": ["srv", "--log=r{replica}.log"]}, 'Only env and wrapper have "{replica}"'),
        ({"wrapper": ["sh", "-c", 'exec "$@" >$LOG-{host}-{replica}', "sh"]}, None),
    ],
)
def test_what_nothing_fills_in_draws_a_warning(render, settings, advice):
    warnings = render("command", CPU, **{"command": ["srv"], **settings}).warnings

    assert advice in warnings if advice else not warnings


def test_render_fills_in_each_hosts_name_and_no_other_braces(tmp_path):
    others = "${host} {{replica}} {port} {HOST} {}"
    env = {"WHO": '{"{host}":{replica}}', "OTHERS": others}
    Controller(tmp_path, ["a", "b"]).write(env=env, replicas=2)

    rendered = invoke("render", tmp_path / "fleet.yaml", "--json").json

    assert [one["env"] for one in rendered] == [
        {"WHO": f'{{"{host}":{replica}}}', "OTHERS": others} for host in "ab" for replica in "01"
    ]
