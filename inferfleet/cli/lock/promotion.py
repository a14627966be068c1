"""Gives one fleet the pins of another, as from staging to production. It resolves nothing."""

from pathlib import Path

from inferfleet.cli.lock.pins import lock_to_replace, save_lock
from inferfleet.errors import Failure
from inferfleet.fleet import FleetFile
from inferfleet.fleet.lock import Lock, read_lock
from inferfleet.plan.software.locks import RELOCK, staleness


def promote_lock(file: FleetFile, source: Path) -> None:
    """`source` is a lock file, or its fleet file. What that lacks stays as `file` has pinned it."""
    fleet, own, source = file.fleet, lock_to_replace(file), source.with_suffix(".lock")
    if not source.is_file():
        raise Failure(f"{source} is not there. Run inferfleet lock for that fleet first.")
    theirs = read_lock(source)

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
    save_lock(file, lock)
