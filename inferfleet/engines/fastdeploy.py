"""PaddlePaddle's FastDeploy, on Gaudi and NVIDIA."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from inferfleet.accelerators.base import listed
from inferfleet.engines import cuda, habana
from inferfleet.engines.base import Engine, Launch, Needs, Offline, Placement
from inferfleet.engines.fastdeploy_speculation import (
    SPECULATION,
    fakes_acceptance,
    speculation_doubts,
    speculation_flags,
)
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.engines.settings import (
    SECRET_FLAG,
    card_variables,
    count,
    internal_ports,
    own_keys,
    plain_env,
    python_version_query,
    request_room,
    served_name,
    share,
    sized_for,
)
from inferfleet.errors import Doubt, SettingError
from inferfleet.fleet import Service, Workload

DEFAULT_VERSION = "2.4.0"
GAUDI_SOFTWARE = "1.22"
# Where the vendor's Gaudi image has its packages.
USUAL_SITE = "/usr/local/lib/python3.10/dist-packages"
# What the engine is sized for, where the fleet file does not say.
USUAL_WORKLOAD = Workload(input_tokens=2048, output_tokens=1024, concurrency=128)

FLAGS = FlagHistory(
    "FastDeploy",
    oldest="2.3",
    newest="2.6",
    reserved={
        **own_keys(model="--model", port="--port", bind="--host", api_key="--api-key"),
        **own_keys(served_name="--served-model-name", tensor_parallel="--tensor-parallel-size"),
        **own_keys(task="--runner", replicas="--data-parallel-size"),
        "--config": "its settings could not be checked. Write them under args.",
        "--scheduler-password": SECRET_FLAG,
        "--use-cudagraph": "gone since 2.3. Set use_cudagraph in graph-optimization-config.",
    },
    synonyms=(("--tensor-parallel-size", "-tp", "--tp"),),
)
_PORT_FLAGS = ("--metrics-port", "--engine-worker-queue-port", "--cache-queue-port")
# Prefix caching would multiply the shapes to warm up.
_GAUDI_FLAGS = {"--block-size": 128, "--kv-cache-ratio": "0.991", "--enable-prefix-caching": False}
# The completions route drops these fields in silence.
_CHAT_FIELDS = {"reasoning_max_tokens", "chat_template_kwargs"}
_CAPABILITIES = ("8.0", "8.6", "8.9", "9.0")


def launch(service: Service, placement: Placement) -> Launch:
    known = FLAGS.at(service, placement, DEFAULT_VERSION)
    given, on_gaudi = known.read(service), placement.hardware.kind == "gaudi"
    workload = sized_for(service.workload, USUAL_WORKLOAD)
    ports = internal_ports(service, placement, _PORT_FLAGS, given)
    if given.get("--controller-port") not in (None, "-1"):
        ports |= internal_ports(service, placement, ("--controller-port",), given)
    flags = _defaults(service, placement, workload)
    variables = {"DO_NOT_TRACK": "1", "FD_LOG_DIR": f"{placement.work}/log"}
    if on_gaudi:
        flags |= _GAUDI_FLAGS
        variables |= _gaudi_variables(service, placement, workload, flags | given)
    else:
        variables |= card_variables(placement)
    env = plain_env(variables, service)
    if on_gaudi:
        flags["--num-gpu-blocks-override"] = _kv_blocks(workload, flags | given, env)
    flags |= given | ports
    flags |= speculation_flags(flags, known, placement)
    _check(service, known, flags, env)
    return Launch(
        argv=("python", "-m", "fastdeploy.entrypoints.openai.api_server", *known.words(flags)),
        env=env,
        internal_ports=ports,
        # Its key is ftok() of the port, which keeps eight bits.
        claims=(f"System V message queue {ports['--engine-worker-queue-port'] % 256}",),
        dialect=_dialect(service, on_gaudi),
        caveats=("the acceptance rate is faked",) if fakes_acceptance(flags) else (),
        needs=_needs(placement, flags),
        doubts=(*known.doubts(flags), *_doubts(service, placement, flags, env)),
    )


def _defaults(service: Service, placement: Placement, workload: Workload) -> dict[str, Any]:
    return {
        "--model": placement.model,
        "--served-model-name": served_name(service),
        "--host": service.bind,
        "--port": placement.port,
        **dict.fromkeys(_PORT_FLAGS),
        "--tensor-parallel-size": len(placement.cards),
        "--runner": service.task == "embed" and "pooling",
        "--quantization": service.quantization,
        "--max-model-len": request_room(workload),
        "--max-num-seqs": workload.concurrency,
        # Its own limit is 512, beyond which a request gets 429 and no place in a queue.
        "--max-concurrency": service.workload.concurrency > 256 and 2048,
    }


def _gaudi_variables(
    service: Service, placement: Placement, workload: Workload, flags: Mapping[str, Any]
) -> dict[str, str]:
    block = count(flags, "--block-size") or 64
    path, installed = service.runtime.path, placement.installed
    if installed and not installed.site:
        raise SettingError("it lacks Paddle's Gaudi plug-in. Install paddle_intel_hpu.", "runtime")
    site = installed.site if installed else path and f"{path}/lib/python3.10/site-packages"
    kernels = f"{site or USUAL_SITE}/paddle_custom_device/intel_hpu/libcustom_tpc_perf_lib.so"
    return habana.log_variables(placement) | {
        "GC_KERNEL_PATH": f"{kernels}:/usr/lib/habanalabs/libtpc_kernels.so",
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_XCCL_BACKEND": "intel_hpu",
        # Paddle's launcher renumbers the chosen cards by their place in this list.
        "INTEL_HPU_VISIBLE_DEVICES": listed(range(8)),
        "HPU_VISIBLE_DEVICES": listed(placement.cards),
        "FD_ATTENTION_BACKEND": "HPU_ATTN",
        "ENABLE_V1_KVCACHE_SCHEDULER": "1",
        "FD_ENC_DEC_BLOCK_NUM": str(math.ceil(workload.output_tokens / block)),
        "HPU_WARMUP_BUCKET": "1",
        "HPU_WARMUP_MODEL_LEN": str(block * _blocks_per_request(workload, block)),
        "HPU_PERF_BREAKDOWN_SYNC_MODE": "1",
        # Some hosts set this to a word, which FastDeploy cannot parse.
        "HABANA_PROFILE": "0",
        "FLAGS_intel_hpu_recipe_cache_num": "20480",
        # With true it empties the folder at each start.
        "FLAGS_intel_hpu_recipe_cache_config": f"{placement.cache},false,20480",
    }


def _blocks_per_request(workload: Workload, block: int) -> int:
    return math.ceil((workload.input_tokens + workload.output_tokens) / block)


def _kv_blocks(workload: Workload, flags: Mapping[str, Any], env: Mapping[str, str]) -> int:
    sequences = count(flags, "--max-num-seqs") or workload.concurrency
    per_request = _blocks_per_request(workload, count(flags, "--block-size") or 64)
    # The older scheduler, which 2.4 forces on Gaudi, may use only this share of them.
    least = math.ceil(_least_blocks(flags, env) / (share(flags, "--kv-cache-ratio") or 0.75))
    return max(per_request * sequences, least)


def _least_blocks(flags: Mapping[str, Any], env: Mapping[str, str]) -> int:
    """It asserts at start that the longest request fits, with the reserve for its output."""
    longest, block = count(flags, "--max-model-len") or 2048, count(flags, "--block-size") or 64
    return longest // block + (count(env, "FD_ENC_DEC_BLOCK_NUM", under="env") or 2)


def _check(
    service: Service, known: FlagSet, flags: Mapping[str, Any], env: Mapping[str, str]
) -> None:
    if service.api_key and "--api-key" not in known:
        raise SettingError(f"{known.title} has no keys. Remove it, or use 2.4.", "api_key")
    most = 512 if known.version >= (2, 6) else 256
    if (count(flags, "--max-num-seqs") or 0) > most:
        given = "--max-num-seqs" in service.args
        raise SettingError(
            f"{known.title} runs at most {most} sequences. Set max-num-seqs in args to that.",
            *(("args", "--max-num-seqs") if given else ("workload", "concurrency")),
        )
    blocks, least = count(flags, "--num-gpu-blocks-override"), _least_blocks(flags, env)
    if blocks and blocks < least:
        message = f"the longest request needs {least} blocks. Raise this, or lower max-model-len."
        raise SettingError(message, "args", "--num-gpu-blocks-override")


def _dialect(service: Service, on_gaudi: bool) -> dict[str, Any]:
    if service.task == "embed":
        return {"api": "embeddings"}
    return {
        "chat": bool(_CHAT_FIELDS & set(service.request)),
        # It has no ignore_eos, and takes a temperature of 0 for 1.
        "min_tokens": True,
        "greedy": {"top_p": 0},
        # One token more than was warmed up would compile a new graph in mid-benchmark.
        "prompts": "ids" if on_gaudi else "words",
    }


def _needs(placement: Placement, flags: Mapping[str, Any]) -> Needs:
    on_gaudi = placement.hardware.kind == "gaudi"
    blocks, block = count(flags, "--num-gpu-blocks-override"), count(flags, "--block-size") or 64
    quantization = str(flags.get("--quantization") or "")
    draft = str((flags.get(SPECULATION) or {}).get("model"))
    inside = draft.removeprefix(f"{placement.model}/")
    return Needs(
        shards=len(placement.cards),
        context=count(flags, "--max-model-len") or 2048,
        spare_tokens=1,
        kv_tokens=blocks and blocks * block,
        memory_share=1 if blocks else share(flags, "--gpu-memory-utilization") or 0.9,
        weight_bits=next((bits for bits in (2, 4, 8) if str(bits) in quantization), None),
        model_folder=(inside, SPECULATION) if inside != draft else None,
        driver_floor=None if on_gaudi else "535",
        drivers=(GAUDI_SOFTWARE,) if on_gaudi else (),
    )


def _doubts(
    service: Service, placement: Placement, flags: Mapping[str, Any], env: Mapping[str, str]
) -> Iterator[Doubt]:
    yield from speculation_doubts(flags, placement)
    capability = placement.hardware.capability
    if capability and capability not in _CAPABILITIES:
        made_for = ", ".join(_CAPABILITIES)
        yield ("engine",), f"its wheels are for compute capability {made_for}, not {capability}."
    length = service.workload.input_tokens + service.workload.output_tokens
    if length > (count(env, "HPU_WARMUP_MODEL_LEN", under="env") or length):
        advice = f"the workload's {length} tokens would compile graphs while serving. Raise it."
        yield ("env", "HPU_WARMUP_MODEL_LEN"), advice
    if "FD_LOG_DIR" in service.env:
        yield (
            ("env", "FD_LOG_DIR"),
            "its logs are collected and searched only in their usual place.",
        )
    if service.api_key and service.open_internal_ports:
        yield ("open_internal_ports",), "/config-info on the metrics port gives away the key."


ENGINE = Engine(
    launch=launch,
    packages=lambda service: (),
    model_format="any",
    key_variable="FD_API_KEY",
    health_route="/health",
    fixed_length={},
    accelerators=("gaudi", "nvidia"),
    tasks=("generate", "embed"),
    version_query=python_version_query(
        "python", ["fastdeploy-intel-hpu", "fastdeploy-gpu"], site_of="paddle_custom_device"
    ),
    opens_ports=True,
    open_routes="/update_model_weight, /clear_load_weight, /load, /ping and /health",
    log_folder="log",
    # Not backup_env.*.json, which holds the secrets.
    logs=("workerlog.*", "launch_*.log", "*_error.log"),
    failures={
        r"total number of blocks cannot be less than zero|replace the machine with larger GPU": (
            "the weights leave no room for a KV cache. Use more cards, or quantization."
        ),
        r"increase num_gpu_blocks_override": "too few KV blocks. Lower max-model-len in args.",
        r"is already in use\.": "one of its four ports is taken.",
        r"Invalid attention backend": "FD_ATTENTION_BACKEND is not for this hardware.",
        r"are not supported for now": "this FastDeploy does not know the model's architecture.",
        r"Unknown model format": "the model's config.json names no dtype.",
        r"No module named 'paddlenlp_ops'": "this FastDeploy also needs the paddlenlp_ops wheel.",
        r"Launch cache transfer manager failed": "the prefix cache's helper died. Turn it off.",
        **cuda.FAILURES,
        **habana.FAILURES,
        r"Failed to launch worker processes": "a worker died while loading; workerlog.* says why.",
    },
    speculation_counters=(
        "fastdeploy:spec_decode_num_accepted_tokens_total",
        "fastdeploy:spec_decode_num_draft_tokens_total",
    ),
    offline=Offline("python", "with_fastdeploy.py", ("generate",)),
)
