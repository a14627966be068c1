"""What every engine provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from inferfleet.accelerators import Hardware
from inferfleet.fleet import Service


@dataclass(frozen=True)
class Placement:
    """Where one replica runs."""

    model: str
    port: int
    hardware: Hardware


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Engine:
    # Raises SettingError for settings that cannot work.
    launch: Callable[[Service, Placement], Launch]
    # The conda-forge packages to install when the service names no runtime of its own.
    packages: Callable[[Service], tuple[str, ...]]
    model_format: Literal["gguf", "any"]
    # The variable from which the engine reads its API key.
    key_variable: str
    # Answers 200 once the model is loaded, without running it.
    health_route: str
    # Request fields that make a reply run to max_tokens.
    fixed_length: Mapping[str, Any]
