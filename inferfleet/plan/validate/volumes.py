"""A service's volumes, against inferfleet's own mounts and against a host."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service
from inferfleet.fleet.parsing.volumes import Volume
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.probe.layout import SYSTEM_ROOT

_KEYS = ("runtime", "volumes")


def check_volumes(service: Service) -> None:
    """As far as the fleet file tells."""
    model = service.model
    for index, volume in enumerate(service.runtime.volumes):
        if _overlaps(volume, str(SYSTEM_ROOT)):
            message = f"inferfleet has its own mounts in {SYSTEM_ROOT}, which this could hide. "
            raise SettingError(f"{message}Choose another path in the container.", *_KEYS, index)
        if (
            model.where == "host"
            and volume.source != volume.target
            and volume.holds(model.location)
        ):
            meant = volume.source / PurePosixPath(model.location).relative_to(volume.target)
            message = (
                f"this is a path on the hosts, and the volume at {volume.target} would hide it"
            )
            raise SettingError(f"{message}. Write {meant}, or move the volume.", "model")
    _refuse_hiding(service, [model.location] if model.where == "host" else [])


def check_volumes_on(spec: ReleaseSpec, host: Survey) -> None:
    for index, volume in enumerate(spec.service.runtime.volumes):
        # Docker would make an empty folder of it.
        if volume.source in host.missing_volumes:
            message = f"{volume.source} is not on the host. Create it, or correct the path."
            raise SettingError(message, *_KEYS, index)
    if spec.service.runtime.volumes:
        _refuse_hiding(spec.service, spec.readable(host.layout))


def volume_warnings(service: Service) -> Iterator[SettingWarning]:
    """`docker run` lines often mount a cache in root's home."""
    if service.runtime.root or ENGINES[service.engine].image_needs_root:
        return
    for index, volume in enumerate(service.runtime.volumes):
        if PurePosixPath(volume.target).is_relative_to("/root"):
            cause = "the engine does not run as root, so its home is not /root."
            yield (*_KEYS, index), f"{cause} Choose another path, or set runtime.root: true."


def _refuse_hiding(service: Service, mounts: Iterable[str]) -> None:
    """A volume at its own path shows the same files as our mount does, and so hides nothing."""
    for mount in mounts:
        for index, volume in enumerate(service.runtime.volumes):
            if volume.source != volume.target and _overlaps(volume, mount):
                message = f"inferfleet mounts {mount} itself, and one would hide the other. "
                raise SettingError(f"{message}Choose another path in the container.", *_KEYS, index)


def _overlaps(volume: Volume, mount: str) -> bool:
    return volume.holds(mount) or PurePosixPath(volume.target).is_relative_to(mount)
