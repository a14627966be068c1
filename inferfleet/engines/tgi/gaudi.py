"""TGI on Gaudi, where every batch has one of a few fixed shapes that are compiled at start."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Env, Flags, by_version, count
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service, Workload

# The first releases with batch sizes in powers of two, and with paged attention.
EXPONENTIAL = (3, 2, 2)
PAGED = (3, 3, 3)

_SOFTWARE = {
    "0": "1.14",
    "2.0.0": "1.15",
    "2.0.1": "1.16",
    "2.0.4": "1.17",
    "2.0.6": "1.18",
    "3.1.1": "1.19",
    "3.2.1": "1.20",
    "3.3.1": "1.21",
}
# The first release that no longer reads each variable.
_IGNORED_FROM = {
    "MAX_INPUT_SEQ_LEN": (3,),
    "BATCH_BUCKET_SIZE": EXPONENTIAL,
    "PREFILL_BATCH_BUCKET_SIZE": EXPONENTIAL,
    "MAX_TOTAL_TOKENS": PAGED,
    "PAD_SEQUENCE_TO_MULTIPLE_OF": PAGED,
}


class _Tuning(NamedTuple):
    prefill_batch: int
    prefill_bucket: int
    padding: int
    waiting_ratio: str


# By scenario and FP8: Intel's figures for Llama-2-70B in MLPerf Inference 4.0.
_TUNINGS = {
    ("offline", False): _Tuning(4, 1, 32, "0.006"),
    ("offline", True): _Tuning(16, 16, 64, "0.017"),
    ("server", False): _Tuning(2, 1, 32, "0.006"),
    ("server", True): _Tuning(4, 4, 32, "0.006"),
}


@dataclass(frozen=True)
class Batching:
    """What follows from the workload, and from the lengths that the user may have overridden."""

    service: Service
    known: FlagSet
    given: Flags
    longest_input: int
    total_tokens: int
    workload: Workload

    @property
    def tuning(self) -> _Tuning:
        return _TUNINGS[self.workload.scenario, self.service.quantization == "fp8"]

    @property
    def batch(self) -> int:
        return count(self.given, "--max-batch-size") or self.workload.concurrency

    @property
    def prefill_batch(self) -> int:
        tokens = count(self.given, "--max-batch-prefill-tokens")
        wanted = tokens // self.longest_input if tokens else self.tuning.prefill_batch
        return max(1, min(wanted, self.batch))

    def flags(self) -> dict[str, Any]:
        is_fork = self.known.version < (3,)
        return {
            "--max-batch-prefill-tokens": self.prefill_batch * self.longest_input,
            "--max-batch-total-tokens": self.batch * self.total_tokens if is_fork else None,
            "--max-batch-size": None if is_fork else self.batch,
            "--max-waiting-tokens": 20,
            "--waiting-served-ratio": self.tuning.waiting_ratio,
        }

    def variables(self) -> dict[str, str]:
        version = self.known.version
        sizes = {
            "MAX_INPUT_SEQ_LEN": self.longest_input,
            "MAX_TOTAL_TOKENS": self.total_tokens,
            "BATCH_BUCKET_SIZE": self.batch,
            "PREFILL_BATCH_BUCKET_SIZE": min(self.tuning.prefill_bucket, self.prefill_batch),
            "PAD_SEQUENCE_TO_MULTIPLE_OF": min(self.tuning.padding, self.longest_input),
        }
        env = {name: str(size) for name, size in sizes.items() if version < _IGNORED_FROM[name]}
        env = env if self.service.defaults else {}
        # The vendor's image sets these. Without them the launcher picks NVIDIA's attention.
        if version >= (3,):
            attention = "paged" if version >= PAGED else "default"
            env |= {"ATTENTION": attention, "PREFIX_CACHING": "0", "PREFILL_CHUNKING": "0"}
        if version >= (3, 3, 1):
            env |= {"PT_HPU_LAZY_MODE": "1", "PT_HPU_WEIGHT_SHARING": "0"}
            env |= {"VLLM_EXPONENTIAL_BUCKETING": "true"}
        return env


def software(known: FlagSet) -> str:
    return by_version(_SOFTWARE, known.version)


def quantizations(known: FlagSet) -> tuple[str, ...]:
    return ("awq", "compressed-tensors", "fp8", "gptq") if known.version >= PAGED else ("fp8",)


def check(service: Service, known: FlagSet, env: Env, longest: int | None) -> None:
    if known.version >= PAGED and "QUANT_CONFIG" in env:
        message = f"{known.title} ignores it. Remove it: quantization fp8 needs no measurements."
        raise SettingError(message, "env", "QUANT_CONFIG")
    if known.version < PAGED and service.quantization == "fp8" and "QUANT_CONFIG" not in env:
        message = "FP8 needs measurements. List their folder in files, and set env.QUANT_CONFIG."
        raise SettingError(message, "quantization")
    padding = count(env, "PAD_SEQUENCE_TO_MULTIPLE_OF", under="env")
    if padding and longest and padding > longest and known.version < PAGED:
        message = f"cannot be more than the longest input, {longest}."
        raise SettingError(message, "env", "PAD_SEQUENCE_TO_MULTIPLE_OF")


def ignored_variables(service: Service, known: FlagSet) -> Iterator[SettingWarning]:
    for name, since in _IGNORED_FROM.items():
        if service.env.get(name) and known.version >= since:
            yield ("env", name), f"{known.title} ignores it. Set workload instead."
