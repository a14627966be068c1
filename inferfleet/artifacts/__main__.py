"""A worker process for downloads and conversions.

They bring their own threads and event loops, which do not mix with pyinfra's gevent, and they
take memory that the controller should not keep.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from inferfleet.agent.rpc import wire


def _lazy(module: str, request: str) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        return getattr(import_module(f"inferfleet.artifacts.{module}"), request)(**arguments)

    return call


REQUESTS = {
    "build_environment": "conda",
    "check_convertible": "convertible",
    "convert": "convert",
    "convert_files": "convert",
    "describe_files": "hub",
    "download": "hub",
    "fetch": "files",
    "fetch_layers": "registry",
    "hub_access": "hub",
    "list_environment": "conda",
    "list_repository": "hub",
    "read_key": "files",
    "rebuild_wheels": "sdists",
    "resolve_image": "registry",
    "resolve_wheels": "resolver",
    "solve_conda": "conda",
    "try_solving": "conda",
}

wire.serve({request: _lazy(module, request) for request, module in REQUESTS.items()})
