"""The ranks' watchdogs in any order of events: a restart reaches every rank, and then ends."""

import itertools
import random

import pytest

from inferfleet.agent.watchdog import peers
from inferfleet.probe.service.supervisors import ProcessState


class Host:
    """In place of a service's folder."""

    def __init__(self, replica, index):
        self.index, self.pid, self.is_reachable, self.peers_file = index, 0, True, {}
        self.rank = {"index": index, "hosts": replica.names, "addresses": replica.names}
        self.start_watchdog()

    def start_watchdog(self):
        self.peers = peers.Peers(self, self.rank)


class Replica:
    def __init__(self, size, monkeypatch):
        self.names, self.pids = list(map(str, range(size))), itertools.count(1)
        self.hosts = [Host(self, index) for index in range(size)]
        stand_ins = {
            "process_state": lambda host, _: ProcessState(True, bool(host.pid), host.pid),
            "process_name": str,
            "is_running": lambda name: any(str(host.pid) == name for host in self.hosts),
            "read_json": lambda file: {key: file[key] for key in file},
            "write_json": lambda file, record: file.update(record, joined={**record["joined"]}),
            "rank_report": self.report,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(peers, name, stand_in)

    def report(self, _, address):
        own = (host := self.hosts[int(address)]).peers.own
        said = {"process": own.process, "joined": own.joined, "verdict": "ok"}
        return said if host.is_reachable else None

    def start(self, host):
        host.pid = host.pid or next(self.pids)

    def look(self, host):
        for index in host.peers.followed:
            host.peers.look_at(index)

    def act(self, host):
        if host.peers.own.loss:
            host.pid = 0

    def go_on(self, chance, rounds):
        for _ in range(rounds):
            events = list(itertools.product((self.start, self.look, self.act), self.hosts))
            for event, host in chance.sample(events, len(events)):
                event(host)
        return [host.pid for host in self.hosts]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_end_of_any_rank_restarts_all_of_them_and_no_more(size, monkeypatch):
    replica, chance = Replica(size, monkeypatch), random.Random(size)
    before = replica.go_on(chance, 5)
    for _ in range(60):
        for host in chance.sample(replica.hosts, chance.choice([1, 1, 2])):
            host.pid = 0
        chance.choice(replica.hosts).start_watchdog()

        after = replica.go_on(chance, 10)

        assert all(after)
        assert not {*before} & {*after}
        assert max(after) - max(before) <= 2 * size
        assert replica.go_on(chance, 3) == after
        before = after


def test_a_host_that_does_not_answer_restarts_nothing(monkeypatch):
    replica, chance = Replica(2, monkeypatch), random.Random(0)
    before = replica.go_on(chance, 5)

    for host in replica.hosts:
        host.is_reachable = False

    assert replica.go_on(chance, 5) == before


def test_a_new_worker_has_not_passed_by_its_old_heads_verdict(monkeypatch):
    replica = Replica(2, monkeypatch)
    replica.go_on(random.Random(0), 5)
    worker = replica.hosts[1]
    assert worker.peers.own.has_head_passed

    worker.pid = 0
    replica.start(worker)
    replica.look(worker)

    assert not worker.peers.own.has_head_passed
