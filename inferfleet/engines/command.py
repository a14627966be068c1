"""Any OpenAI-compatible server, started by the user's own command."""

import re

from inferfleet.engines.base import Engine, Launch, Needs, Placement
from inferfleet.engines.placeholders import FILLED, unfilled
from inferfleet.engines.settings import card_variables, flag_words, plain_env
from inferfleet.errors import SettingError
from inferfleet.fleet import Service

_PLACEHOLDER = re.compile(rf"\{{({'|'.join(FILLED)})\}}")


def launch(service: Service, placement: Placement) -> Launch:
    _check(service)
    values = {"port": str(placement.port), "bind": service.bind, "model": placement.model}
    values["card_share"] = f"{service.card_share or 1:g}"
    command = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in service.command]
    # An unknown program has no known way to say "off", so a false switch is left out.
    flags = flag_words(service.args, turn_off=lambda flag: [])
    env = plain_env(card_variables(placement), service)
    # An unknown program may well quantize what it loads, or stretch its context.
    needs = Needs(
        len(placement.cards),
        stretches_context=True,
        weight_bits=4,
        memory_share=service.card_share or 1,
    )
    endpoint = service.endpoint
    return Launch(
        (*command, *flags),
        env,
        health_route=endpoint.own_health_route,
        dialect=service.dialect,
        needs=needs if placement.cards else None,
        warnings=tuple(unfilled(service)),
        tls=endpoint.tls,
        base_path=endpoint.own_base_path,
    )


def _check(service: Service) -> None:
    if not service.command or not service.command[0] or service.command[0].startswith("-"):
        example = '[python3, server.py, --port, "{port}"]'
        raise SettingError(f"name the program to run, as in {example}.", "command")
    if service.replicas > 1 and not any("{port}" in word for word in service.command):
        raise SettingError('each replica needs its own port. Pass "{port}".', "command")
    if service.quantization:
        raise SettingError("pass this to the program under args instead.", "quantization")
    if service.runtime.version and not service.runtime.path:
        raise SettingError("engine command has no versions. Remove that key.", "runtime")


ENGINE = Engine(
    launch=launch,
    health_route="/v1/models",
    fixed_length={"ignore_eos": True},
    accelerators=("cpu", "gaudi", "nvidia"),
    tasks=("generate", "embed", "rerank"),
)
