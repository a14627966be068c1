"""llama.cpp's llama-server, from conda-forge."""

import re
from typing import Any

from inferfleet.engines.base import Engine, Launch, Placement
from inferfleet.engines.settings import (
    as_word,
    flag_words,
    own_keys,
    plain_env,
    request_room,
    served_name,
)
from inferfleet.errors import SettingError
from inferfleet.fleet import Service

DEFAULT_VERSION = "9222"

_LONG_NAMES = {
    "a": "alias",
    "c": "ctx-size",
    "dev": "device",
    "fa": "flash-attn",
    "m": "model",
    "np": "parallel",
    "t": "threads",
}
# Flags that other keys decide: the probe must know them, and a key must stay out of argv.
_OWN_KEYS = {
    **own_keys(model="--model", port="--port", bind="--host", served_name="--alias"),
    **own_keys(api_key="--api-key"),
    **own_keys(api_key="--api-key-file"),
}
_ON_OR_OFF = {"--fit", "--flash-attn", "--log-colors", "--reasoning"}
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
    flags = {
        "--model": placement.model,
        "--alias": served_name(service) or model.name,
        "--host": service.bind,
        "--port": placement.port,
        # conda-forge's CPU build includes Vulkan, and would take any GPU that it finds.
        "--device": "none",
        "--parallel": workload.concurrency,
        # The context is divided among the parallel slots.
        "--ctx-size": workload.concurrency * request_room(workload),
        "--metrics": True,
    }
    words = flag_words(flags | _user_flags(service), _turn_off)
    return Launch(("llama-server", *words), plain_env({}, service))


def _user_flags(service: Service) -> dict[str, Any]:
    flags = {}
    for flag, value in service.args.items():
        if long_name := _LONG_NAMES.get(flag.lstrip("-")):
            flag = f"--{long_name}"
        if flag in _OWN_KEYS:
            raise SettingError(_OWN_KEYS[flag], "args")
        if flag in flags:
            raise SettingError(f"{flag} is given twice, once by its short name.", "args")
        if flag in _ON_OR_OFF and isinstance(value, bool):
            value = "on" if value else "off"
        flags[flag] = ",".join(map(as_word, value)) if isinstance(value, list) else value
    return flags


def _turn_off(flag: str) -> list[str]:
    """Every other switch is off unless it is given."""
    return [f"--no-{flag[2:]}"] if flag in _NEGATABLE else []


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
    health_route="/health",
    fixed_length={"ignore_eos": True},
)
