"""What vLLM compiles or downloads after it is installed, and what a bare host must do without."""

import re
from collections.abc import Iterator
from typing import Literal

from inferfleet.engines.base import Placement
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Env, Flags
from inferfleet.errors import SettingWarning
from inferfleet.fleet import Service
from inferfleet.fleet.versions import parse_version

SAMPLER, DEEP_GEMM = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"
# From this release on, vLLM itself looks for nvcc before it chooses a kernel that needs it.
_LOOKS_FOR_NVCC = (0, 34)
# Before this one it used openai-harmony, which does not carry gpt-oss's vocabulary.
_HAS_VOCABULARY = (0, 31)
_TOOLKIT = "Install the CUDA toolkit, or use runtime.image"


def compiles(known: FlagSet, flags: Flags) -> Literal["always", "perhaps"]:
    """Triton builds a module for Python with the C compiler, before its first kernel."""
    return "always" if known.version >= (0, 8) and not flags.get("--enforce-eager") else "perhaps"


def variables(
    service: Service, placement: Placement, known: FlagSet, flags: Flags
) -> dict[str, str]:
    """Set only where the start would fail without them, as they make another release."""
    oldest_card = (8,) if known.version >= (0, 24) else (7, 5)
    uses_sampler = (
        service.task == "generate"
        and SAMPLER not in service.env
        and (0, 21) <= known.version < _LOOKS_FOR_NVCC
        and _capability(placement) >= oldest_card
        and not str(flags.get("--logprobs-mode")).startswith("processed")
    )
    return {SAMPLER: "0", DEEP_GEMM: "0"} if uses_sampler and _lacks_kernels(placement) else {}


def vocabulary_warnings(
    service: Service, placement: Placement, known: FlagSet
) -> Iterator[SettingWarning]:
    is_gpt_oss = placement.model_type == "gpt_oss" or "gpt-oss" in service.model.name.lower()
    has_copy = any(name.startswith("TIKTOKEN_") for name in service.env)
    if is_gpt_oss and known.version < _HAS_VOCABULARY and not has_copy:
        message = (
            f"{known.title} downloads this model's vocabulary at the first chat. On hosts without "
            "internet, use 0.31 or newer, or list a folder with o200k_base.tiktoken in files and "
            "name it in env.TIKTOKEN_ENCODINGS_BASE."
        )
        yield ("model",), message


def warnings(
    service: Service, placement: Placement, known: FlagSet, flags: Flags, env: Env
) -> Iterator[SettingWarning]:
    if placement.hardware.kind != "nvidia":
        return
    # Only on NVIDIA's data-centre cards is FlashInfer the first choice for attention.
    is_blackwell = _capability(placement)[:1] == (10,)
    is_quantized = placement.is_quantized or flags.get("--quantization")
    backends = [value for name, value in {**flags, **env}.items() if "backend" in name.lower()]
    if _lacks_kernels(placement) and (is_blackwell or "flashinfer" in str(backends).lower()):
        cause = "FlashInfer compiles kernels for this launch as it starts, and the host has no nvcc"
        yield ("runtime",), f"{cause}. {_TOOLKIT}."
    elif is_blackwell and not service.runtime.image:
        cause = "on these cards FlashInfer downloads kernels from NVIDIA as it first needs them"
        yield ("runtime",), f"{cause}. On hosts without internet, use runtime.image."
    uses_deep_gemm = (0, 20) <= known.version < _LOOKS_FOR_NVCC and _capability(placement) >= (9,)
    if is_quantized and uses_deep_gemm and not placement.toolchain.nvcc and DEEP_GEMM not in env:
        cause = "DeepGEMM compiles kernels for FP8 weights, and the host has no nvcc"
        yield ("runtime",), f"{cause}. {_TOOLKIT}, or set {DEEP_GEMM} to 0 in env."


def _lacks_kernels(placement: Placement) -> bool:
    return not (placement.toolchain.nvcc or placement.toolchain.flashinfer_kernels)


def _capability(placement: Placement) -> tuple[int, ...]:
    """Until a driver tells, by the card's name."""
    hardware = placement.hardware
    is_blackwell = re.search(r"(?i)\bG?B[1-3]00", hardware.model or "")
    return parse_version(hardware.capability or ("10.0" if is_blackwell else "9.0"))
