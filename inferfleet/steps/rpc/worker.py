"""Has a worker process download or build something on the controller."""

import sys
from typing import Any

from inferfleet.errors import Failure
from inferfleet.steps.console import progress
from inferfleet.steps.rpc.connection import Connection, ConnectionLost


def work(title: str, request: str, **arguments: Any) -> Any:
    """`request` is one of those in artifacts/__main__.py."""
    connection = Connection.to_process([sys.executable, "-P", "-m", "inferfleet.artifacts"])
    try:
        with progress(title) as report:
            return connection.call(request, arguments, report=report)
    except ConnectionLost as lost:
        raise Failure(f"the process for {title} died; was memory short? {lost}") from None
    finally:
        if connection.process:
            connection.process.kill()
        connection.close()
