"""What is asked of a service: its load and its batch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.schema.benchmarks import Concurrency
from inferfleet.fleet.schema.values import AnyCase, Count, LocalPath, Section
from inferfleet.probe.stats.presets import PRESETS

MAX_PROMPTS = 1_000_000


class Limits(Section):
    ttft_ms: Annotated[float, Field(gt=0)] | None = None
    """The limit on the time to the first token, in milliseconds."""
    tpot_ms: Annotated[float, Field(gt=0)] | None = None
    """The limit on the time per later token, in milliseconds."""

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


def _preset(value: Any) -> Any:
    if isinstance(value, str) and value.lower() not in PRESETS:
        advice = suggest(value, PRESETS)
        raise ValueError(f"write a preset's name, or {{ttft_ms: MS, tpot_ms: MS}}. {advice}")
    return PRESETS[value.lower()] if isinstance(value, str) else value


class Workload(Section):
    input_tokens: Count = 128
    """The length of each warm-up or benchmark prompt."""
    output_tokens: Count = 64
    """The length of each reply."""
    concurrency: Concurrency = 4
    """Requests in flight on each replica, up to 4,096."""
    requests: Count | None = None
    """Benchmark requests for each replica. By default, four times the concurrency."""
    scenario: Annotated[Literal["offline", "server"], AnyCase] = "offline"
    """`offline` or `server`: what [`bench`](benchmarks.md#bench) and `tune` optimize for. It also
    sizes [TGI's batches](engines.md#tgi) on Gaudi. `serve` always measures a closed loop."""
    limits: Annotated[Limits, BeforeValidator(_preset)] = Limits()
    """Upper limits on the benchmark's p99 latency, or the name of one of
    [MLPerf's](benchmarks.md#presets-for-the-limits), such as `llama2-70b-interactive`."""

    @property
    def request_count(self) -> int:
        return self.requests or 4 * self.concurrency

    @model_validator(mode="after")
    def _enough_requests(self) -> Self:
        if self.request_count < self.concurrency:
            raise SettingError(f"must be at least the concurrency, {self.concurrency}.", "requests")
        return self


class Batch(Section):
    input: LocalPath | None = None
    """A file of prompts."""
    prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] | None = None
    """Instead of `input`: the number of synthetic prompts, with the workload's lengths."""
    chat: bool = False
    """Sends each prompt as a user message, through the model's chat template."""
    stop_service: bool = False
    """Lets the job stop the service that uses its GPUs, and restart the service afterwards."""
    save_every: Count = 2048
    """The number of prompts in each call to the engine. A crash loses at most one call per replica.
    Smaller calls keep the engine less busy."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.input is None) == (self.prompts is None):
            raise ValueError("write either {input: FILE}, or {prompts: COUNT} for synthetic ones.")
        return self
