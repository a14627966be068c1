"""FastDeploy on Gaudi: Paddle's plug-in, the shapes to warm up, and a KV cache of a fixed size."""

import math

from inferfleet.accelerators.base import listed
from inferfleet.engines import habana
from inferfleet.engines.base import Placement
from inferfleet.engines.fastdeploy.sizes import size
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Env, Flags, count, share
from inferfleet.errors import SettingError
from inferfleet.fleet import Service, Workload

SOFTWARE = "1.22"
# Where the vendor's image has its packages.
USUAL_SITE = "/usr/local/lib/python3.10/dist-packages"
# Prefix caching would multiply the shapes to warm up.
FLAGS = {"--block-size": 128, "--kv-cache-ratio": "0.991", "--enable-prefix-caching": False}
# The newer scheduler takes another reserve once a request has 12 free slots or fewer.
_LOOKAHEAD = 13


def variables(
    service: Service,
    placement: Placement,
    workload: Workload,
    flags: Flags,
    old_scheduler: bool = True,
) -> dict[str, str]:
    block = size(flags, "--block-size")
    path, installed = service.runtime.path, placement.installed
    if installed and not installed.site and not service.runtime.image:
        raise SettingError("it lacks Paddle's Gaudi plug-in. Install paddle_intel_hpu.", "runtime")
    site = installed.site if installed else path and f"{path}/lib/python3.10/site-packages"
    kernels = f"{site or USUAL_SITE}/paddle_custom_device/intel_hpu/libcustom_tpc_perf_lib.so"
    reserve = math.ceil(workload.output_tokens / block)
    # Where the user has counted the blocks, a larger reserve would not fit in them.
    if "--num-gpu-blocks-override" not in flags:
        reserve = max(reserve, _growth(workload, block, old_scheduler))
    length = workload.input_tokens + workload.output_tokens
    tuning = {
        "ENABLE_V1_KVCACHE_SCHEDULER": "1",
        "FD_ENC_DEC_BLOCK_NUM": str(reserve),
        "HPU_WARMUP_BUCKET": "1",
        "HPU_WARMUP_MODEL_LEN": str(block * math.ceil(length / block)),
        "HPU_PERF_BREAKDOWN_SYNC_MODE": "1",
    }
    return habana.log_variables(placement) | {
        "GC_KERNEL_PATH": f"{kernels}:/usr/lib/habanalabs/libtpc_kernels.so",
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_XCCL_BACKEND": "intel_hpu",
        # Paddle's launcher renumbers the chosen cards by their place in this list.
        "INTEL_HPU_VISIBLE_DEVICES": listed(range(8)),
        "HPU_VISIBLE_DEVICES": listed(placement.cards),
        "FD_ATTENTION_BACKEND": "HPU_ATTN",
        **(tuning if service.defaults else {}),
        # Some hosts set this to a word, which FastDeploy cannot parse.
        "HABANA_PROFILE": "0",
        "FLAGS_intel_hpu_recipe_cache_num": "20480",
        # With true it empties the folder at each start.
        "FLAGS_intel_hpu_recipe_cache_config": f"{placement.cache},false,20480",
    }


def _growth(workload: Workload, block: int, old_scheduler: bool) -> int:
    """The blocks that a request needs beyond those of its prompt."""
    length = workload.input_tokens + workload.output_tokens + (0 if old_scheduler else _LOOKAHEAD)
    return math.ceil(length / block) - math.ceil(workload.input_tokens / block)


def kv_blocks(workload: Workload, flags: Flags, env: Env, old_scheduler: bool = True) -> int:
    """Enough that no sequence waits or is preempted. Output gets a whole reserve at a time."""
    sequences = count(flags, "--max-num-seqs") or workload.concurrency
    block, reserve = size(flags, "--block-size"), _reserve(env)
    reserves = math.ceil(_growth(workload, block, old_scheduler) / reserve)
    if old_scheduler:
        # It takes the first with the prompt, needed or not.
        reserves = max(reserves, 1)
    per_request = math.ceil(workload.input_tokens / block) + reserves * reserve
    blocks = _in_all(per_request * sequences, flags, old_scheduler)
    return max(blocks, _least_blocks(flags, env, old_scheduler=True))


def _least_blocks(flags: Flags, env: Env, old_scheduler: bool) -> int:
    """It asserts at start that the longest request fits, with the reserve for its output."""
    longest, block = size(flags, "--max-model-len"), size(flags, "--block-size")
    return _in_all(longest // block + _reserve(env), flags, old_scheduler)


def _reserve(env: Env) -> int:
    return count(env, "FD_ENC_DEC_BLOCK_NUM", under="env") or 2


def _in_all(usable: int, flags: Flags, old_scheduler: bool) -> int:
    """The older scheduler admits requests into only a share of the blocks, rounded down."""
    ratio = (share(flags, "--kv-cache-ratio") or 0.75) if old_scheduler else 1
    blocks = math.ceil(usable / ratio)
    # In floating point the product can fall just short.
    return blocks if int(blocks * ratio) >= usable else blocks + 1


def has_old_scheduler(known: FlagSet, env: Env, on_gaudi: bool) -> bool:
    return env.get("ENABLE_V1_KVCACHE_SCHEDULER") == "0" or (on_gaudi and known.version < (2, 5))


def check_blocks(known: FlagSet, flags: Flags, env: Env, on_gaudi: bool) -> None:
    """A cache of a fixed size, which the user may also ask for on NVIDIA."""
    old = has_old_scheduler(known, env, on_gaudi)
    blocks, least = count(flags, "--num-gpu-blocks-override"), _least_blocks(flags, env, old)
    if blocks and blocks < least:
        message = f"the longest request needs {least} blocks. Raise this, or lower max-model-len."
        raise SettingError(message, "args", "--num-gpu-blocks-override")
