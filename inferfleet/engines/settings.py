"""Lays the user's `args` and `env` over an engine's defaults."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines.base import Placement
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service, Workload
from inferfleet.fleet.schema.values import one_or_many
from inferfleet.fleet.versions import Version, parse_version

T = TypeVar("T")
# An engine's flags, each with its dashes, and its environment variables.
Flags = Mapping[str, Any]
Env = Mapping[str, str]

MIN_REQUEST_ROOM = 2048
# Internal ports lie from here to 31999, below those that the kernel hands out at random.
FIRST_INTERNAL_PORT = 20000
PORTS_PER_REPLICA = 3
CONFIG_FLAG = "a file on the hosts could not be checked. Keep it beside the fleet file."
PLAIN_HTTP_FLAG = "inferfleet verifies a server over HTTP on its port. Remove this flag."
NO_ROOM_FOR_CACHE = "the weights leave no room for a KV cache. Use more cards, or quantization."
REMOTE_CODE_FAILURE = {
    r"trust_remote_code=True": (
        "the model brings code of its own. If you trust it, set trust-remote-code in args."
    ),
}
SECRET_FLAG = "any user of the host could read it there. Pass it under env, as a secret."

_PRINT_VERSION = """
import importlib.metadata, importlib.util, os, sys
package, *names = sys.argv[1:]
found = [dist for name in names for dist in importlib.metadata.distributions(name=name)]
print(found[0].version if found else sys.exit(f"{sys.executable} has no {' or '.join(names)}"))
for folder in getattr(importlib.util.find_spec(package), "submodule_search_locations", None) or ():
    print(os.path.dirname(folder))
"""


def flag_words(flags: Flags, turn_off: Callable[[str], list[str]]) -> list[str]:
    """Spell flags for a command line. `turn_off` gives the engine's own words for `false`."""
    words: list[str] = []
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif value is False:
            words += turn_off(flag)
        elif value is not None:
            words += [flag, *map(as_word, one_or_many(value))]
    return words


def as_word(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def tuned(service: Service, settings: Mapping[str, T]) -> dict[str, T | None]:
    """Flags that size or tune an engine, which `defaults: false` leaves out."""
    return {name: value if service.defaults else None for name, value in settings.items()}


def plain_env(defaults: Env, service: Service) -> dict[str, str]:
    """The variables that may be written into a launch script, which leaves out the secrets."""
    layered = {**defaults, **service.env}
    return {name: value for name, value in layered.items() if isinstance(value, str)}


def card_variables(placement: Placement) -> dict[str, str]:
    kind = ACCELERATORS[placement.hardware.kind]
    own = (card for card in placement.hardware.found if card.id in placement.cards)
    selector = next((card.selector for card in own if card.selector), None)
    return kind.select(placement.cards) | ({kind.card_variables[0]: selector} if selector else {})


def card_share(service: Service, flag: str) -> dict[str, str]:
    """The service's `card_share`, as the engine's own flag for it."""
    return {flag: f"{service.card_share:g}"} if service.card_share else {}


def neighbour_warnings(service: Service, is_settled: bool, advice: str) -> Iterator[SettingWarning]:
    """For an engine that sizes its cache by what is free on the card, whoever uses the rest."""
    if service.card_share and service.card_share < 1 and not is_settled:
        cause = f"{service.engine} counts the memory of its card's other users against its share."
        yield ("card_share",), f"{cause} {advice}"


def own_keys(**flags: str) -> dict[str, str]:
    """Flags that a service's keys decide, each with the advice for one who gives it."""
    return {flag: f"set the service's {key} in place of {flag}." for key, flag in flags.items()}


def served_name(service: Service) -> str | None:
    """None for a path on the hosts, by which clients already know the model."""
    model = service.model
    return service.served_name or {"hub": model.location, "controller": model.name}.get(model.where)


def revision_warnings(service: Service, flags: Flags) -> Iterator[SettingWarning]:
    """The engine is given a folder, in which it cannot choose a revision."""
    model, revision = service.model, flags.get("--revision")
    if model.where == "hub" and revision and revision != (model.revision or "main"):
        advice = f"this does not choose the weights. Write model: {model.location}@{revision}."
        yield ("args", "--revision"), advice


def quantization(service: Service) -> str | None:
    """bf16 is a data type, and stands for none."""
    return None if service.quantization == "bf16" else service.quantization


def server_flags(service: Service, placement: Placement) -> dict[str, Any]:
    """The address and the model's name and format, which vLLM and SGLang spell alike."""
    return {
        "--host": service.bind,
        "--port": placement.port,
        "--served-model-name": served_name(service),
        "--quantization": quantization(service),
        "--dtype": "bfloat16" if service.quantization == "bf16" else None,
    }


def config_warnings(flags: Flags) -> Iterator[SettingWarning]:
    if flags.get("--config"):
        advice = "Keep it beside the fleet file, and name it by a relative path."
        cause = "a file on the hosts is not checked, and the flags that render shows override it."
        yield ("args", "--config"), f"{cause} {advice}"


def number(flags: Flags, flag: str) -> float:
    with suppress(ValueError, TypeError):
        return max(0, float(flags.get(flag) or 0))
    return 0


def count(settings: Mapping[str, Any], name: str, under: str = "args") -> int | None:
    """The value of a flag or a variable that other values are worked out from."""
    value = settings.get(name)
    if value is None or value is False:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,11}", str(value)):
        raise SettingError(f"expected a whole number above 0, found {as_word(value)}.", under, name)
    return int(value)


def share(flags: Flags, flag: str) -> float | None:
    if not flags.get(flag):
        return None
    with suppress(ValueError, TypeError):
        if 0 < float(flags[flag]) <= 1:
            return float(flags[flag])
    raise SettingError("expected a share above 0 and up to 1, such as 0.9.", "args", flag)


def sized_for(workload: Workload, usual: Workload) -> Workload:
    """An engine is not sized for the small benchmark that runs when no workload is given."""
    return usual.model_copy(update=workload.model_dump(exclude_unset=True))


def request_room(workload: Workload, at_most: int | None = None) -> int:
    """Tokens for one request, with a quarter more because synthetic prompts vary by tokenizer."""
    needed = 1.25 * workload.input_tokens + workload.output_tokens
    room = max(MIN_REQUEST_ROOM, 256 * math.ceil(needed / 256))
    return min(room, at_most or room)


def internal_ports(
    service: Service, placement: Placement, flags: Sequence[str], given: Flags
) -> dict[str, int]:
    """They follow from the replica's own port, so that no other service's coming moves them."""
    ports = {}
    for index, flag in enumerate(flags):
        if flag not in given:
            ports[flag] = FIRST_INTERNAL_PORT + placement.port % 4000 * PORTS_PER_REPLICA + index
            continue
        first = count(given, flag)
        ports[flag] = (first or 0) + (placement.port - service.port) * PORTS_PER_REPLICA
        if not first or ports[flag] > 65535:
            raise SettingError("write a port, or leave the flag out to get one.", "args", flag)
    return ports


def by_version(table: Mapping[str, T], version: Version) -> T:
    """The table's keys ascend, and each value holds from that release on."""
    return [value for since, value in table.items() if parse_version(since) <= version][-1]


def python_version_query(python: str, names: Sequence[str], site_of: str) -> tuple[str, ...]:
    """Reads the metadata of the first of `names` that is installed, and imports none of it."""
    return (python, "-B", "-c", _PRINT_VERSION, site_of, *names)
