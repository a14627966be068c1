"""How a host differs from what was put on it, and from the fleet file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from inferfleet.fleet.versions import agree
from inferfleet.plan.host.survey import ObservedService
from inferfleet.plan.release.confinement import strays
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.launch_text import changed_lines, hide_secrets, settings_of
from inferfleet.probe.files import digest_of
from inferfleet.probe.layout import MARKER
from inferfleet.probe.masking import mask
from inferfleet.probe.service.damage import some


@dataclass(frozen=True)
class Drift:
    kind: str
    text: str


def host_drift(seen: ObservedService, driver: str | None, has_unit: bool) -> Iterator[Drift]:
    """What the host can tell by itself. `driver` is the one that it has loaded."""
    for fault in filter(None, [*seen.damage, seen.proof_damage]):
        yield Drift("files", fault)
    edited = [name for name, digest in seen.written.items() if seen.digests.get(name) != digest]
    if has_unit and seen.current and not seen.unit_is_own:
        edited.append("the unit")
    if edited:
        yield Drift("files", f"{some(edited)} changed on the host")
    passed_on = (seen.passed or {}).get("driver")
    if passed_on and not agree(passed_on, driver or ""):
        yield Drift("driver", f"it was verified on driver {passed_on}, and the host has {driver}")
    if seen.running and not all(replica.enabled for replica in seen.replicas):
        yield Drift("boot", "it is disabled, and would not start at boot")


def file_drift(wanted: Deployment, knows_secrets: bool) -> Iterator[Drift]:
    seen, release = wanted.seen, wanted.release
    yield from (Drift("files", fault) for fault in wanted.host.item_damage(wanted.spec.name))
    if wanted.new_driver:
        yield Drift("driver", f"the fleet file has driver {wanted.new_driver}")
    if fault := strays(wanted.host, wanted.spec.name):
        yield Drift("cards", fault)
    if seen.current != release.id:
        yield Drift("release", f"it runs {seen.current}, and the fleet file has {release.id}")
        return
    if seen.manifest.get("rank") != wanted.spec.manifest().get("rank"):
        yield Drift("ranks", "the fleet file gives its replica other hosts or addresses")
    if seen.manifest.get("host") != wanted.spec.manifest().get("host"):
        yield Drift("release", "the fleet file gives its host another name")
    if not seen.written and not wanted.release_is_in_place:
        yield Drift("files", "its files changed on the host")
    if knows_secrets and (changed := _changed_secrets(seen, wanted.secrets)):
        yield Drift("secrets", f"{some(changed)} is not as the controller has it")
    if seen.proof and seen.proof["key"] != wanted.proof_key:
        others = "other checks, another workload or another driver"
        yield Drift("proof", f"it was verified with {others}")


def differences(wanted: Deployment) -> list[str]:
    """The versions, flags, variables, secrets and files that a switch would change, masked."""
    seen, files = wanted.seen, wanted.release.files
    script = files["launch-0.sh"].content
    if not seen.current or not isinstance(script, bytes):
        return []
    old = settings_of(seen.versions.renamed_in(seen.launch, wanted.versions))
    new = settings_of(script.decode(errors="replace"))
    lines = [
        *map(hide_secrets, seen.versions.changes_to(wanted.versions)),
        *changed_lines(old, new),
    ]
    lines = [mask(line, wanted.secrets.values()) for line in lines]
    lines += [f"~ secret {name}" for name in _changed_secrets(seen, wanted.secrets)]
    digests = {name: file.digest for name, file in files.items()}
    for name in sorted({*digests, *seen.digests} - {MARKER}):
        if name.startswith("files/") and digests.get(name) != seen.digests.get(name):
            sign = "+" if name not in seen.digests else "~" if name in digests else "-"
            lines.append(f"{sign} file {name.removeprefix('files/')}")
    return lines


def _changed_secrets(seen: ObservedService, secrets: Mapping[str, str]) -> list[str]:
    digests = {name: digest_of(value) for name, value in secrets.items()}
    return sorted({name for name, _ in digests.items() ^ seen.secrets.items()})
