"""A service's `rollout`: how a change reaches its hosts."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.values import (
    NULL_MEANS_OFF,
    Many,
    Section,
    Text,
    as_switch,
    matching,
    percent_as_fraction,
)

Share = Annotated[str, BeforeValidator(str), matching(r"\d{1,4}%?", "Write a count, or 25%.")]


def _fraction(value: Any) -> Any:
    if as_switch(value) is not None:
        raise ValueError("write a share, such as 0.10 or 10%, or null to turn the gate off.")
    return percent_as_fraction(value)


class Rollout(Section):
    ready_timeout: Annotated[float, Field(gt=0, le=86_400)] = 3600
    """Seconds to wait for the engine to start generating. After that, a request fails if it is
    silent for this long, or for 600 s if that is less."""
    canary: Share = "1"
    """The hosts in the first [wave](rollouts.md#waves), as a count or a percentage."""
    wave: Share = "25%"
    """The hosts in each later wave, as a count or a percentage."""
    max_slowdown: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None, BeforeValidator(_fraction)
    ] = Field(0.10, json_schema_extra=NULL_MEANS_OFF)
    """The fraction of the previous release's throughput that [may be lost](rollouts.md#slowdown),
    written as `0.1` or `10%`. `null` turns the gate off."""
    drain_timeout: Annotated[float, Field(ge=0, le=86_400)] = 300
    """Seconds to wait for a host's running requests before its engines are stopped."""
    max_unreachable: Annotated[int, Field(ge=0)] = 0
    """How many unreachable hosts of the service a rollout may skip."""
    keep: Annotated[int, Field(ge=1, le=20)] = 1
    """How many earlier releases each host keeps for [`rollback --to`](../tasks/roll-back.md), with
    their runtimes and models."""
    share_caches: bool = True
    """Sends [what the first host has compiled](rollouts.md#warm-starts) to the others."""
    allow_garbled: bool = False
    """Turns off the gate on [garbled output](rollouts.md#garbled-output)."""
    drops_routes: Annotated[list[Literal["chat", "completions", "embeddings"]], Many] = []
    """[Routes](rollouts.md#routes) of the previous release that the new release need not serve."""
    replaces: Text | None = None
    """A shell command that [stops your own
    server](rollouts.md#taking-over-from-your-own-server)."""
    restores: Text | None = None
    """A shell command that starts your own server again if the takeover fails."""

    @model_validator(mode="after")
    def _restores_what_it_replaces(self) -> Self:
        if self.restores and not self.replaces:
            raise SettingError("there is nothing to restore. Add replaces.", "restores")
        return self
