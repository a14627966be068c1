"""What is asked of a service: its load, its checks and its batch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.benchmarks import Concurrency
from inferfleet.fleet.schema.values import AnyCase, Count, LocalPath, Section, Text

MAX_PROMPTS = 1_000_000


class Limits(Section):
    ttft_ms: Annotated[float, Field(gt=0)] | None = None
    """For the time to the first token."""
    tpot_ms: Annotated[float, Field(gt=0)] | None = None
    """For the time of each later token."""

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


class Workload(Section):
    input_tokens: Count = 128
    """The length of a warm-up or benchmark prompt."""
    output_tokens: Count = 64
    """The length of its reply."""
    concurrency: Concurrency = 4
    """Requests in flight on each replica, up to 4,096."""
    requests: Count | None = None
    """Benchmark requests for each replica. By default, four times the concurrency."""
    scenario: Annotated[Literal["offline", "server"], AnyCase] = "offline"
    """Or `server`: what [`bench`](benchmarks.md#bench) and `tune` look for. It also shapes [TGI's
    batches](engines.md#tgi) on Gaudi. `serve` always measures a closed loop."""
    limits: Limits = Limits()
    """The most that the benchmark's p99 may be."""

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
    """What every replica is asked, greedily."""
    contains: Text | None = None
    """Text that the answer must hold, in the same letter case."""
    chat: bool = False
    """Asks through the chat route."""
    max_tokens: Count = 64
    """The longest answer. Left out, a [thinking model](rollouts.md#thinking-models) gets more."""
    near: Text | None = None
    """For `task: embed`: a text that, by cosine, is nearer to the prompt than `far`. For `rerank`:
    one that scores higher, with the prompt as the query."""
    far: Text | None = None
    """For those tasks: the text that is farther."""
    model: Text | None = None
    """The model to ask, such as a [LoRA adapter](rollouts.md#checking-an-adapter)."""


class Batch(Section):
    input: LocalPath | None = None
    """A file of prompts."""
    prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] | None = None
    """In its place, so many synthetic prompts and replies of the workload's lengths."""
    chat: bool = False
    """Sends each prompt as a user's message, through the model's chat template."""
    stop_service: bool = False
    """Lets the job stop the service on its cards, and bring it back afterwards."""
    save_every: Count = 2048
    """Prompts in each call to the engine. A crash loses at most one call of a replica; smaller
    calls keep the engine less busy."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.input is None) == (self.prompts is None):
            raise ValueError("write either {input: FILE}, or {prompts: COUNT} for synthetic ones.")
        return self
