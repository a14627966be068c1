"""Commands that set a user up: a lab folder, an import, a schema, completion for the shell."""

import json
import os
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.options import PATH, ask_sudo_option, examples, login_options
from inferfleet.resources import RECIPES


def _recipes(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml") if path.stem.startswith(typed))


@click.command(
    epilog=examples(
        "init lab",
        "init lab --hosts 'gpu[01-04]' --user ops",
        "init lab --recipe ernie-21b-gaudi --hosts gaudi01,gaudi02",
    )
)
@click.argument("folder", metavar="DIR", type=PATH)
@click.option(
    "--recipe", metavar="NAME", shell_complete=_recipes, help="Start from this example fleet file."
)
@click.option(
    "--hosts", multiple=True, metavar="HOSTS", help="Survey these hosts and record their GPUs."
)
@login_options
@ask_sudo_option
def init(
    folder: str, recipe: str | None, hosts: tuple[str, ...], asks_sudo: bool, **login: Any
) -> None:
    """Write a lab folder: inventory.py, deploys/ and a fleet file.

    No host is changed, and no file is overwritten.
    """
    ssh = {name: value for name, value in login.items() if value}
    if ssh and not hosts:
        raise click.UsageError(f"--{next(iter(ssh))} goes with --hosts.")
    # Imported here, so that --help and the playbook commands start at once.
    from inferfleet.cli.init.lab_folder import write_lab

    write_lab(Path(os.path.expanduser(folder)), recipe, hosts, ssh, asks_sudo)


@click.command(epilog=examples("recipes", "recipes vllm-gaudi"))
@click.argument("name", required=False, shell_complete=_recipes)
@click.option("--json", "as_json", is_flag=True, help="List them as JSON.")
def recipes(name: str | None, as_json: bool) -> None:
    """List the example fleet files, or print one."""
    from inferfleet.cli.init.example_fleets import recipe_text, summaries

    if name:
        click.echo(recipe_text(name), nl=False)
        return
    listed = summaries()
    width = max(map(len, listed))
    table = "\n".join(f"{name:{width}}  {text}" for name, text in listed.items())
    click.echo(json.dumps(listed, indent=2) if as_json else table)


@click.command(epilog=examples("schema > fleet.schema.json"))
@click.option("--markdown", is_flag=True, help="Print a table of the keys instead.")
def schema(markdown: bool) -> None:
    """Print the fleet file's JSON Schema, for editors."""
    from inferfleet.cli.init.json_schema import json_schema
    from inferfleet.fleet.reference import reference

    click.echo(reference() if markdown else json.dumps(json_schema(), indent=2) + "\n", nl=False)


@click.command(
    epilog=examples(
        "completion bash >> ~/.bashrc",
        "completion zsh >> ~/.zshrc",
        "completion fish > ~/.config/fish/completions/inferfleet.fish",
    )
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell completion script for commands and hosts."""
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "inferfleet", "_INFERFLEET_COMPLETE", f"{shell}_source")
