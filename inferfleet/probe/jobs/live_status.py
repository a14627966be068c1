"""Quick looks at a running service, which need no lock and disturb no job."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from inferfleet.probe.commands import ask
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout
from inferfleet.probe.masking import mask
from inferfleet.probe.records import Proof
from inferfleet.probe.service.endpoint import SHORT_PROMPT, endpoints
from inferfleet.probe.service.engine_logs import explain
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import process_name

ANSWER_SECONDS = 30
# For one token, from an engine that is still busy with a long answer.
TOKEN_SECONDS = 10


def replica_states(layout: Layout, name: str) -> list[dict[str, Any]]:
    service = layout.service(name)
    return [asdict(process_state(service, replica)) for replica in service.replicas()]


def rank_state(layout: Layout, name: str) -> dict[str, Any]:
    """With the name of its process, which a reboot changes too."""
    state = process_state(layout.service(name), 0)
    return {**asdict(state), "process": process_name(state.pid) if state.running else None}


def explain_rank(layout: Layout, name: str, what: str, failures: dict[str, str]) -> str:
    return explain(layout.service(name), 0, what, failures)


def list_cards(layout: Layout, query: Sequence[str]) -> dict[str, Any]:
    return ask(query)


def real_answers(layout: Layout, name: str, proof: Proof) -> list[dict[str, Any]]:
    """Each replica's answer to the first check that `proof` has passed, or to the samples."""
    # Imported here so that a survey does not pay for asyncio.
    import asyncio

    from inferfleet.probe.llm.client import Client, Dialect
    from inferfleet.probe.llm.deadlines import within
    from inferfleet.probe.quality.questions import garble_complaint, pass_check, take_samples

    service, dialect = layout.service(name), Dialect(**proof["dialect"])
    secrets = service.secrets().values()

    async def one_token(client: Client) -> None:
        if error := (await client.generate(SHORT_PROMPT, 1)).error:
            raise Failure(f"no answer: {error}")

    async def reply(client: Client) -> str:
        if checks := proof.get("answers"):
            return await pass_check(client, checks[0])
        if dialect.prompts == "ids as text":
            await one_token(client)
            return "a token"
        replies = await take_samples(client, proof["workload"])
        if "samples" in proof and (fault := garble_complaint(replies, dialect.api)):
            raise Failure(fault)
        return {"embed": "an embedding", "rerank": "a score"}.get(dialect.task, replies[0])

    async def reply_in_time(client: Client) -> str:
        """A model may think for minutes. One whose replies never end cannot end a short one."""
        with suppress(asyncio.TimeoutError):
            return await within(ANSWER_SECONDS + 1, reply(client))
        with suppress(asyncio.TimeoutError):
            await within(TOKEN_SECONDS, one_token(client))
            return f"a token; its whole answer takes over {ANSWER_SECONDS} s"
        raise Failure(f"no reply has ended within {ANSWER_SECONDS + TOKEN_SECONDS} s.")

    async def outcome(client: Client) -> dict[str, Any]:
        try:
            return {"answer": mask(await reply_in_time(client), secrets)}
        except Failure as failure:
            return {"error": mask(str(failure), secrets)}

    async def outcomes() -> list[dict[str, Any]]:
        clients = (Client(where, dialect, ANSWER_SECONDS) for where in endpoints(service))
        return list(await asyncio.gather(*map(outcome, clients)))

    return asyncio.run(outcomes())
