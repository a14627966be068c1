"""Run inside a vLLM environment: says what its own parsers make of the command lines on stdin."""

import argparse
import contextlib
import io
import json
import runpy
import sys

from vllm.engine.arg_utils import FlexibleArgumentParser


def serve_parser():
    parser = FlexibleArgumentParser(allow_abbrev=False)
    try:
        from vllm.entrypoints.cli.serve import ServeSubcommand
    except ImportError:
        from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args

        serve = parser.add_subparsers(dest="subparser").add_parser("serve")
        serve.add_argument("model_tag")
        return parser, make_arg_parser(serve), validate_parsed_serve_args
    command = ServeSubcommand()
    return parser, command.subparser_init(parser.add_subparsers(dest="subparser")), command.validate


def kind(action):
    if isinstance(action, argparse.BooleanOptionalAction):
        return "toggle"
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    return {0: "switch", "?": "optional", "+": "list", "*": "list"}.get(action.nargs, "value")


def outcome(argv):
    errors = io.StringIO()
    try:
        with contextlib.redirect_stderr(errors):
            parsed = parser.parse_args(argv[1:])
            validate(parsed)
            offline = engine_arguments(["--model", *argv[2:]])
    except (SystemExit, TypeError, ValueError) as error:
        return {"error": f"{error!r} {errors.getvalue()[-300:]}"}
    return {"serve": vars(parsed), "offline": offline}


parser, serve, validate = serve_parser()
serve.allow_abbrev = False
engine_arguments = runpy.run_path(sys.argv[1])["engine_arguments"]
flags = {name: kind(action) for action in serve._actions for name in action.option_strings}
outcomes = [outcome(argv) for argv in json.load(sys.stdin)]
print("\n" + json.dumps({"flags": flags, "outcomes": outcomes}, default=repr))
