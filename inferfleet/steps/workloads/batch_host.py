"""One host's part in a batch. A failure here fails that host, and leaves the others working."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from inferfleet.agent.background import batches, jobs
from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure, SettingError
from inferfleet.plan.host.ownership import describe
from inferfleet.probe.records import Job
from inferfleet.results.storage.batch_outputs import Outputs
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.deploy.start import start_request
from inferfleet.steps.rpc.connection import ConnectionLost, Payload, sending
from inferfleet.steps.service.evidence import fetch_files


@dataclass(eq=False)
class BatchShard:
    server: Server
    outputs: Outputs
    # The services that are stopped while it runs.
    pausing: list[str]
    # The prompts that it is to run.
    keys: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    # False once we cannot be sure of having all that the host has made.
    is_reachable: bool = True
    _offsets: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.pausing:
            if owner := self.plan.owned.barring_owner(name):
                cause = f'it needs what "{name}" is running on, which belongs to {describe(owner)}.'
                raise SettingError(f"{cause} Use other hosts, or have that fleet stop it.", "batch")
            if "rank" in self.plan.seen.service(name).manifest:
                cause = f'it needs what "{name}" is running on, and a rank cannot pause alone.'
                raise SettingError(f"{cause} Use other hosts.", "batch")

    @property
    def plan(self) -> HostPlan:
        return self.server.plan

    @property
    def description(self) -> str:
        text = f"run its share of {self.outputs.missing_count:,} prompts for {self.outputs.service}"
        return text + "".join(f", stopping {name} meanwhile" for name in self.pausing)

    def catch_up(self) -> None:
        """Wait for what an interrupted run left going, and take its outputs."""
        self.server.result.state = "done"
        with self._failing_the_host():
            self.plan.agent.lock()
            if self.server.deployment.seen.current:
                # Its error is not this run's, which does again whatever that left undone.
                self._finish(self._follow(None), errors=[])

    def work(self) -> None:
        if not self.keys:
            return
        server, result = self.server, self.server.result
        result.state, result.release = "batch running", server.deployment.release.id
        result.manifest = server.deployment.spec.manifest()
        with self._failing_the_host():
            self._require_no_newcomer()
            server.log(f"running {len(self.keys):,} prompts")
            self.plan.agent.remote(lifecycle.install)(**start_request(server))
            self._send_prompts()
            with self.plan.timed("batch"):
                outcome = self._follow(self._job())
            self._finish(outcome, errors=[outcome["error"]] if outcome["error"] else [])

    def _require_no_newcomer(self) -> None:
        """The host pauses whatever it finds in the batch's way, without asking whose it is."""
        plan, rule = self.plan, self.plan.run.ownership
        for name, now in survey_services(plan).services.items():
            then = plan.seen.service(name)
            is_new = not now.stopped and (then.stopped or now.cards != then.cards)
            if is_new and now.fleet and now.fleet != rule.owner and not rule.may_replace(now.fleet):
                raise Failure(OVERTAKEN)

    def _finish(self, outcome: dict[str, Any] | None, errors: list[str]) -> None:
        """Fetch the outputs, the figures and the logs of a job that has ended."""
        self._fetch()
        errors = errors or self._refused()
        if outcome:
            self._note(outcome)
            errors += outcome["not_back"]
        if errors:
            self.plan.fail(f"{self.outputs.service}: " + "\n".join(errors))
        has_failed = self.plan.host.name in self.plan.run.failures
        self.server.result.state = "failed" if has_failed else "done"
        fetch_files(self.server)

    def clear_away(self) -> None:
        """The user's prompts and outputs do not stay on the host."""
        if self.is_reachable:
            with self._failing_the_host():
                self.plan.agent.remote(lifecycle.remove)(name=self.server.name)

    @contextmanager
    def _failing_the_host(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.is_reachable = False
            is_lost = isinstance(failure, ConnectionLost)
            self.server.result.state = "unreachable" if is_lost else "failed"
            self.plan.fail(f"{self.outputs.service}: {failure}")

    def _job(self) -> Job:
        batch, watch = self.server.service.batch, self.server.jobs
        return Job(
            id=self.plan.run.id,
            task="batch",
            arguments={"prompts": len(self.keys), "may_stop": bool(batch and batch.stop_service)},
            restarts=[],
            timeout=watch.timeout,
            failures=dict(watch.failures),
        )

    def _follow(self, job: Job | None) -> Any:
        name = self.server.name
        with self.plan.progress(name) as report:
            if job is None:
                return self.plan.agent.remote(jobs.wait_out, report)(name=name)
            return self.plan.agent.remote(jobs.follow, report)(name=name, job=job)

    def _send_prompts(self) -> None:
        replicas, prompts = self.server.service.replicas, self.outputs.prompts
        rows = [json.dumps({"key": key, "prompt": prompts[key].text}) + "\n" for key in self.keys]
        files = ["".join(rows[replica::replicas]).encode() for replica in range(replicas)]
        sizes = list(map(len, files))
        payload = Payload(sum(sizes), files)
        self.plan.agent.remote(batches.put_prompts)(self.server.name, sizes, sending(payload))

    def _fetch(self) -> None:
        plan, name = self.plan, self.server.name
        with plan.timed("collect"):
            while page := plan.agent.remote(batches.read_outputs)(name=name, offsets=self._offsets):
                self.outputs.add(plan.run.id, plan.host.name, page["lines"])
                self._offsets = page["offsets"]

    def _note(self, outcome: dict[str, Any]) -> None:
        for name in outcome["resumed"]:
            self.plan.host.log(f"{name} is back")
        if replicas := list(filter(None, outcome["figures"])):
            self.figures = _pooled(replicas)
            self.server.result.proof = {"benchmark": self.figures}

    def _refused(self) -> list[str]:
        if not (keys := [key for key in self.keys if not self.outputs.has(key)]):
            return []
        line = self.outputs.prompts[keys[0]].line
        why = self.outputs.errors.get(keys[0], {}).get("error", "no output came back")
        return [f"the engine turned down {len(keys):,} of its prompts. Line {line}: {why}"]


def _pooled(replicas: list[dict[str, Any]]) -> dict[str, Any]:
    """Replicas run side by side, so the host's time is that of its slowest."""
    total = {key: sum(figures[key] for figures in replicas) for key in replicas[0]}
    seconds = total["duration"] = max(figures["duration"] for figures in replicas)
    tokens_in, tokens_out = total["total_input_tokens"], total["total_output_tokens"]
    total["request_throughput"] = total["completed"] / seconds
    total["output_throughput"] = tokens_out / seconds
    total["total_token_throughput"] = tokens_in and (tokens_in + tokens_out) / seconds
    # Tokens that the engine did not count are absent, not zero.
    return {key: value for key, value in total.items() if value or key in ("completed", "failed")}
