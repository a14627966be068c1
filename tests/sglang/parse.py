"""Run inside an SGLang environment: says what its own parser makes of the flags on stdin."""

import argparse
import contextlib
import io
import json
import sys

from sglang.srt.server_args import PortArgs, ServerArgs, prepare_server_args


def kind(action):
    if isinstance(action, argparse.BooleanOptionalAction):
        return "toggle"
    if action.nargs == "?" and action.const is True:
        return "optional"
    return {0: "switch", "+": "list", "*": "list"}.get(action.nargs, "value")


def outcome(words):
    errors = io.StringIO()
    try:
        with contextlib.redirect_stderr(errors):
            return vars(parser.parse_args(words))
    except SystemExit:
        return {"error": errors.getvalue()[-300:]}


def sockets(words):
    """The addresses that it derives from the rendezvous."""
    ports = PortArgs.init_new(prepare_server_args(words), dp_rank=None)
    return [name for name in vars(ports).values() if str(name).startswith("tcp://")]


parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
# A flag that was removed stays in the parser, to say so.
actions = [action for action in parser._actions if not getattr(action, "error_message", None)]
flags = {name: kind(action) for action in actions for name in action.option_strings}
outcomes = [globals()[sys.argv[1]](words) for words in json.load(sys.stdin)]
print("\n" + json.dumps({"flags": flags, "outcomes": outcomes}, default=repr))
