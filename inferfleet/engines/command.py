"""Any OpenAI-compatible server, started by the user's own command."""

import re

from inferfleet.engines import parallel
from inferfleet.engines.base import Engine, Launch, Needs, Placement
from inferfleet.engines.placeholders import filled, unfilled
from inferfleet.engines.settings import card_variables, flag_words, plain_env
from inferfleet.errors import SettingError
from inferfleet.fleet import Service

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def launch(service: Service, placement: Placement) -> Launch:
    _check(service)
    values, rank = _values(service, placement), placement.rank
    command = [
        _PLACEHOLDER.sub(lambda at: values.get(at[1], at[0]), one) for one in service.command
    ]
    # An unknown program has no known way to say "off", so a false switch is left out.
    flags = flag_words(service.args, turn_off=lambda flag: [])
    env = plain_env(
        card_variables(placement) | (parallel.variables(placement) if rank else {}), service
    )
    split = parallel.split(service, placement)
    # An unknown program may well quantize what it loads, or stretch its context.
    needs = Needs(
        split.tensor,
        stages=split.pipeline,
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
        warnings=(*unfilled(service), *parallel.warnings(service, placement)),
        tls=endpoint.tls,
        base_path=endpoint.own_base_path,
    )


def _values(service: Service, placement: Placement) -> dict[str, str]:
    rank = placement.rank
    values = {
        "port": str(placement.port),
        "bind": service.bind,
        "model": placement.model,
        "card_share": f"{service.card_share or 1:g}",
        "rank": str(rank.index if rank else 0),
        "hosts": str(service.hosts_per_replica),
        "head": rank.head if rank else "127.0.0.1",
    }
    return {name: values[name] for name in filled(service)}


def _check(service: Service) -> None:
    if not service.command or not service.command[0] or service.command[0].startswith("-"):
        example = '[python3, server.py, --port, "{port}"]'
        raise SettingError(f"name the program to run, as in {example}.", "command")
    if service.replicas > 1 and not any("{port}" in word for word in service.command):
        raise SettingError('each replica needs its own port. Pass "{port}".', "command")
    if service.spans_hosts and not any(re.search("{(rank|head)}", w) for w in service.command):
        message = 'each host must know its part. Pass "{rank}", "{hosts}" and "{head}".'
        raise SettingError(message, "command")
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
    failures=parallel.FAILURES,
    spans_hosts=True,
    has_pipeline=True,
)
