"""`status --watch`: a live table over one login to each host. It sends the engines no request."""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import gevent
from rich.live import Live

from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Survey
from inferfleet.probe.jobs.progress import read_load
from inferfleet.results.terminal.live import LiveRow, live_table
from inferfleet.results.terminal.streams import is_output_closed
from inferfleet.results.terminal.table import plain_console
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.context.survey import survey_afresh, survey_services
from inferfleet.steps.service.states import gateway_state, replica_state, watchdog_status

REFRESH_SECONDS = 2
# A host that has said nothing for so long is shown as unreachable, and tried again as often.
STALE_SECONDS = 20
# The rate of tokens is taken over so many readings. Some engines count a reply only at its end.
READINGS = 8


def watch_fleet(run: Run) -> None:
    """Each host is followed by itself, so that one which hangs holds up no other."""
    hosts, out = [_Followed(run, host) for host in run.hosts], plain_console(sys.stdout)
    for host in hosts:
        run.tasks.spawn(host.follow)
    gevent.sleep(REFRESH_SECONDS / 2)
    with Live(console=out, auto_refresh=False) as live:
        while not is_output_closed():
            rows = (row for host in hosts for row in host.rows)
            table = live_table(rows, time.strftime("%H:%M:%S. Ctrl-C ends this."))
            if out.is_terminal:
                live.update(table, refresh=True)
            else:
                out.print(table)
            gevent.sleep(REFRESH_SECONDS)


@dataclass
class _Followed:
    run: Run
    host: str
    _rows: list[LiveRow] = field(default_factory=list)
    _heard: float | None = field(default_factory=time.monotonic)
    # For each replica: when its count of tokens was read, and that count.
    _tokens: dict[tuple[str, int], deque[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=READINGS))
    )

    @property
    def rows(self) -> list[LiveRow]:
        if self._heard is not None and time.monotonic() - self._heard < STALE_SECONDS:
            return self._rows
        fleet = self.run.file.fleet
        services = filter(self.run.selects, fleet.services_on(self.host))
        gateways = filter(self.run.selects_gateway, fleet.gateways_on(self.host))
        names = dict.fromkeys([*services, *gateways])
        return [LiveRow(self.host, name, "unreachable") for name in names]

    def follow(self) -> None:
        while True:
            self.refresh()
            gevent.sleep(REFRESH_SECONDS if self.host in self.run.plans else STALE_SECONDS)

    def refresh(self) -> None:
        try:
            plan = self.run.plans.get(self.host) or survey_afresh(self.run, self.host)
            self._rows, self._heard = list(self._look(plan)), time.monotonic()
        except Failure:
            self._heard = None
            if lost := self.run.plans.pop(self.host, None):
                lost.agent.close()

    def _look(self, plan: HostPlan) -> Iterator[LiveRow]:
        plan.seen = now = survey_services(plan)
        for name in plan.services:
            seen, out = now.service(name), plan.why_out(name)
            if seen.stopped:
                yield LiveRow(self.host, name, out.state if out else seen.state, "-", seen.current)
            else:
                yield from self._replicas(plan, now, name)
        for name in plan.gateways:
            state, up, replicas = gateway_state(now, name)
            yield LiveRow(self.host, name, state, f"{up}/{replicas}", "gateway")

    def _replicas(self, plan: HostPlan, now: Survey, name: str) -> Iterator[LiveRow]:
        seen, loads = now.service(name), plan.agent.remote(read_load)(name, REFRESH_SECONDS)
        for index, (replica, load) in enumerate(zip(seen.replicas, loads or [{}], strict=False)):
            watchdog = watchdog_status(replica)
            yield LiveRow(
                *(self.host, name, replica_state(seen, replica), str(index), seen.current),
                uptime=replica.uptime,
                restarts=replica.restarts,
                hangs=watchdog.hangs if watchdog else None,
                running=load.get("running"),
                waiting=load.get("waiting"),
                tokens_per_second=self._rate((name, index), load.get("tokens")),
            )

    def _rate(self, replica: tuple[str, int], tokens: float | None) -> float | None:
        readings = self._tokens[replica]
        if tokens is None:
            return None
        if readings and tokens < readings[-1][1]:
            readings.clear()
        readings.append((now := time.monotonic(), tokens))
        then, before = readings[0]
        return (tokens - before) / (now - then) if len(readings) > 1 else None
