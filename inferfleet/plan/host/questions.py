"""What a survey must find out about a host, for the services that are to run there."""

from collections.abc import Iterable, Mapping
from typing import Any

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines import ENGINES
from inferfleet.engines.settings import plain_env
from inferfleet.fleet import AnyGateway, Service
from inferfleet.plan.software.companions import companions


def questions(
    services: Mapping[str, Service], kind: str, gateways: Iterable[AnyGateway] = ()
) -> dict[str, Any]:
    """The arguments of probe/survey.py."""
    sources = [s.model for s in services.values()]
    sources += [one.source for s in services.values() for one in companions(s).values()]
    models = [source.location for source in sources if source.where == "host"]
    vendor, images = ACCELERATORS[kind].vendor, [s.runtime.image for s in services.values()]
    return {
        "paths": models + [f"{s.runtime.path}/bin" for s in services.values() if s.runtime.path],
        "ports": [(s.bind, port) for s in services.values() for port in s.possible_ports]
        + [(gateway.bind, port) for gateway in gateways for port in gateway.ports.values()],
        "models": models,
        "volumes": [volume.source for s in services.values() for volume in s.runtime.volumes],
        "card_query": ACCELERATORS[kind].query,
        "version_queries": {
            name: {"argv": query, "runtime": s.runtime.path, "env": plain_env({}, s)}
            for name, s in services.items()
            if (query := ENGINES[s.engine].version_query)
            and not (s.runtime.has_wheels or s.runtime.image)
        },
        "toolchains": {
            name: {
                "runtime": s.runtime.path,
                "env": plain_env({}, s),
                "is_built": s.runtime.has_wheels,
            }
            for name, s in services.items()
            if kind in ENGINES[s.engine].compiles_on and not s.runtime.image
        },
        "driver": vendor and vendor.questions,
        "images": [str(image) for image in images if image and image.is_on_hosts],
        "runs_images": any(images),
        "names": list(services),
        "firewall": any(
            ENGINES[s.engine].opens_ports or s.gateway or s.spans_hosts for s in services.values()
        ),
    }
