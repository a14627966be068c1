"""The ids by which clients ask for a service's model, as far as the fleet file tells."""

from collections.abc import Iterator

from inferfleet.engines.settings import served_name
from inferfleet.errors import SettingError
from inferfleet.fleet import Fleet, Service
from inferfleet.fleet.schema.values import one_or_many
from inferfleet.plan.software.companions import adapter_names


def model_ids(service: Service) -> list[str]:
    """The model's, and then its adapters'. Empty for a command that only its server can name."""
    if service.engine == "command":
        return [service.served_name] if service.served_name else []
    by_path = service.model.name if service.engine == "llamacpp" else service.model.location
    own = service.args.get("--served-model-name") or served_name(service) or by_path
    return list(dict.fromkeys([*one_or_many(own), *adapter_names(service)]))


def id_clashes(fleet: Fleet) -> Iterator[SettingError]:
    """A shared gateway has only the id to go by."""
    for gateway in fleet.gateways:
        owners: dict[str, str] = {}
        for name in fleet.services_behind(gateway):
            for model in model_ids(fleet.services[name]):
                if (owner := owners.setdefault(model, name)) != name:
                    message = (
                        f'"{owner}" answers to "{model}" at this gateway too. Set served_name.'
                    )
                    yield SettingError(message, "services", name, "gateway")
