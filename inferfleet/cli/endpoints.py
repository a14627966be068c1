"""`inferfleet endpoints`: lists where each model is served, for LiteLLM or as JSON."""

import json

import click

from inferfleet.cli.options import ask_sudo_option, examples, fleet_argument, warn
from inferfleet.errors import Failure, suggest


@click.command(epilog=examples("endpoints fleet.yaml --format litellm --team billing >models.yaml"))
@fleet_argument
@click.option(
    "--format", "form", type=click.Choice(["json", "litellm"]), default="json", show_default=True
)
@click.option("--team", metavar="NAME", help="Whose key to name for a shared gateway.")
@ask_sudo_option
def endpoints(fleet: str | None, form: str, team: str | None, asks_sudo: bool) -> None:
    """Print where each model is served. It names each key's source, and prints no key."""
    # Imported here so that other commands do not pay for them.
    import yaml

    from inferfleet.cli.surveys import ask_hosts
    from inferfleet.fleet import LOCAL, fleet_path, load_fleet
    from inferfleet.plan import endpoints as listing
    from inferfleet.plan.validate.checks import check_fleet
    from inferfleet.steps.ssh import address_of

    file = load_fleet(fleet_path(fleet))
    check_fleet(file)
    teams = [name for gateway in file.fleet.gateways.values() for name in gateway.keys]
    if team is not None and team not in teams:
        raise Failure(f'{file.path}: there is no team "{team}". {suggest(team, teams)}'.strip())
    surveys = {}
    if unknown := [name for name, one in file.fleet.services.items() if listing.needs_survey(one)]:
        answers = ask_hosts(file.path, asks_sudo=asks_sudo)
        surveys = {host: some[0] for host, some in answers.surveys.items()}
        needed = {host for name in unknown for host in file.fleet.hosts_of(name)}
        if needed - surveys.keys() - file.fleet.out.keys():
            cause = f"Only its hosts can tell what {unknown[0]} serves, and not all of them answer."
            raise Failure(f"{answers.complaint}\n{cause}".strip())
    addresses = {h: "127.0.0.1" if h == LOCAL else address_of(h) for h in file.fleet.hosts}
    found = list(listing.endpoints(file, addresses, surveys, team))
    if form == "json":
        click.echo(json.dumps(listing.as_json(found), indent=2))
        return
    if team is None and len(teams) > 1:
        warn("each service has the key of the first team that may use it. Choose one with --team.")
    for text in listing.litellm_notes(found):
        warn(text)
    click.echo(yaml.safe_dump(listing.as_litellm(found), sort_keys=False), nl=False)
