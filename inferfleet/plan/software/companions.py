"""What a service's flags name beside its model: a draft model, an adapter, a template."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from inferfleet.engines import ENGINES
from inferfleet.engines.base import PathFlag
from inferfleet.engines.flags import as_mapping
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import ModelSource, Service
from inferfleet.fleet.schema.values import hub_source, one_or_many

# With one of these the user has given the engine a store of models of its own.
_OWN_STORE = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "VLLM_USE_MODELSCOPE")

# Takes the flag as the service spells it, its description, the path, and a revision beside it.
_Visit = Callable[[str, PathFlag, str, str | None], str]


@dataclass(frozen=True)
class Companion:
    flag: str
    # The service as if this were its model, so that all that is done for a model serves.
    service: Service

    @property
    def source(self) -> ModelSource:
        return self.service.model

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Lay a fault in this model at its flag."""
        try:
            yield
        except SettingError as error:
            raise SettingError(str(error), "args", self.flag) from None


def companions(service: Service) -> dict[str, Companion]:
    """By the words that name each in `args`."""
    found = {}
    for flag, kind, text, revision in _paths(service):
        if source := _source(service, kind, text, revision):
            changes: dict[str, Any] = {"model": source, "quantization": None, "args": {}}
            found[text] = Companion(flag, service.model_copy(update=changes))
    return found


def delivered(service: Service) -> dict[str, Companion]:
    return {text: one for text, one in companions(service).items() if one.source.where != "host"}


def with_locations(service: Service, locations: Mapping[str, str]) -> Service:
    """The service with each companion named by its place on a host."""
    if not locations:
        return service
    args = _mapped(service, lambda flag, kind, text, revision: locations.get(text, text))
    return service.model_copy(update={"args": args})


def companion_warnings(service: Service) -> Iterator[SettingWarning]:
    """Paths that lead nowhere, and repositories that the engine would fetch by itself."""
    for flag, kind, text, revision in _paths(service):
        is_path = "/" in text and not any(map(str.isspace, text)) and "{" not in text
        is_found = _source(service, kind, text, revision) or _is_attached(service, text)
        # FastDeploy looks for a draft inside the model's folder.
        is_the_engines = _has_own_store(service) or (kind.key and not kind.sources)
        if is_path and not (is_found or is_the_engines or _is_in_volume(service, text)):
            advice = "Write ./path for a file here, or /path" if kind.sources else "Write its /path"
            yield ("args", flag), f"inferfleet does not deliver {text}. {advice} on the hosts."


def _source(
    service: Service, kind: PathFlag, text: str, revision: str | None
) -> ModelSource | None:
    if _is_in_volume(service, text):
        return None
    if text.startswith("/"):
        return ModelSource("host", posixpath.normpath(text))
    if _is_attached(service, text):
        return None
    path = os.path.abspath(service.folder / text)
    is_here = text.startswith(("./", "../")) or (text and os.path.exists(path))
    if is_here and "controller" in kind.sources:
        return ModelSource("controller", path)
    if "hub" in kind.sources and not _has_own_store(service):
        return hub_source(f"{text}@{revision}" if revision else text)
    return None


def _is_attached(service: Service, text: str) -> bool:
    return posixpath.normpath(text).partition("/")[0] in {path.name for path in service.files}


def _is_in_volume(service: Service, text: str) -> bool:
    return any(volume.holds(text) for volume in service.runtime.volumes)


def _has_own_store(service: Service) -> bool:
    return any(map(service.env.get, _OWN_STORE))


def _paths(service: Service) -> list[tuple[str, PathFlag, str, str | None]]:
    found = []

    def note(flag: str, kind: PathFlag, text: str, revision: str | None) -> str:
        found.append((flag, kind, text, revision))
        return text

    _mapped(service, note)
    return found


def _mapped(service: Service, visit: _Visit) -> dict[str, Any]:
    """Its `args`, with each path replaced by what `visit` makes of it."""
    args = dict(service.args)
    for kind in ENGINES[service.engine].path_flags:
        for flag, value in service.args.items():
            name, _, key = flag.partition(".")
            if name in kind.names and key in ("", kind.key):
                args[flag] = _in_value(value, kind, bool(key), partial(visit, flag, kind))
    return args


def _in_value(
    value: Any, kind: PathFlag, is_dotted: bool, visit: Callable[[str, str | None], str]
) -> Any:
    if isinstance(value, list):
        return [_in_value(item, kind, is_dotted, visit) for item in value]
    if kind.key and not is_dotted:
        # What is no mapping is the engine's to refuse.
        with suppress(SettingError):
            return _in_mapping(value, kind.key, visit)
        if kind.form == "path":
            return value
    if not isinstance(value, str):
        return value
    if kind.form == "path":
        return visit(value, None)
    if kind.form == "paths":
        return ",".join(visit(path, None) for path in value.split(","))
    pairs = (item.rpartition("=") for item in value.split(","))
    return ",".join(_named(name, path, visit(path, None)) for name, _, path in pairs)


def _in_mapping(value: Any, key: str, visit: Callable[[str, str | None], str]) -> Any:
    mapping = as_mapping(value)
    path, revision = mapping.get(key), mapping.get("revision")
    if not isinstance(path, str) or (moved := visit(path, revision and str(revision))) == path:
        return value
    return mapping | {key: moved}


def _named(name: str, path: str, moved: str) -> str:
    """An adapter without a name is known to clients by its repository."""
    return f"{name or path.partition('@')[0]}={moved}" if name or moved != path else path


def adapter_names(service: Service) -> list[str]:
    """As `args` give them: NAME=PATH, or a repository alone."""
    kinds = (kind for kind in ENGINES[service.engine].path_flags if kind.form == "named paths")
    values = (service.args.get(flag) for kind in kinds for flag in kind.names)
    names = []
    for value in (one for given in values if given for one in one_or_many(given)):
        with suppress(SettingError):
            value = as_mapping(value).get("name") or as_mapping(value).get("lora_name", "")
        names += [item.partition("=")[0].partition("@")[0] for item in str(value).split(",")]
    return list(filter(None, names))
