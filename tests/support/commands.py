"""Runs the commands that need no host in this process, which spares each the start of Python."""

from click.testing import CliRunner

from inferfleet.cli import cli
from inferfleet.errors import Failure
from tests.support.controller import Outcome


def invoke(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    if not isinstance(result.exception, SystemExit | Failure | None):
        raise result.exception
    complaint = str(result.exception) if isinstance(result.exception, Failure) else ""
    return Outcome(result.exit_code, result.stdout, result.stderr + complaint)
