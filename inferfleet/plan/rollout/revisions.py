"""Names the settings that a release comes from. Unequal hosts share that name, unlike an id."""

from inferfleet.fleet import Secret, Service
from inferfleet.fleet.lock import ServicePins
from inferfleet.plan.ids import content_id
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.software.locks import runtime_request

# The keys that shape a launch, and hold no path of the controller's.
_KEYS = {
    *("engine", "command", "endpoint", "task", "quantization", "served_name", "args", "defaults"),
    *("port", "bind", "open_internal_ports", "workload"),
    *("tensor_parallel", "replicas", "cards", "card_share"),
    *("pipeline_parallel", "hosts_per_replica", "wrapper"),
}


def revision(service: Service, spec: ReleaseSpec, pins: ServicePins | None) -> str:
    """`service` is as the fleet file has it, without any host's overrides."""
    runtime, source = service.runtime, service.model
    return content_id(
        [
            # Defaults are left out, so that a new key changes no revision.
            service.model_dump(mode="json", include=_KEYS, exclude_defaults=True),
            [service.fills, bool(service.api_key), bool(service.gateway)],
            {name: isinstance(value, Secret) or value for name, value in service.env.items()},
            [runtime_request(service), runtime.version, runtime.path, runtime.root],
            source.location if source.where == "host" else spec.model.id,
            {name: file.digest for name, file in spec.attachments.items()},
            pins and pins.model_dump(exclude_defaults=True),
            *map(str, runtime.volumes),
        ]
    )
