"""The commands that write a lock file and a bundle. Neither changes a host."""

import re
from pathlib import Path

import click

from inferfleet.cli.options import PATH, ask_sudo_option, examples, fleet_argument


def _platform(context: click.Context, option: click.Option, texts: tuple[str, ...]) -> list[str]:
    for text in texts:
        if not re.fullmatch(r"manylinux_2_\d\d_(x86_64|aarch64)", text):
            raise click.BadParameter("write manylinux_2_35_x86_64 or _aarch64; 2_35 is glibc.")
    return list(texts)


@click.command(
    epilog=examples(
        "lock fleet.yaml", "lock fleet.yaml --update", "lock production.yaml --from staging.yaml"
    )
)
@fleet_argument
@click.option("--update", is_flag=True, help="Pin the newest versions that the fleet file allows.")
@click.option(
    "--platform",
    "platforms",
    multiple=True,
    callback=_platform,
    metavar="TAG",
    help="Lock for this platform, such as manylinux_2_35_x86_64, without asking any host.",
)
@click.option("--from", "source", type=PATH, metavar="FLEET", help="Take the pins of this fleet.")
@ask_sudo_option
def lock(
    fleet: str | None,
    update: bool,
    platforms: list[str],
    asks_sudo: bool = False,
    source: str | None = None,
) -> None:
    """Pin the driver, wheels, image and model in a lock file."""
    # Imported here, so that --help and the playbook commands start at once.
    from inferfleet.cli.lock.pins import write_lock
    from inferfleet.cli.lock.promotion import promote_lock
    from inferfleet.fleet import fleet_path, load_fleet

    if source and (update or platforms):
        raise click.UsageError("--from resolves nothing. Leave out --update and --platform.")
    if source:
        promote_lock(load_fleet(fleet_path(fleet)), fleet_path(source))
    else:
        write_lock(load_fleet(fleet_path(fleet)), update, platforms, asks_sudo)


@click.command(epilog=examples("bundle fleet.yaml", "bundle fleet.yaml --out /media/usb/llm"))
@fleet_argument
@click.option("--out", type=Path, metavar="DIR", help="[default: FLEET, ending in .bundle]")
def bundle(fleet: str | None, out: Path | None) -> None:
    """Pack the locked files, for a controller with no network."""
    from inferfleet.cli.lock.bundling import write_bundle
    from inferfleet.fleet import fleet_path, load_fleet

    file = load_fleet(fleet_path(fleet))
    write_bundle(file, out or file.bundle)
