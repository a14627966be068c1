"""Waits until a server really generates. An open port or a healthy route is not enough."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout
from inferfleet.probe.llm import http
from inferfleet.probe.llm.client import Client, Dialect, Record
from inferfleet.probe.llm.deadlines import within
from inferfleet.probe.llm.negotiation import NO_SUCH_ROUTE, is_turned_down, negotiate
from inferfleet.probe.llm.stream import NO_TOKENS, RUNAWAY
from inferfleet.probe.service.endpoint import SHORT_PROMPT, Endpoint, endpoints, under

POLL_SECONDS = 0.1
GET_PATIENCE = 10
# As far as a gateway reads a model's id.
MAX_ID = 256

MODELS = "/v1/models"
NOT_ALLOWED = (401, 403)
# TGI says this inside a 200.
_INVALID = "Input validation error"


class _NotYet(Exception):
    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


async def wait_until_generating(
    endpoint: Endpoint,
    fixed_length: dict[str, Any],
    extra: dict[str, Any],
    timeout: float,
    report: Callable[[str], None],
    quirks: dict[str, Any] | None = None,
) -> Dialect:
    """`quirks` are the fields of the Dialect that are known: a model or a route is then kept to."""
    given: dict[str, Any] = {"model": "", **(quirks or {})}
    known = Dialect(fixed_length=fixed_length, extra=extra, **given)
    named = extra.get("model") or known.model
    deadline = time.monotonic() + timeout
    reason, tried = "it has not answered", False

    async def attempt() -> Dialect:
        nonlocal reason, tried
        await _get(endpoint, endpoint.health_route)
        listed = await _model_ids(endpoint, known.api, is_needed=not named)
        client = Client(endpoint, replace(known, model=named or listed[0]), timeout)
        if not tried:
            tried, reason = True, "it reports healthy but has generated nothing"
            report(reason)
        return await _generate(client, listed, may_chat="chat" not in given)

    while (left := deadline - time.monotonic()) > 0:
        try:
            return await within(left, attempt())
        except http.TlsError as error:
            raise Failure(f"there is {error}.") from None
        except (_NotYet, http.HttpError) as error:
            reason = str(error)
            report(reason)
            # A quick engine is noticed at once, and a slow one is not pestered.
            await asyncio.sleep(min(POLL_SECONDS, 0.01 + (timeout - left) / 20))
        except asyncio.TimeoutError:
            break
    raise Failure(
        f"not ready after {timeout:g} s: {reason}. "
        "If it only needs longer, raise rollout.ready_timeout."
    )


async def _get(endpoint: Endpoint, route: str) -> bytes:
    status, body = await http.get(endpoint, route, GET_PATIENCE)
    if status in NOT_ALLOWED:
        advice = "It does not accept the service's api_key." if endpoint.key else "Set api_key."
        raise Failure(f"{route} answers HTTP {status}. {advice}")
    if status != 200:
        raise _NotYet(f"{route} answers HTTP {status}", status)
    return body


async def _model_ids(endpoint: Endpoint, api: str, is_needed: bool) -> list[str]:
    """An empty list is waited out. A server whose model has been named need not have a list."""
    route = "/info" if api == "tgi" else under(endpoint.base_path, MODELS)
    try:
        reply = json.loads(await _get(endpoint, route))
        ids = [reply["model_id"]] if api == "tgi" else [one["id"] for one in reply["data"]]
    except _NotYet as error:
        if error.status not in NO_SUCH_ROUTE:
            raise
        if is_needed:
            raise Failure(f"{error}, so the model's id is unknown. Set served_name.") from None
        return []
    except (ValueError, LookupError, TypeError):
        if not is_needed:
            return []
        ids = []
    if not ids:
        raise _NotYet(f"{route} lists no model")
    return list(map(str, ids))


def listed_models(layout: Layout, name: str) -> list[str] | None:
    """The ids that a service's first replica lists, adapters included. None if it does not say."""
    for endpoint in endpoints(layout.service(name))[:1]:
        with suppress(Failure, _NotYet, http.HttpError):
            ids = asyncio.run(_model_ids(endpoint, "openai", is_needed=False))
            return [one for one in ids if 0 < len(one) <= MAX_ID and one.isprintable()]
    return None


async def _generate(client: Client, listed: list[str], may_chat: bool) -> Dialect:
    """A few tokens, in whichever way the server accepts."""
    prompt = SHORT_PROMPT if client.dialect.prompts == "ids as text" else "One, two, three,"

    async def attempt(dialect: Dialect) -> Record:
        tokens = 1 if dialect.api == "tgi" else 4
        return await replace(client, dialect=dialect).generate(prompt, tokens)

    dialect, record = await negotiate(attempt, client.dialect, may_chat)
    if record.error is None and (record.output_tokens or dialect.task != "generate"):
        return dialect
    error = record.error or NO_TOKENS
    if error == RUNAWAY:
        raise Failure(f"{error}. The server must heed max_tokens.")
    if is_turned_down(record) or record.status in NOT_ALLOWED or _INVALID in error:
        choice = other_models(dialect.model, listed, "served_name or request.model")
        raise Failure(f"the server refuses to generate: {error}{choice}")
    raise _NotYet(f"its first request fails ({error})")


def other_models(asked: str, listed: Sequence[str], setting: str) -> str:
    """To follow a refusal. None of them is tried, as that could verify or load the wrong one."""
    if not (others := [name for name in listed if name != asked]):
        return ""
    names = ", ".join([*others[:10], "..."] if len(others) > 10 else others)
    return f" (It was asked for model {asked}. To ask for another, set {setting}: {names}.)"
