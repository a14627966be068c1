"""`inferfleet monitoring`: writes the files for the site's Prometheus and Grafana."""

import json
from pathlib import Path

import click

from inferfleet.cli.options import examples, fleet_argument, warn
from inferfleet.errors import Failure


@click.command(epilog=examples("monitoring fleet.yaml --out /etc/prometheus/llm"))
@fleet_argument
@click.option("--out", type=Path, required=True, metavar="DIR", help="The folder to write to.")
@click.option(
    "--interval",
    type=click.IntRange(1, 60),
    default=15,
    show_default=True,
    metavar="SECONDS",
    help="Between two scrapes.",
)
def monitoring(fleet: str | None, out: Path, interval: int) -> None:
    """Write a scrape configuration, alert rules and a dashboard. It connects to no host."""
    # Imported here so that other commands do not pay for them.
    import yaml

    from inferfleet.fleet import LOCAL, fleet_path, load_fleet
    from inferfleet.fleet.parsing.text import save_text
    from inferfleet.plan.monitoring import dashboard, rules, scrape
    from inferfleet.steps.ssh import address_of

    file = load_fleet(fleet_path(fleet))
    hosts = [*{*scrape.monitored_hosts(file.fleet), *scrape.gateway_hosts(file.fleet)}]
    if not hosts:
        raise Failure(
            f"{file.path}: no host offers metrics. Set monitoring.scrapers, and run serve."
        )
    if not file.fleet.monitoring.scrapers and hosts != [LOCAL]:
        advice = "Put Prometheus's address in monitoring.scrapers, and run serve."
        warn(f"{file.path}: the hosts give their metrics to no other machine. {advice}")
    config = scrape.scrape_config(file, {host: address_of(host) for host in hosts}, interval)
    texts = {
        "prometheus.yml": "# Written by inferfleet monitoring.\n"
        + yaml.safe_dump(config, sort_keys=False),
        scrape.RULES_FILE: rules.alert_rules(file, interval),
        "dashboard.json": json.dumps(dashboard.dashboard(file), indent=2) + "\n",
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Failure(f"cannot write to {out}: {error.strerror}.") from None
    for name, text in texts.items():
        save_text(out / name, text)
    click.echo(f"Wrote {', '.join(texts)} to {out}.")
