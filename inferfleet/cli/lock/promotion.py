"""Gives one fleet the pins of another, as from staging to production. It resolves nothing."""

from pathlib import Path

import click

from inferfleet.errors import Failure
from inferfleet.fleet import FleetFile
from inferfleet.fleet.lock import Lock, load_lock, lock_path, read_lock
from inferfleet.fleet.parsing.text import save_text
from inferfleet.plan.software.locks import RELOCK, staleness
from inferfleet.plan.validate.checks import check_fleet


def promote_lock(file: FleetFile, source: Path) -> None:
    """`source` is a lock file, or its fleet file. What that lacks stays as `file` has pinned it."""
    check_fleet(file)
    path, source, fleet = lock_path(file), source.with_suffix(".lock"), file.fleet
    if path == file.path:
        raise Failure(f"{path} would be its own lock file. Rename it to end in .yaml.")
    if not source.is_file():
        raise Failure(f"{source} is not there. Run inferfleet lock for that fleet first.")
    theirs, own = read_lock(source), (path.exists() and load_lock(file)) or Lock(version=1)

    services, drivers = own.services | theirs.services, {}
    for name, group in fleet.groups.items():
        asked = group.accelerator.driver
        # The groups of two fleets may have other names. A driver that is not managed is the site's.
        offered = [theirs.drivers.get(name), *theirs.drivers.values()] if asked else []
        if pin := next(
            (p for p in (*offered, own.drivers.get(name)) if p and p.asked == asked), None
        ):
            drivers[name] = pin
    kept = {name: services[name] for name in fleet.services if name in services}
    lock = Lock(version=1, drivers=drivers, services=kept)

    if stale := list(staleness(lock, fleet)):
        lines = (
            file.document.message(keys, text.removesuffix(f" {RELOCK}")) for keys, text in stale
        )
        advice = (
            f"{source} is for other settings. Make both fleet files agree. Nothing was written."
        )
        raise Failure("\n".join([*lines, advice]))
    click.echo(f"Wrote {path}." if save_text(path, lock.text()) else f"{path} is up to date.")
