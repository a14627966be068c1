"""Work that the hosts of one run share."""

import gevent
import pytest

from inferfleet.errors import Failure
from inferfleet.steps.context.tasks import Tasks


def test_the_first_host_does_the_work_and_the_others_wait_for_its_outcome():
    tasks, workers = Tasks(), []

    def playbook(host):
        def work():
            gevent.sleep(0)
            workers.append(host)
            return f"done by {host}"

        return tasks.call_once(work)

    assert tasks.each(playbook, "abc") == ["done by a"] * 3
    assert workers == ["a"]


def test_two_functions_never_share_an_outcome():
    tasks = Tasks()

    assert tasks.call_once(lambda: "one", key="check") == "one"
    assert tasks.call_once(lambda: "two", key="check") == "two"


def test_calls_are_told_apart_by_their_arguments_or_else_by_their_key():
    tasks = Tasks()

    def double(number):
        return 2 * number

    assert [tasks.call_once(double, number) for number in (1, 2)] == [2, 4]
    assert [tasks.call_once(double, number, key="same") for number in (3, 4)] == [6, 6]


def test_every_host_gets_the_failure_of_the_one_try():
    tasks, tries = Tasks(), []

    def work():
        tries.append("a try")
        raise Failure("no")

    for _ in "ab":
        with pytest.raises(Failure, match="no"):
            tasks.call_once(work)
    assert tries == ["a try"]
