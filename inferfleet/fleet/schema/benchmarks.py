"""A service's `bench` and `tune`."""

import math
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.values import (
    AnyCase,
    Count,
    LocalPath,
    Many,
    Replicas,
    Section,
    Text,
    Variable,
    as_switch,
    one_or_many,
    spelled_flags,
)

MAX_CANDIDATES = 256

Concurrency = Annotated[int, Field(ge=1, le=4096)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86_400)]

_OF_OUR_CLIENT = ("repeats", "sweep", "prompts", "api", "seconds", "loadgen", "rate")
_OF_A_COMMAND = ("files", "collect", "timeout")


def _levels(value: Any) -> Any:
    if (switch := as_switch(value)) is not None:
        return None if switch else []
    return one_or_many(value)


def _below_its_folder(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError("only files in the command's own folder are collected. Write them there.")
    if not path.parts or any("**" in part and part != "**" for part in path.parts):
        raise ValueError('write a name or a glob, such as "*.json", "logs/**/*.txt" or "*".')
    return pattern


class Bench(Section):
    repeats: Annotated[int, Field(ge=1, le=100)] = 5
    """The number of measurements for the confidence interval, up to 100."""
    sweep: Annotated[
        Annotated[list[Concurrency], Field(max_length=32)] | None, BeforeValidator(_levels)
    ] = None
    """Other concurrencies to try, with the number of requests scaled in proportion. By default: 1,
    and an eighth, a quarter and half of the workload's concurrency. `false` tries none."""
    prompts: LocalPath | None = None
    """Your own [file of prompts](benchmarks.md#prompts), instead of synthetic prompts."""
    api: Annotated[Literal["completions", "chat"], AnyCase] = "completions"
    """`completions` or `chat`. For embeddings and TGI, the service sets the route."""
    seconds: Seconds | None = None
    """How long scenario `server` tries each request rate. Also the least duration of LoadGen's
    test, which is 60 s by default."""
    loadgen: Annotated[Literal["offline", "server"], AnyCase] | None = None
    """`offline` or `server`: has [MLPerf's LoadGen](benchmarks.md#mlperfs-loadgen) run that
    scenario once, in place of `workload.scenario` and `repeats`."""
    rate: Annotated[float, Field(ge=0.001, le=100_000)] | None = None
    """For `loadgen: server`: the requests a second for each replica. By default, the highest rate
    that meets the limits is searched for."""
    command: list[str] = []
    """Your own benchmark, instead of the keys above. It runs once for each replica, all at the same
    time, on the host and not in an image. It has the engine's user, the runtime on its `PATH`, and
    the service's `env` without secrets. `{url}`, `{port}` and `{model_id}` are filled in. The API
    key is in `API_KEY` and `OPENAI_API_KEY`."""
    files: Annotated[list[LocalPath], Many] = []
    """Files to copy into the command's working folder, which is otherwise empty."""
    collect: Annotated[list[Annotated[Text, AfterValidator(_below_its_folder)]], Many] = []
    """Files, folders and globs to fetch from that folder, with secrets masked. Links that lead out
    of the folder are skipped."""
    timeout: Seconds = 86_400
    """The command's time limit, in seconds."""

    def levels(self, concurrency: int) -> list[int]:
        usual = {1, *(max(1, concurrency // part) for part in (8, 4, 2))} - {concurrency}
        return sorted(usual if self.sweep is None else set(self.sweep))

    @model_validator(mode="after")
    def _is_one_benchmark(self) -> Self:
        for key in self.model_fields_set & set(_OF_OUR_CLIENT if self.command else _OF_A_COMMAND):
            advice = "does not apply to" if self.command else "applies only to"
            raise SettingError(f"this {advice} a command of your own. Remove it.", key)
        return self

    @model_validator(mode="after")
    def _has_a_use_for_the_rate(self) -> Self:
        if self.rate and self.loadgen != "server":
            raise SettingError("this applies only to loadgen: server. Add that.", "rate")
        if self.rate and self.sweep:
            raise SettingError("rate sets the load, which a sweep varies. Remove one.", "sweep")
        return self


def _flag_choices(args: dict[str, Any]) -> dict[str, list[Any]]:
    return spelled_flags({key: one_or_many(values) for key, values in args.items()})


class Tune(Section):
    """Each setting has the values to try."""

    args: Annotated[dict[str, Any], AfterValidator(_flag_choices)] = {}
    """The values to try for each flag. `null` removes the flag. If a flag's value is a list, write
    a list of lists."""
    env: dict[Variable, Annotated[list[str | None], Many]] = {}
    """The values to try for each variable, as for `args`. Secrets are not tuned."""
    tensor_parallel: Annotated[list[Count], Many] = []
    """The values to try."""
    replicas: Annotated[list[Replicas], Many] = []
    """The values to try. The workload is divided among the replicas, so that the host's load stays
    the same."""
    take_hosts: bool = False
    """Lets `tune` use [hosts that are serving](tuning.md#the-hosts)."""

    @property
    def choices(self) -> dict[tuple[str, ...], list[Any]]:
        """The values to try, by each setting's key path in a service."""
        sizes = {("tensor_parallel",): self.tensor_parallel, ("replicas",): self.replicas}
        return {
            **{keys: values for keys, values in sizes.items() if values},
            **{("args", flag): values for flag, values in self.args.items()},
            **{("env", name): values for name, values in self.env.items()},
        }

    @model_validator(mode="after")
    def _has_something_to_try(self) -> Self:
        if not self.choices:
            raise ValueError("give values to try, under args, env, tensor_parallel or replicas.")
        for keys, values in self.choices.items():
            if not values:
                raise SettingError(f"{keys[-1]} has no values to try. Give it some.", keys[0])
        if (count := math.prod(map(len, self.choices.values()))) > MAX_CANDIDATES:
            message = f"that makes {count:,} candidates, and {MAX_CANDIDATES} is the most."
            raise ValueError(f"{message} Tune some of the settings first.")
        return self
