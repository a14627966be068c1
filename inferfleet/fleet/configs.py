"""Reads the file of an engine's `--config` into its service, to be checked like the rest."""

import os
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.document import Bare, Document, bare_flag, read_document
from inferfleet.fleet.schema.values import as_switch, one_or_many

_ENGINES = ("fastdeploy", "sglang", "vllm")
# Flags for which a service has keys of its own.
_OWN_KEYS = {
    "host": "bind",
    "model": "model",
    "port": "port",
    "served-model-name": "served_name",
    "tensor-parallel-size": "tensor_parallel",
}
_SGLANG_KEYS = {
    "model-path": "model",
    **dict.fromkeys(("tp", "tp-size"), "tensor_parallel"),
    **dict.fromkeys(("pp", "pp-size", "pipeline-parallel-size"), "pipeline_parallel"),
}


def include_configs(document: Document) -> None:
    """As in the engines, what the service itself says wins. A path on the hosts stays a flag."""
    services = document.data.get("services")
    if not isinstance(services, dict):
        return
    for name, service in services.items():
        args = service.get("args") if isinstance(service, dict) else None
        if not isinstance(args, dict) or str(service.get("engine")).lower() not in _ENGINES:
            continue
        for flag, path in [item for item in args.items() if bare_flag(item[0]) == "config"]:
            if isinstance(path, str) and not path.startswith("/"):
                del args[flag]
                _include(document, name, _read(document, name, flag, path))


def _read(document: Document, name: str, flag: str, written: str) -> Document:
    folder = document.path.parent
    # The engine would have looked in its working folder, where `files` go under their last names.
    files = one_or_many(document.data["services"][name].get("files") or [])
    shipped = (folder / os.path.expanduser(str(file)) for file in files)
    top = Path(written).parts[:1]
    folder = next((file.parent for file in shipped if (file.name,) == top), folder)
    if not (path := folder / written).is_file():
        message = f"{path} is not a file. Paths start at the fleet file."
        raise Failure(document.message(("services", name, "args", flag), message))
    config = read_document(path, "config file")
    if not isinstance(config.data, dict | None):
        raise Failure(config.message((), "expected a mapping. Write flag: value on each line."))
    return config


def _include(document: Document, name: str, config: Document) -> None:
    service = document.data["services"][name]
    given = set(map(bare_flag, service["args"]))
    own_keys = _OWN_KEYS | (_SGLANG_KEYS if str(service["engine"]).lower() == "sglang" else {})
    for key, value in (config.data or {}).items():
        own = None if isinstance(value, list) else own_keys.get(bare_flag(key))
        if own and service.get(own) is None:
            service[own] = value
            document.included["services", name, own] = (config, key)
        elif not own and bare_flag(key) not in given and value != []:
            service["args"][key] = _as_the_engine_reads(value)
            document.included["services", name, "args", key] = (config, key)
            document.lines["services", name, "args", key] = config.lines[key,]


def _as_the_engine_reads(value: Any) -> Any:
    """To its YAML reader, yes, no, on and off are switches."""
    if isinstance(value, dict):
        return {key: _as_the_engine_reads(item) for key, item in value.items()}
    is_switch = as_switch(value) is not None and str(value).lower() != "none"
    return Bare(as_switch(value)) if is_switch else value
