"""What a user's own gate can have done on the host: any request, and any command."""

from __future__ import annotations

import asyncio
import base64
from contextlib import closing
from http import client
from typing import Any

from inferfleet.probe.commands import ask
from inferfleet.probe.errors import Failure, ReplicaFailure
from inferfleet.probe.jobs.target import Target
from inferfleet.probe.masking import mask
from inferfleet.probe.service.endpoint import Endpoint, endpoints

MAX_REPLY_BYTES = 16 << 20


async def send_request(
    target: Target, method: str, route: str, body: str, headers: dict[str, Any], timeout: float
) -> list[dict[str, Any]]:
    """To each replica. Bodies travel in base64. A header that is None is left out."""

    def send(replica: int, endpoint: Endpoint) -> dict[str, Any]:
        given = {name.title(): value for name, value in {**endpoint.headers, **headers}.items()}
        wanted = {name: value for name, value in given.items() if value is not None}
        try:
            with closing(_connection(endpoint, timeout)) as connection:
                connection.request(method, route, base64.b64decode(body) or None, wanted)
                reply = connection.getresponse()
                content = reply.read(MAX_REPLY_BYTES + 1)
        except (OSError, client.HTTPException) as error:
            raise ReplicaFailure(f"{method} {route} got no reply: {error}", replica) from None
        if len(content) > MAX_REPLY_BYTES:
            raise ReplicaFailure(f"the reply to {method} {route} is longer than 16 MiB.", replica)
        answer = {"status": reply.status, "headers": dict(reply.getheaders())}
        return {**answer, "content": base64.b64encode(content).decode()}

    sends = (asyncio.to_thread(send, *pair) for pair in enumerate(endpoints(target.service)))
    return list(await asyncio.gather(*sends))


async def run_command(target: Target, argv: list[str], timeout: float) -> str:
    outcome = await asyncio.to_thread(ask, argv, timeout, cwd=target.service.current)
    output = mask(outcome["output"], target.service.secrets().values())
    if outcome["status"] is None:
        raise Failure(f"its command failed: {output}")
    if outcome["status"]:
        raise Failure(f"its command exited with {outcome['status']}: {output.strip()[-2000:]}")
    return output


def _connection(endpoint: Endpoint, timeout: float) -> client.HTTPConnection:
    if endpoint.tls:
        return client.HTTPSConnection(
            endpoint.address, endpoint.port, timeout=timeout, context=endpoint.tls
        )
    return client.HTTPConnection(endpoint.address, endpoint.port, timeout=timeout)
