"""PaddlePaddle's FastDeploy, on Gaudi and NVIDIA."""

import re
from collections.abc import Iterator
from typing import Any

from inferfleet.engines import cuda, habana, parallel, settings
from inferfleet.engines.base import Engine, Launch, Needs, Offline, PathFlag, Placement, Wheels
from inferfleet.engines.fastdeploy import gaudi, ranks
from inferfleet.engines.fastdeploy.sizes import size
from inferfleet.engines.fastdeploy.speculation import (
    SPECULATION,
    fakes_acceptance,
    speculation_flags,
    speculation_warnings,
)
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service, Workload

DEFAULT_VERSION = "2.4.0"
# What the engine is sized for, where the fleet file does not say.
USUAL_WORKLOAD = Workload(input_tokens=2048, output_tokens=1024, concurrency=128)

FLAGS = FlagHistory(
    "FastDeploy",
    oldest="2.3",
    newest="2.6",
    reserved={
        **settings.own_keys(model="--model", port="--port", bind="--host", api_key="--api-key"),
        **settings.own_keys(
            served_name="--served-model-name", tensor_parallel="--tensor-parallel-size"
        ),
        **settings.own_keys(task="--runner", replicas="--data-parallel-size"),
        "--config": settings.CONFIG_FLAG,
        "--scheduler-password": settings.SECRET_FLAG,
        "--use-cudagraph": "gone since 2.3. Set use_cudagraph in graph-optimization-config.",
    },
    synonyms=(("--tensor-parallel-size", "-tp", "--tp"),),
)
_PORT_FLAGS = ("--metrics-port", "--engine-worker-queue-port", "--cache-queue-port")
# The completions route drops these fields in silence.
_CHAT_FIELDS = {"reasoning_max_tokens", "chat_template_kwargs"}
_USUAL_BATCHED_TOKENS = 8192
_CAPABILITIES = ("8.0", "8.6", "8.9", "9.0")


def launch(service: Service, placement: Placement) -> Launch:
    known = FLAGS.at(service, placement, DEFAULT_VERSION)
    given, on_gaudi = known.read(service), placement.on_gaudi
    workload = settings.sized_for(service.workload, USUAL_WORKLOAD)
    ports = settings.internal_ports(service, placement, _PORT_FLAGS, given)
    if given.get("--controller-port") not in (None, "-1"):
        ports |= settings.internal_ports(service, placement, ("--controller-port",), given)
    flags = _defaults(service, placement, workload)
    variables = {"DO_NOT_TRACK": "1", "FD_LOG_DIR": f"{placement.work}/log"}
    old = gaudi.has_old_scheduler(known, settings.plain_env({}, service), on_gaudi)
    if on_gaudi:
        flags |= settings.tuned(service, gaudi.FLAGS)
        variables |= gaudi.variables(service, placement, workload, flags | given, old)
    else:
        variables |= settings.card_variables(placement)
    if placement.rank:
        variables |= parallel.variables(placement)
    env = settings.plain_env(variables, service)
    if on_gaudi and service.defaults:
        flags["--num-gpu-blocks-override"] = gaudi.kv_blocks(workload, flags | given, env, old)
    if (most := _most_batched_tokens(flags | given)) < _USUAL_BATCHED_TOKENS:
        flags["--max-num-batched-tokens"] = most
    flags |= given | ports
    flags |= ranks.flags(placement, flags)
    flags |= speculation_flags(flags, known, placement)
    _check(service, known, flags, on_gaudi)
    _check_batched_tokens(known, flags, env, on_gaudi)
    gaudi.check_blocks(known, flags, env, on_gaudi)
    return Launch(
        argv=("python", "-m", "fastdeploy.entrypoints.openai.api_server", *known.words(flags)),
        env=env,
        internal_ports=ports,
        # Its key is ftok() of the port, which keeps eight bits.
        claims=(f"System V message queue {ports['--engine-worker-queue-port'] % 256}",),
        dialect=_dialect(service, on_gaudi),
        caveats=("the acceptance rate is faked",) if fakes_acceptance(flags) else (),
        needs=_needs(placement, flags),
        warnings=(
            *known.warnings(flags),
            *_warnings(service, placement, flags, env),
            *ranks.warnings(placement, known, flags),
            *parallel.warnings(service, placement),
        ),
    )


def _defaults(service: Service, placement: Placement, workload: Workload) -> dict[str, Any]:
    connections = 2 * service.workload.concurrency
    sizes = {
        "--max-model-len": settings.request_room(workload, placement.context),
        "--max-num-seqs": workload.concurrency,
        # Its own limit is 512, beyond which a request gets 429 and no place in a queue.
        "--max-concurrency": connections > 512 and max(2048, connections),
    }
    return {
        "--model": placement.model,
        "--served-model-name": settings.served_name(service),
        "--host": service.bind,
        "--port": placement.port,
        **dict.fromkeys(_PORT_FLAGS),
        "--tensor-parallel-size": len(placement.cards),
        "--runner": service.task == "embed" and "pooling",
        "--quantization": settings.quantization(service),
        # Otherwise gunicorn kills the requests in flight at SIGTERM.
        "--timeout-graceful-shutdown": 60,
        **settings.tuned(service, sizes),
        **settings.card_share(service, "--gpu-memory-utilization"),
    }


def _most_batched_tokens(flags: settings.Flags) -> int:
    """FastDeploy asserts this limit, even on its own default."""
    return size(flags, "--max-model-len") * size(flags, "--max-num-seqs")


def _check(service: Service, known: FlagSet, flags: settings.Flags, on_gaudi: bool) -> None:
    if on_gaudi and service.task == "embed":
        raise SettingError("FastDeploy cannot embed on Gaudi. Use vllm.", "task")
    # It starts its workers through a shell, and does not quote the path.
    path = str(flags["--model"])
    if path == service.model.location and (found := re.search(r"""[\s;&|<>()$`"'\\]""", path)):
        message = f"FastDeploy cannot load from a path with {found[0]!r}. Name a link to it."
        raise SettingError(message, "model")
    if not service.spans_hosts and "," in str(flags.get("--ips")):
        raise SettingError(parallel.BY_HAND, "args", "--ips")
    if service.api_key and "--api-key" not in known:
        raise SettingError(f"{known.title} has no keys. Remove it, or use 2.4.", "api_key")
    most = 512 if known.version >= (2, 6) else 256
    if size(flags, "--max-num-seqs") > most:
        given = "--max-num-seqs" in service.args
        raise SettingError(
            f"{known.title} runs at most {most} sequences. Set max-num-seqs in args to that.",
            *(("args", "--max-num-seqs") if given else ("workload", "concurrency")),
        )


def _check_batched_tokens(
    known: FlagSet, flags: settings.Flags, env: settings.Env, on_gaudi: bool
) -> None:
    """A step must hold a token of each sequence, and a block or a whole prompt."""
    least = size(flags, "--max-num-seqs")
    speculation = flags[SPECULATION] or {}
    if known.version >= (2, 6) and speculation.get("method") not in (None, "naive"):
        least *= 1 + speculation.get("num_speculative_tokens", 1)
    chunks_anyway = not on_gaudi and env.get("FD_DISABLE_CHUNKED_PREFILL") != "1"
    if flags.get("--enable-chunked-prefill") or chunks_anyway:
        least = max(least, size(flags, "--block-size"))
    elif gaudi.has_old_scheduler(known, env, on_gaudi):
        least = max(least, size(flags, "--max-model-len"))
    batched, most = settings.count(flags, "--max-num-batched-tokens"), _most_batched_tokens(flags)
    if batched and not least <= batched <= most:
        message = f"write a number from {least} to {most}."
        raise SettingError(message, "args", "--max-num-batched-tokens")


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


def _needs(placement: Placement, flags: settings.Flags) -> Needs:
    blocks, block = settings.count(flags, "--num-gpu-blocks-override"), size(flags, "--block-size")
    method = str(flags.get("--quantization") or "")
    draft = str((flags.get(SPECULATION) or {}).get("model"))
    inside = draft.removeprefix(f"{placement.model}/")
    return Needs(
        shards=flags["--tensor-parallel-size"],
        context=size(flags, "--max-model-len"),
        spare_tokens=1,
        kv_tokens=blocks and blocks * block,
        memory_share=1 if blocks else settings.share(flags, "--gpu-memory-utilization") or 0.9,
        weight_bits=next((bits for bits in (2, 4, 8) if str(bits) in method), None),
        model_folder=(inside, SPECULATION) if inside != draft else None,
        driver_floor=None if placement.on_gaudi else "535",
        drivers=(gaudi.SOFTWARE,) if placement.on_gaudi else (),
    )


def _warnings(
    service: Service, placement: Placement, flags: settings.Flags, env: settings.Env
) -> Iterator[SettingWarning]:
    yield from settings.revision_warnings(service, flags)
    yield from speculation_warnings(flags, placement)
    # worker/gpu_worker.py, determine_available_memory.
    is_sized = bool(flags.get("--num-gpu-blocks-override"))
    yield from settings.neighbour_warnings(
        service, is_sized, "Set num-gpu-blocks-override in args."
    )
    capability = placement.hardware.capability
    if capability and capability not in _CAPABILITIES:
        made_for = ", ".join(_CAPABILITIES)
        yield ("engine",), f"its wheels are for compute capability {made_for}, not {capability}."
    length = service.workload.input_tokens + service.workload.output_tokens
    if length > (settings.count(env, "HPU_WARMUP_MODEL_LEN", under="env") or length):
        advice = f"the workload's {length} tokens would compile graphs while serving. Raise it."
        yield ("env", "HPU_WARMUP_MODEL_LEN"), advice
    if "FD_LOG_DIR" in service.env:
        advice = "its logs are collected and searched only in their usual place."
        yield ("env", "FD_LOG_DIR"), advice
    if service.api_key and service.open_internal_ports:
        yield ("open_internal_ports",), "/config-info on the metrics port gives away the key."


ENGINE = Engine(
    launch=launch,
    key_variable="FD_API_KEY",
    accelerators=("gaudi", "nvidia"),
    tasks=("generate", "embed"),
    version_query=settings.python_version_query(
        "python", ["fastdeploy-intel-hpu", "fastdeploy-gpu"], site_of="paddle_custom_device"
    ),
    wheels=Wheels(
        {
            "fastdeploy-intel-hpu": ("paddlepaddle", "paddle-intel-hpu"),
            "fastdeploy-gpu": ("paddlepaddle-gpu",),
        },
        imports=("paddle", "fastdeploy"),
    ),
    opens_ports=True,
    open_routes="/update_model_weight, /clear_load_weight, /load, /ping and /health",
    log_folder="log",
    # Not backup_env.*.json, which holds the secrets.
    logs=("workerlog.*", "launch_*.log", "*_error.log"),
    failures={
        r"total number of blocks cannot be less than zero|replace the machine with larger GPU": (
            settings.NO_ROOM_FOR_CACHE
        ),
        r"increase num_gpu_blocks_override": "too few KV blocks. Lower max-model-len in args.",
        r"is already in use\.": "one of its four ports is taken.",
        r"Invalid attention backend": "FD_ATTENTION_BACKEND is not for this hardware.",
        r"are not supported for now": "this FastDeploy does not know the model's architecture.",
        r"Unknown model format": "the model's config.json names no dtype.",
        r"No module named 'paddlenlp_ops'": "this FastDeploy also needs the paddlenlp_ops wheel.",
        r"No module named 'pip'": "PaddleFormers imports pip. Add pip to the runtime's packages.",
        r"No module named 'orjson'": "FastDeploy imports orjson. Add it to the runtime's packages.",
        r"'paddle' has no attribute 'enable_compat'": (
            "this FastDeploy needs Paddle 3.3, or torch beside an older one."
        ),
        r"cannot import name 'swiglu' from 'paddle": (
            "this PaddleFormers needs Paddle 3.3. With an older one, use paddleformers==0.4.0."
        ),
        r"hybrid_configs is not a attribute": (
            "this Paddle does not work with protobuf 7. Add protobuf<7 to the runtime's packages."
        ),
        r"Launch cache transfer manager failed": "the prefix cache's helper died. Turn it off.",
        r"must be divisible by num_nodes": "this release cannot span hosts in this way. Use 2.4.",
        **parallel.FAILURES,
        **cuda.FAILURES,
        **habana.FAILURES,
        r"Failed to launch worker processes": "a worker died while loading; workerlog.* says why.",
    },
    speculation_counters=(
        "fastdeploy:spec_decode_num_accepted_tokens_total",
        "fastdeploy:spec_decode_num_draft_tokens_total",
    ),
    offline=Offline("python", "with_fastdeploy.py", ("generate",)),
    path_flags=(
        PathFlag(("--chat-template", "--tokenizer", "--tool-parser-plugin")),
        # A relative path there starts at the model's folder.
        PathFlag((SPECULATION,), "model", sources=()),
    ),
    spans_hosts=True,
)
