"""Commands that read the fleet file and touch no host."""

import gc
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferfleet.cli.options import examples, fleet_argument, warn
from inferfleet.errors import Failure, counted
from inferfleet.probe.layout import Layout

if TYPE_CHECKING:
    from inferfleet.fleet import FleetFile
    from inferfleet.plan.release.spec import ReleaseSpec


@click.command(epilog=examples("validate fleet.yaml"))
@fleet_argument
def validate(fleet: str | None) -> None:
    """Check a fleet file, without connecting to any host."""
    file, _ = _load(fleet, hashes=False)
    services, hosts = len(file.fleet.services), len(file.fleet.hosts)
    click.echo(f"{file.path} is valid: {counted(services, 'service')} on {counted(hosts, 'host')}.")


@click.command(epilog=examples("render fleet.yaml", "render fleet.yaml --out releases"))
@fleet_argument
@click.option("--json", "as_json", is_flag=True, help="List each replica's argv and env.")
@click.option("--out", type=Path, metavar="DIR", help="Write the releases to DIR/HOST/SERVICE/.")
def render(fleet: str | None, as_json: bool, out: Path | None) -> None:
    """Print the launch scripts, as they would be on a systemd host."""
    file, specs = _load(fleet)
    from inferfleet.plan.release.preview import on_host, with_likely_mount

    unlike = {
        host: [
            on_host(file, with_likely_mount(specs[name]), host)
            for name in file.fleet.services_on(host)
        ]
        for host in file.fleet.unlike_hosts()
    }
    placed = [(h, spec) for h, first in file.fleet.first_alike().items() for spec in unlike[first]]
    if out:
        for host, spec in placed:
            _write_release(spec, out / host / spec.name)
        click.echo(f"Wrote {counted(len(placed), 'release')} under {out}.", err=as_json)
    if as_json:
        launches = [
            {"host": host, "service": spec.name, "replica": replica}
            | {"argv": launch.argv, "env": launch.env}
            for host, spec in placed
            for replica, launch in enumerate(spec.usual_launches)
        ]
        click.echo(json.dumps(launches, indent=2))
    elif not out:
        own = (
            one for name in specs for some in unlike.values() for one in some if one.name == name
        )
        files = (file for spec in own for file in spec.release(Layout()).files.items())
        for script in dict.fromkeys(f.content for name, f in files if name.startswith("launch-")):
            click.echo(script)


def _load(given: str | None, hashes: bool = True) -> tuple["FleetFile", dict[str, "ReleaseSpec"]]:
    # This import is most of the command's time, and leaves no garbage to look for, now or at exit.
    gc.disable()
    from inferfleet.cli.validation import load_offline

    gc.freeze()
    gc.enable()
    file, specs, warnings = load_offline(given, hashes)
    for warning in warnings:
        warn(warning)
    return file, specs


def _write_release(spec: "ReleaseSpec", folder: Path) -> None:
    try:
        for name, file in spec.release(Layout()).files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file.content, Path):
                shutil.copyfile(file.content, path)
            else:
                path.write_bytes(file.content)
            path.chmod(0o755 if file.executable else 0o644)
    except OSError as error:
        raise Failure(f"cannot write to {folder}: {error.strerror or error}.") from None
