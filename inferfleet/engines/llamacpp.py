"""llama.cpp's llama-server, from conda-forge."""

import re
from collections.abc import Iterator
from typing import Any

from inferfleet.engines import settings
from inferfleet.engines.base import Engine, Launch, PathFlag, Placement
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service

DEFAULT_VERSION = "9222"

LONG_NAMES = {
    "a": "alias",
    "c": "ctx-size",
    "dev": "device",
    "fa": "flash-attn",
    "m": "model",
    "np": "parallel",
    "t": "threads",
}
# It takes these with one dash only.
_SHORT_NAMES = """
b bs C Cb cb Cbd Cd cmoe cmoed cpent Cr cram Crb Crd ctk ctkd ctv ctvd ctxcp devd dio dr dt e fitc
fitt hf hfd hff hffv hfr hfrd hfrv hft hfv j jf kvo kvu l lcd lcs lv md mg mm mmu mu mv n ncmoe
ncmoed ndio ngl ngld nkvo no-kvu nocb nr ot otd r rea s sm sp sps tb tbd td to ts ub v
"""
_MODEL_SOURCES = ("--docker-repo", "--hf-repo", "--model-url", "-dr", "-hf", "-hfr", "-mu")
# Flags that other keys decide: the probe must know them, and a key must stay out of argv.
_OWN_KEYS = {
    **settings.own_keys(model="--model", port="--port", bind="--host", served_name="--alias"),
    **settings.own_keys(api_key="--api-key"),
    **settings.own_keys(api_key="--api-key-file"),
    **{flag: settings.own_keys(model=flag)[flag] for flag in _MODEL_SOURCES},
    **dict.fromkeys(("--hf-token", "-hft"), settings.SECRET_FLAG),
    "--api-prefix": "inferfleet verifies a server on its usual routes. Remove this flag.",
}
# A flag would override its variable, so a default gives way to it.
_VARIABLES = {
    "--ctx-size": "LLAMA_ARG_CTX_SIZE",
    "--device": "LLAMA_ARG_DEVICE",
    "--metrics": "LLAMA_ARG_ENDPOINT_METRICS",
    "--parallel": "LLAMA_ARG_N_PARALLEL",
}
_TLS = {"--ssl-cert-file": "LLAMA_ARG_SSL_CERT_FILE", "--ssl-key-file": "LLAMA_ARG_SSL_KEY_FILE"}
_TASK_FLAGS = {"embed": "--embeddings", "rerank": "--reranking"}
_GPU_LAYERS = ("--gpu-layers", "--n-gpu-layers", "-ngl")
_ON_OR_OFF = {"--fit", "--flash-attn", "--log-colors", "--reasoning", "-fit", "-rea"}
_SHORT_OPPOSITES = {
    "-cb": "-nocb",
    "-dio": "-ndio",
    "-e": "--no-escape",
    "-kvo": "-nkvo",
    "-kvu": "-no-kvu",
}
_NEGATABLE = {
    "--cache-idle-slots",
    "--cache-prompt",
    "--cont-batching",
    "--context-shift",
    "--direct-io",
    "--escape",
    "--jinja",
    "--kv-offload",
    "--kv-unified",
    "--log-prefix",
    "--log-timestamps",
    "--mmap",
    "--mmproj-auto",
    "--mmproj-offload",
    "--models-autoload",
    "--op-offload",
    "--perf",
    "--prefill-assistant",
    "--repack",
    "--skip-chat-parsing",
    "--slots",
    "--ui",
    "--ui-mcp-proxy",
    "--warmup",
    "--webui",
    "--webui-mcp-proxy",
}


def launch(service: Service, placement: Placement) -> Launch:
    if service.command:
        raise SettingError("only engine command takes this key. Use args.", "command")
    model, workload = service.model, service.workload
    # The context is divided among the parallel slots.
    context = workload.concurrency * settings.request_room(workload)
    sizes = {"--parallel": workload.concurrency, "--ctx-size": context}
    flags = {
        "--model": placement.model,
        "--alias": settings.served_name(service) or model.name,
        "--host": service.bind,
        "--port": placement.port,
        # conda-forge's CPU build includes Vulkan, and would take any GPU that it finds.
        "--device": "none" if service.defaults or not service.runtime.path else None,
        **settings.tuned(service, sizes),
        "--metrics": True,
    }
    flags |= {flag: None for flag, name in _VARIABLES.items() if service.env.get(name)}
    given = _user_flags(service)
    flags |= _task_flags(service, given) | given
    return Launch(
        ("llama-server", *settings.flag_words(flags, _turn_off)),
        settings.plain_env({}, service),
        dialect=service.dialect,
        warnings=tuple(_warnings(service, flags)),
        tls=not _missing_for_tls(service, flags),
    )


def _task_flags(service: Service, given: settings.Flags) -> dict[str, Any]:
    """An encoder takes a whole input in one physical batch, which is 512 tokens by default."""
    if service.task not in _TASK_FLAGS:
        return {}
    env = settings.plain_env({}, service)
    physical = given.get("-ub") or given.get("--ubatch-size") or env.get("LLAMA_ARG_UBATCH")
    logical = given.get("-b") or env.get("LLAMA_ARG_BATCH")
    room = settings.request_room(service.workload)
    sizes = {
        # It caps the physical one.
        "--batch-size": None if logical else physical or room,
        "--ubatch-size": None if physical else room,
    }
    return {_TASK_FLAGS[service.task]: True, **settings.tuned(service, sizes)}


def _missing_for_tls(service: Service, flags: settings.Flags) -> list[str]:
    return [flag for flag, name in _TLS.items() if not (flags.get(flag) or service.env.get(name))]


def _user_flags(service: Service) -> dict[str, Any]:
    flags = {}
    for flag, value in service.args.items():
        name = flag.lstrip("-")
        if name in LONG_NAMES:
            flag = f"--{LONG_NAMES[name]}"
        elif name in _SHORT_NAMES.split():
            flag = f"-{name}"
        if flag in _OWN_KEYS:
            raise SettingError(_OWN_KEYS[flag], "args")
        if flag in flags:
            raise SettingError(f"{flag} is given twice, once by its short name.", "args")
        if flag in _ON_OR_OFF and isinstance(value, bool):
            value = "on" if value else "off"
        flags[flag] = (
            _listed(flag, list(map(settings.as_word, value))) if isinstance(value, list) else value
        )
    return flags


def _listed(flag: str, items: list[str]) -> list[str]:
    """The words that follow the flag."""
    if flag == "--control-vector-layer-range":
        return items
    return [(";" if flag == "--samplers" else ",").join(items)]


def _turn_off(flag: str) -> list[str]:
    """Every other switch is off unless it is given."""
    if flag in _SHORT_OPPOSITES:
        return [_SHORT_OPPOSITES[flag]]
    return [f"--no-{flag[2:]}"] if flag in _NEGATABLE else []


def _warnings(service: Service, flags: settings.Flags) -> Iterator[SettingWarning]:
    for flag in _GPU_LAYERS:
        if flags.get(flag) not in (None, "0") and flags["--device"] == "none":
            advice = "Name a GPU build in runtime.path, and set device in args, if only to null."
            yield ("args", flag), f"no layer goes to a GPU. {advice}"
    if len(missing := _missing_for_tls(service, flags)) == 1:
        yield ("args",), f"without {missing[0]} as well, it speaks plain HTTP."
    for index, check in enumerate(service.checks):
        if check.model:
            yield ("checks", index, "model"), "llama.cpp answers to any name with its one model."
    context, slots = (str(flags[flag]) for flag in ("--ctx-size", "--parallel"))
    is_shared = flags.get("--kv-unified") or flags.get("-kvu")
    if re.fullmatch(r"[1-9]\d{0,11} [1-9]\d{0,11}", f"{context} {slots}") and not is_shared:
        room = int(context) // int(slots)
        length = service.load["input_tokens"] + service.load["output_tokens"]
        if room < length:
            message = f"ctx-size is divided among {slots} slots, which leaves {room} tokens for a "
            yield ("args",), f"{message}request of {length}. Raise it, or lower parallel."


def packages(service: Service) -> tuple[str, ...]:
    version = (service.runtime.version or DEFAULT_VERSION).removeprefix("b")
    if not re.fullmatch(r"\d+(\.\d+)*", version):
        message = f"expected a llama.cpp build number, such as {DEFAULT_VERSION}."
        raise SettingError(message, "runtime", "version")
    return (f"llama.cpp =={version} cpu*",)


ENGINE = Engine(
    launch=launch,
    packages=packages,
    model_format="gguf",
    key_variable="LLAMA_API_KEY",
    fixed_length={"ignore_eos": True},
    tasks=("generate", "embed", "rerank"),
    path_flags=(
        PathFlag(("--model-draft", "--spec-draft-model", "-md", "--md")),
        PathFlag(("--chat-template-file", "--mmproj", "-mm", "--mm")),
        PathFlag(("--control-vector", "--lora"), form="paths"),
        PathFlag(tuple(_TLS), sources=()),
    ),
)
