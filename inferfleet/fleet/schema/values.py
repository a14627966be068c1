"""The kinds of value that settings take."""

import ipaddress
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.parsing.document import Bare

MAX_REPLICAS = 64

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30}|(?=\.[0-9]))(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off", "none"), False),
}
_HUB_MODEL = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


class Section(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise SettingError(f"unknown key. {suggest(key, cls.model_fields)}", key)
        # A key with nothing after it reads as left out, unless null has a meaning there.
        return {
            key: value
            for key, value in data.items()
            if value is not None or cls.model_fields[key].json_schema_extra == NULL_MEANS_OFF
        }


NULL_MEANS_OFF: dict[str, Any] = {"null": "off"}


def one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_switch(value: Any) -> bool | None:
    """Where a switch may stand in for something else, a name such as `no` needs quotes."""
    if isinstance(value, bool):
        return value
    word = value.lower() if isinstance(value, str) else ""
    return _SWITCHES.get(word) if isinstance(value, Bare) or word in ("true", "false") else None


def short_for(key: str) -> BeforeValidator:
    """Lets text stand for a mapping that has only `key`."""

    def expand(value: Any) -> Any:
        if as_switch(value) is not None:
            raise ValueError(f"this is no switch. Give its {key}, or leave it out.")
        return {key: value} if isinstance(value, str) else value

    return BeforeValidator(expand)


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f'"{text}" is not allowed. {advice}')
        return text

    return AfterValidator(check)


def json_value(value: Any) -> Any:
    """Give unquoted values the types that JSON would: `true` and `0.5`, but not `on` or `007`."""
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_value(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _JSON_NUMBER.fullmatch(value) and math.isfinite(float(value)):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return str(value)


def spelled_flags(args: dict[str, Any]) -> dict[str, Any]:
    """Each flag in one spelling, with its dashes."""
    flags: dict[str, Any] = {}
    for key, value in args.items():
        if not re.fullmatch(r"-{0,2}[A-Za-z0-9][\w.-]*(\.[\w-]+\+)?", key):
            raise SettingError("not a flag's name. Write name: value.", key)
        # What follows a dot is a key in the flag's JSON.
        name, dot, inner = (key if key.startswith("-") else f"--{key}").partition(".")
        flag = name.replace("_", "-") + dot + inner
        if flag in flags:
            raise SettingError(f"{flag} is given twice. Keep one.", key)
        flags[flag] = _flag_value(value)
    return flags


def _flag_value(value: Any) -> Any:
    """Numbers keep their spelling on a command line; inside a mapping they are JSON."""
    if isinstance(value, list):
        return [_flag_value(item) for item in value]
    typed = json_value(value)
    return typed if typed is None or isinstance(typed, bool | dict) else str(value)


def local_path(text: str | Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", "")
    return Path(os.path.abspath(Path(folder, os.path.expanduser(text))))


def _host_path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable():
        raise ValueError(f'"{text}" must be an absolute path on the hosts.')
    return str(PurePosixPath(text))


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f'"{text}" is not an IP address such as 127.0.0.1 or 0.0.0.0.') from None


def percent_as_fraction(value: Any) -> Any:
    percent = isinstance(value, str) and re.fullmatch(r"(\d{1,3}(\.\d+)?) ?%", value)
    return float(percent[1]) / 100 if percent else value


def _format_version(version: int) -> int:
    if version != 1:
        raise ValueError(f"this inferfleet reads version 1, not {version}. Upgrade it.")
    return version


AnyCase = BeforeValidator(lambda value: str(value).lower())
Many = BeforeValidator(one_or_many)
Text = Annotated[str, Field(min_length=1)]
Choice = Annotated[Text, AfterValidator(str.lower)]
Name = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}",
        "Use up to 48 letters, digits, dots, dashes and underscores; start with a letter or digit.",
    ),
]
Variable = Annotated[
    str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "A variable's name has letters, digits and _ only.")
]
Count = Annotated[int, Field(ge=1, le=10_000_000)]
Replicas = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
FormatVersion = Annotated[int, AfterValidator(_format_version)]
Port = Annotated[int, Field(ge=1, le=65535)]
Address = Annotated[str, AfterValidator(_address)]
LocalPath = Annotated[Path, AfterValidator(local_path)]
HostPath = Annotated[str, AfterValidator(_host_path)]
Json = Annotated[Any, BeforeValidator(json_value)]


class Secret(Section):
    """Where the controller finds a secret. The value itself is never in the fleet file."""

    env: Variable | None = None
    file: LocalPath | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_literal(cls, data: Any) -> Any:
        if isinstance(data, list):
            raise ValueError("this takes one secret, not a list. Keep one.")
        if not isinstance(data, dict | Secret):
            raise ValueError("keep the secret out of this file: write {env: NAME} or {file: PATH}.")
        return data

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("write either {env: NAME} or {file: PATH}.")
        return self


def _env_value(value: Any, info: ValidationInfo) -> "str | Secret | None":
    if isinstance(value, dict):
        return Secret.model_validate(value, context=info.context)
    if isinstance(value, list):
        raise ValueError("expected text or a secret, found a list. Put the value in quotes.")
    return value if value is None or isinstance(value, Secret) else str(value)


EnvValue = Annotated[str | Secret | None, PlainValidator(_env_value)]


@dataclass(frozen=True)
class ModelSource:
    where: Literal["hub", "host", "controller"]
    location: str
    revision: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name.removesuffix(".gguf")

    @property
    def is_here(self) -> bool:
        return self.where == "controller" and os.path.exists(self.location)


def hub_source(text: str) -> ModelSource | None:
    match = _HUB_MODEL.fullmatch(text)
    return ModelSource("hub", *match.groups()) if match else None


def _model_source(text: Any, info: ValidationInfo) -> ModelSource:
    if isinstance(text, ModelSource):
        return text
    if isinstance(text, str):
        if text.startswith("/"):
            return ModelSource("host", _host_path(text))
        if text.startswith(("./", "../")):
            return ModelSource("controller", str(local_path(text, info)))
        if text and not text.startswith("~") and os.path.exists(local_path(text, info)):
            raise ValueError(f'"{text}" is also a path beside this file. Write ./{text} for that.')
        if source := hub_source(text):
            return source
        if match := re.fullmatch(r"([\w.-]+/[\w.-]+):(\w+)", text):
            raise ValueError(f"write {match[1]} here, and quantization: {match[2]} beside it.")
    raise ValueError("write owner/name[@revision], /path/on/the/hosts or ./path/on/this/machine.")


ModelSetting = Annotated[ModelSource, BeforeValidator(_model_source)]
