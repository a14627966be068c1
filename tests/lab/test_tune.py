import signal

import pytest

from tests.lab import observe
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab

ARGS = {"per-token": 0.06, "answer": "Paris"}


def what_is_on(host):
    return host.run(
        "cd /opt/inferfleet; ls services services/llm/releases; readlink services/llm/current; "
        "systemctl list-units --all --plain --no-legend 'inferfleet*'; "
        "systemctl list-unit-files --no-legend 'inferfleet*'"
    )


def test_tune_drops_the_unfit_confirms_the_best_and_gives_the_hosts_back(hosts, fleet_of):
    controller = fleet_of(hosts)
    choices = {"per-token": [0.06, 0.01, "soon"], "answer": ["Paris", "Rome"]}
    tune = {"args": choices, "tensor_parallel": [1, 2]}
    controller.write(args=ARGS, tune=tune)
    controller.serve()
    before = list(map(what_is_on, hosts))
    assert "set take_hosts: true" in controller.pyinfra("tune", "-y", status=1).output
    controller.write(args=ARGS, tune=tune | {"take_hosts": True}, bench={"repeats": 3})

    tuned = controller.pyinfra("tune", "-y")

    assert "    args:\n      per-token: 0.01\n" in tuned.stdout
    (tuning,) = controller.record()["tuning"]
    trials = [trial for trial in tuning["trials"] if trial["settings"]]
    dropped = sorted(trial["dropped"] or "passed" for trial in trials)
    assert dropped == [*["checks"] * 2, *["fit"] * 6, "passed", *["start"] * 2]
    assert {trial["host"] for trial in tuning["trials"]} == {None, *(h.address for h in hosts)}
    assert len({trial["host"] for trial in tuning["confirmation"]}) == 1
    assert list(map(what_is_on, hosts)) == before
    controller.inferfleet("status")


def test_tune_crowns_no_setting_that_answers_worse(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    (controller.folder / "questions.jsonl").write_text('{"prompt": "Where?", "contains": "France"}')
    args = ARGS | {"answer": "Paris,France"}
    tune = {"args": {"per-token": 0.01, "answer": "Paris"}, "take_hosts": True}
    controller.write(args=args, tune=tune, quality={"questions": "questions.jsonl"})

    output = controller.pyinfra("tune", "-y", status=None).output

    (tuning,) = controller.record()["tuning"]
    assert ([trial["dropped"] for trial in tuning["trials"]], tuning["lines"]) == (
        [None, "questions"],
        [],
    )
    assert "(questions: 1 of 1 right)" in output


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_host_ends_an_interrupted_tune_by_itself(hosts, fleet_of, how, status):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write(tune={"args": {"hang": True}, "take_hosts": True})
    controller.serve()
    before = what_is_on(host)
    tuning = controller.start(controller.playbook_argv("tune", "-y"))
    wait_until(lambda: len(observe.starts(host, service="llm.tune")) == 2)

    tuning.send_signal(how)

    controller.finish(tuning, status)
    wait_until(lambda: what_is_on(host) == before)
    assert observe.answers(host, controller.port)
    assert len(observe.starts(host)) == 2
