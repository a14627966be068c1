"""What a launch of vLLM asks of the cards, their driver and the model."""

import re

from inferfleet.engines import cuda
from inferfleet.engines.base import Needs, Placement
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Env, Flags, by_version, count, number, share
from inferfleet.engines.vllm import kernels
from inferfleet.engines.vllm.options import card_groups, length
from inferfleet.fleet import Service

# The CUDA release of PyPI's wheel, and the Gaudi software that the plug-in was validated with.
_CUDA = {"0": "12.4", "0.9": "12.8", "0.12": "12.9", "0.20": "13.0", "0.35": "13.2"}
_GAUDI_SOFTWARE = {
    "0": (),
    "0.10.1": ("1.22",),
    "0.11.2": ("1.22", "1.23"),
    "0.13": ("1.23",),
    "0.17.1": ("1.23", "1.24"),
    "0.19": ("1.24",),
}


def needs(service: Service, placement: Placement, known: FlagSet, flags: Flags, env: Env) -> Needs:
    kind, cuda_release = placement.hardware.kind, _cuda_release(placement, known)
    # With NVIDIA's forward-compatibility libraries, a data-centre card runs on an older driver.
    is_compatible = env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    has_floor = kind == "nvidia" and not is_compatible
    paired = cuda.paired_driver(cuda_release)
    quant_config = env.get("QUANT_CONFIG") if kind == "gaudi" else None
    memory_share = share(flags, "--gpu-memory-utilization") or 1
    stretching = ("--hf-overrides", "--rope-scaling")
    return Needs(
        shards=count(flags, "--tensor-parallel-size") or 1,
        stages=count(flags, "--pipeline-parallel-size") or 1,
        context=length(flags, "--max-model-len"),
        holds_whole_context=True,
        stretches_context="VLLM_ALLOW_LONG_MAX_MODEL_LEN" in env or any(map(flags.get, stretching)),
        kv_bytes=1 if str(flags.get("--kv-cache-dtype")).startswith("fp8") else 2,
        memory_share=None if card_groups(service) > 1 else memory_share,
        # Gaudi's plug-in quantizes on that variable alone.
        weight_bits=_weight_bits(flags) or (8 if quant_config else None),
        driver_floor=cuda.driver_floor(cuda_release) if has_floor else None,
        drivers=by_version(_GAUDI_SOFTWARE, known.version) if kind == "gaudi" else (paired,),
        quant_config=quant_config,
        offloaded_share=_offloaded_share(flags),
        offloaded_bytes=number(flags, "--cpu-offload-gb") * 2**30,
        compiles=kernels.compiles(known, flags) if kind == "nvidia" else None,
    )


def _cuda_release(placement: Placement, known: FlagSet) -> str:
    # A wheel for another CUDA release says so in its version, as in 0.30.0+cu129.
    built_for = re.search(r"\+cu(\d\d)(\d)", known.release)
    usual = ".".join(built_for.groups()) if built_for else by_version(_CUDA, known.version)
    return placement.cuda or usual


def _weight_bits(flags: Flags) -> int | None:
    """Where a method's width is not known, the least, so that nothing is refused wrongly."""
    if method := flags.get("--quantization"):
        return 8 if method in ("fp8", "inc") else 4
    is_quantized = (
        flags.get("--quantization-config") or flags.get("--load-format") == "bitsandbytes"
    )
    return 4 if is_quantized else None


def _offloaded_share(flags: Flags) -> float:
    """Of each group of layers, the last ones stay in the host's memory."""
    group = number(flags, "--offload-group-size")
    return min(1, (number(flags, "--offload-num-in-group") or 1) / group) if group else 0
