"""`python -m pyinfra` without its headings and tables. `inferfleet` runs this unless given -v.

It has to be the entry point, because pyinfra starts to print before it loads the inventory.
"""

import logging
import os
from types import SimpleNamespace

import pyinfra
from pyinfra.api import State
from pyinfra.api.connect import connect_all
from pyinfra_cli import cli, log, main  # type: ignore[import-untyped]

# isort: split
# Only now, as pyinfra_cli patches the standard library for gevent.
import click

_PYINFRA = tuple(f"{os.path.dirname(module.__file__ or '')}/" for module in (pyinfra, cli))


def _is_shown(record: logging.LogRecord) -> bool:
    """All but pyinfra's own INFO records. Those of Host.log are what a step has to say."""
    is_pyinfras = record.pathname.startswith(_PYINFRA) and record.funcName != "log"
    return record.levelno > logging.INFO or not is_pyinfras


def _unindented(formatter: log.LogFormatter, record: logging.LogRecord) -> str:
    """With no headings, there is nothing to indent a line under."""
    return str(formatter.level_to_format.get(record.levelno, str)(record.getMessage()))


def _connect(state: State) -> None:
    """Or a slow host would leave the screen blank."""
    if os.isatty(2):
        pyinfra.logger.info("Connecting to the hosts.")
    connect_all(state)


def _name_due_steps(state: State) -> None:
    """Under --dry and before the prompt. It also covers steps that do not announce their work."""
    hosts = [state.ops[host] for host in state.active_hosts]
    names = [
        min(state.get_op_meta(step).names).lower()
        for step in state.get_op_order()
        if any(step in ops and ops[step].operation_meta.will_change for ops in hosts)
    ]
    # As it names no host, this line also releases those that console.Log holds back.
    pyinfra.logger.info(f"Steps to run: {', '.join(names)}." if names else "Nothing to do.")


def _confirm(_: str) -> bool:
    click.echo("\nPress Enter to go ahead, or Ctrl-C to cancel: ", nl=False, err=True)
    return not input()


if __name__ == "__main__":
    pyinfra.logger.addFilter(_is_shown)
    log.LogFormatter.format = _unindented
    # The note under pyinfra's table of changes is echoed, not logged.
    no_echo = SimpleNamespace(**vars(click) | {"echo": lambda *_, **__: None})
    vars(cli).update(
        click=no_echo, connect_all=_connect, print_meta=_name_due_steps, _do_confirm=_confirm
    )
    main.main()
