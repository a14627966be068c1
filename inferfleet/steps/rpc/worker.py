"""Has a worker process download or build something on the controller."""

import sys
from typing import Any

from inferfleet.errors import Failure
from inferfleet.steps.console import progress
from inferfleet.steps.rpc.connection import Link, LinkLost


def work(title: str, verb: str, **arguments: Any) -> Any:
    """`verb` is one of those in artifacts/__main__.py."""
    link = Link.to_process([sys.executable, "-P", "-m", "inferfleet.artifacts"])
    try:
        with progress(title) as report:
            return link.call(verb, arguments, report=report)
    except LinkLost as lost:
        raise Failure(f"the process for {title} died; was memory short? {lost}") from None
    finally:
        if link.process:
            link.process.kill()
        link.close()
