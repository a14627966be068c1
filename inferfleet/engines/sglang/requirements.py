"""What a launch of SGLang asks of the cards, their driver and the model."""

from inferfleet.engines import cuda
from inferfleet.engines.base import Needs, Placement
from inferfleet.engines.settings import Env, Flags, count, number, share
from inferfleet.engines.sglang.options import attention_groups, length
from inferfleet.fleet import Service

# That of PyPI's wheels, in every release that was read.
_CUDA = "13.0"
_EIGHT_BITS = ("fp8", "mxfp8", "modelopt_fp8", "w8a8_fp8", "w8a8_int8")


def needs(service: Service, placement: Placement, flags: Flags, env: Env) -> Needs:
    on_cards, release = placement.hardware.kind == "nvidia", placement.cuda or _CUDA
    groups, cache_type = attention_groups(service), str(flags.get("--kv-cache-dtype"))
    memory_share = share(flags, "--mem-fraction-static") or service.card_share or 1
    # Attention groups split the heads and the experts differently.
    is_elsewhere = groups > 1 or flags.get("--offload-group-size") or flags.get("--kt-weight-path")
    stretching = env.get("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    return Needs(
        shards=max(1, (count(flags, "--tp-size") or 1) // groups),
        stages=count(flags, "--pp-size") or 1,
        context=length(flags, "--context-length"),
        context_flag="--context-length",
        stretches_context=bool(stretching or flags.get("--json-model-override-args")),
        kv_bytes=1 if any(word in cache_type for word in ("fp8", "fp4", "int8")) else 2,
        memory_share=None if is_elsewhere else memory_share,
        weight_bits=_weight_bits(flags),
        driver_floor=cuda.driver_floor(release) if on_cards else None,
        drivers=(cuda.paired_driver(release),) if on_cards else (),
        offloaded_bytes=number(flags, "--cpu-offload-gb") * 2**30,
        compiles="always" if on_cards else None,
    )


def _weight_bits(flags: Flags) -> int | None:
    """Where a method's width is not known, the least, so that nothing is refused wrongly."""
    method = flags.get("--quantization")
    if not method or method == "unquant":
        return None
    return 8 if method in _EIGHT_BITS else 4
