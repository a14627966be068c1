"""Finds the server that a URL names, and what it accepts."""

import json
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlsplit

from inferfleet.errors import Failure
from inferfleet.probe.llm import http
from inferfleet.probe.llm.client import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RERANK,
    TGI_STREAM,
    Client,
    Dialect,
    Record,
)
from inferfleet.probe.llm.negotiation import NO_SUCH_ROUTE, is_turned_down, negotiate
from inferfleet.probe.llm.ready import MODELS, NOT_ALLOWED, other_models
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.prompts import Script, fitted
from inferfleet.probe.service.endpoint import TASK_APIS, USUAL_BASE, Endpoint, under

CONNECT_SECONDS = 10

_APIS = {CHAT: "chat", COMPLETIONS: "completions", EMBEDDINGS: "embeddings", RERANK: "rerank"}
# By how a URL ends.
_ROUTES = {under("", route): api for route, api in {**_APIS, TGI_STREAM: "tgi"}.items()}
_KEY_VARIABLES = ("API_KEY", "OPENAI_API_KEY")


def find_server(url: str, key_variable: str | None) -> tuple[Endpoint, str | None]:
    """With the API that the URL's route implies. It goes there directly, whatever proxy is set."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        name, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        parts, name, port = urlsplit(""), "", None
    if parts.scheme not in ("http", "https") or not name or parts.query or "@" in parts.netloc:
        raise Failure("Write the URL as http://HOST:PORT, with no login and no query in it.")
    path = quote(parts.path.rstrip("/"), safe="/%:@")
    route = next((route for route in _ROUTES if path.endswith(route)), "")
    root = path.removesuffix(route)
    has_own_base = route not in ("", TGI_STREAM) and not root.endswith(USUAL_BASE)
    is_secure = parts.scheme == "https"
    endpoint = Endpoint(
        address=name,
        port=port or (443 if is_secure else 80),
        key=_read_key(key_variable),
        name=name,
        prefix="" if has_own_base else root.removesuffix(USUAL_BASE),
        base_path=root if has_own_base else USUAL_BASE,
        tls=ssl.create_default_context() if is_secure else None,
    )
    # A name may have several addresses, and is not to be looked up again for each request.
    try:
        with socket.create_connection((name, endpoint.port), CONNECT_SECONDS) as connection:
            return replace(endpoint, address=connection.getpeername()[0]), _ROUTES.get(route)
    except OSError as error:
        cause = error.strerror or "no answer"
        raise Failure(f"No connection to {endpoint.authority}: {cause}. Is it serving?") from None


async def find_base(endpoint: Endpoint, patience: float) -> Endpoint:
    """A URL without a route may end in what comes before /v1, or in what stands for it, as /v3."""
    other = replace(endpoint, prefix="", base_path=endpoint.prefix)
    with suppress(http.HttpError, Failure):
        if endpoint.prefix and (await http.get(endpoint, MODELS, patience))[0] in NO_SUCH_ROUTE:
            await list_models(other, patience)
            return other
    return endpoint


async def list_models(endpoint: Endpoint, patience: float) -> list[str]:
    route = under(endpoint.base_path, MODELS)
    try:
        status, body = await http.get(endpoint, route, patience)
    except http.HttpError as error:
        raise Failure(f"{route} gives no answer: {error}.") from None
    _refuse_without_key(status, f"HTTP {status}")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if ids := [str(model["id"]) for model in json.loads(body)["data"]]:
            return ids
    raise Failure(f"{route} lists no model. Give --model.")


def dialect_of(api: str, model: str, extra: dict[str, Any]) -> Dialect:
    if api == "tgi":
        return Dialect(model, extra=extra, api="tgi", greedy={})
    if api in TASK_APIS.values():
        return Dialect(model, extra=extra, api=api)
    return Dialect(model, api == "chat", {"ignore_eos": True}, extra)


async def has_chat(client: Client) -> bool:
    """Whether the server takes a plain request on its chat route."""

    async def attempt(dialect: Dialect) -> Record:
        return await replace(client, dialect=dialect).generate("Hello", 2)

    _, record = await negotiate(attempt, replace(client.dialect, chat=True), may_chat=False)
    return not is_turned_down(record)


async def try_out(
    client: Client, script: Script, load: Load, may_chat: bool = False, listed: Sequence[str] = ()
) -> tuple[Client, Script]:
    """One short request, and more only if the server turns it down or counts it otherwise.

    A server that merely fails is still measured: its failures are the result.
    """

    async def attempt(dialect: Dialect) -> Record:
        prompt, _ = script.anew().line(dialect, 0)
        return await replace(client, dialect=dialect).generate(prompt, min(load.output_tokens, 2))

    dialect, record = await negotiate(attempt, client.dialect, may_chat)
    client = replace(client, dialect=dialect)
    _refuse_without_key(record.status, record.error)
    if record.status in NO_SUCH_ROUTE:
        raise Failure(f"The server answers {record.error}. Check --model, --api and the URL.")
    if record.refused and not script.samples:
        choice = other_models(dialect.model, listed, "--model")
        raise Failure(f"The server refuses the request: {record.error}{choice}")
    if record.error and record.error.startswith("no connection"):
        raise Failure(f"There is {record.error}.")
    return client, await fitted(script, client, load.input_tokens, record.input_tokens)


def _read_key(variable: str | None) -> str | None:
    names = [variable] if variable else _KEY_VARIABLES
    key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
    if variable and not key:
        raise Failure("--key-env names no variable that is set. Give its name, and not the key.")
    if key and not (key.isascii() and key.isprintable()):
        raise Failure("The API key holds a line end, or a character that is not ASCII.")
    return key


def _refuse_without_key(status: int, answer: str | None) -> None:
    if status in NOT_ALLOWED:
        raise Failure(f"The server answers {answer}. Put its key in the variable API_KEY.")
