"""What is asked of a service: its load, its checks and its batch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.benchmarks import Concurrency
from inferfleet.fleet.schema.values import AnyCase, Count, LocalPath, Section, Text

MAX_PROMPTS = 1_000_000


class Limits(Section):
    ttft_ms: Annotated[float, Field(gt=0)] | None = None
    """The limit on the time to the first token, in milliseconds."""
    tpot_ms: Annotated[float, Field(gt=0)] | None = None
    """The limit on the time per later token, in milliseconds."""

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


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
    limits: Limits = Limits()
    """Upper limits on the benchmark's p99 latency."""

    @property
    def request_count(self) -> int:
        return self.requests or 4 * self.concurrency

    @model_validator(mode="after")
    def _enough_requests(self) -> Self:
        if self.request_count < self.concurrency:
            raise SettingError(f"must be at least the concurrency, {self.concurrency}.", "requests")
        return self


class Check(Section):
    """An answer must contain some text; or a prompt must be nearer to one text than to another."""

    prompt: Text
    """The prompt to send to every replica, with greedy decoding."""
    contains: Text | None = None
    """Text that the answer must contain, in the same letter case."""
    chat: bool = False
    """Sends the prompt through the chat route."""
    max_tokens: Count = 64
    """The longest answer. Without this key, a [thinking model](rollouts.md#thinking-models) gets
    more tokens."""
    near: Text | None = None
    """For `task: embed`: a text that must be nearer to the prompt than `far` is, by cosine. For
    `rerank`: a text that must score higher than `far`, with the prompt as the query."""
    far: Text | None = None
    """For `embed` and `rerank`: the text to compare `near` with."""
    model: Text | None = None
    """The model to ask, such as a [LoRA adapter](rollouts.md#checking-an-adapter)."""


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
