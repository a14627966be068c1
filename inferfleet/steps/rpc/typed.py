"""Calls a function that runs on a host as if it were here, so that mypy checks both ends."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from inferfleet.probe.layout import Layout

P = ParamSpec("P")
R = TypeVar("R")
# The agent gives each handler the host's layout. Most also take the name of a service.
Handler = Callable[Concatenate[Layout, P], R]
ServiceHandler = Callable[Concatenate[Layout, str, P], R]


def stub(function: Callable[..., Any], send: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `send` the function's name and its arguments, less the first, which the host adds."""
    names = list(inspect.signature(function).parameters)[1:]

    def call(*arguments: Any, **keywords: Any) -> Any:
        return send(function.__name__, **dict(zip(names, arguments, strict=False)), **keywords)

    return call
