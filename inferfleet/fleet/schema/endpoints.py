"""A service's `endpoint`: how the server of engine `command` is asked."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from inferfleet.fleet.schema.values import AnyCase, Section
from inferfleet.probe.service.endpoint import USUAL_BASE, under


def _path(text: str) -> str:
    """It goes into a request line and HAProxy's configuration as it is."""
    if not re.fullmatch(r"/[\w./~:@=?&+-]*", text, re.ASCII):
        raise ValueError("write a path that begins with /, without spaces or quotes, such as /v3.")
    return text


def _base_path(text: str) -> str:
    if "?" in text or text.rstrip("/").endswith(("/completions", "/embeddings", "/rerank")):
        raise ValueError("write only what stands in place of /v1, such as /v3.")
    return _path(text).rstrip("/") or "/"


class Endpoint(Section):
    api: Annotated[Literal["completions", "chat"], AnyCase] | None = None
    """The route to use: `completions` or `chat`. By default completions, or chat if the server
    refuses completions."""
    base_path: Annotated[str, AfterValidator(_base_path)] = USUAL_BASE
    """The prefix of the server's routes, such as `/v3`. Write `/` for no prefix."""
    health_route: Annotated[str, AfterValidator(_path)] | None = None
    """The full path of a route that answers 200 once the model is loaded. By default, `/models`
    under the base path."""
    tls: bool = False
    """Set this if the server uses [HTTPS](gateway.md#replicas-that-speak-tls)."""

    @property
    def own_base_path(self) -> str | None:
        return None if self.base_path == USUAL_BASE else self.base_path

    @property
    def own_health_route(self) -> str | None:
        return self.health_route or (self.own_base_path and under(self.base_path, "/v1/models"))
