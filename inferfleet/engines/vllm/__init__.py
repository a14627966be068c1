"""vLLM on NVIDIA, on Gaudi through its plug-in, and on the CPU."""

from collections.abc import Iterator
from typing import Any

from inferfleet.engines import cuda, habana, parallel, settings
from inferfleet.engines.base import Engine, Launch, Offline, Placement, Wheels
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.vllm import kernels, ranks
from inferfleet.engines.vllm.options import FLAGS, PATH_FLAGS, card_groups, length, user_flags
from inferfleet.engines.vllm.requirements import needs
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service

DEFAULT_VERSIONS = {"cpu": "0.35.0", "gaudi": "0.26.0", "nvidia": "0.35.0"}
SEQUENCES = 256
CPU_CACHE_GIB = 4
# The most that vLLM's own recipes give a GB10.
SHARED_MEMORY_SHARE = 0.8

# Gaudi's kernels for these go by other names, and it refuses the usual ones.
_ON_GAUDI = {"awq": "awq_hpu", "gptq": "gptq_hpu"}


def launch(service: Service, placement: Placement) -> Launch:
    known = FLAGS.at(service, placement, DEFAULT_VERSIONS[placement.hardware.kind])
    given = user_flags(service, known)
    ranks.check(service, known, given)
    ports = ranks.ports(service, placement, given)
    flags = _defaults(service, placement, known) | given | ranks.flags(placement) | ports
    env = settings.plain_env(_variables(service, placement, known, flags), service)
    _check(service, placement, known, flags)
    return Launch(
        argv=("vllm", "serve", placement.model, *known.words(flags)),
        env=env,
        internal_ports=ports,
        dialect=service.dialect,
        needs=needs(service, placement, known, flags, env),
        warnings=(
            *known.warnings(flags),
            *settings.revision_warnings(service, flags),
            *_warnings(service, placement, flags),
            *parallel.warnings(service, placement),
            *kernels.vocabulary_warnings(service, placement, known),
            *kernels.warnings(service, placement, known, flags, env),
        ),
        tls=bool(flags.get("--ssl-certfile")),
    )


def _defaults(service: Service, placement: Placement, known: FlagSet) -> dict[str, Any]:
    kind, split = placement.hardware.kind, parallel.split(service, placement, card_groups(service))
    shards = split.tensor if placement.cards or placement.rank else 0
    flags = settings.server_flags(service, placement)
    if service.task != "generate":
        flags |= _pooling_flags(service, known) | {"--tensor-parallel-size": shards > 1 and shards}
    else:
        sizes = {
            # From 0.34 the cache grows into whatever is left, and a value would only cap it.
            "--gpu-memory-utilization": kind == "nvidia" and known.version < (0, 34) and "0.92",
            "--max-num-seqs": max(SEQUENCES, service.workload.concurrency),
            "--kv-cache-dtype": "auto",
        }
        flags |= {"--tensor-parallel-size": shards or None, **settings.tuned(service, sizes)}
    if split.pipeline > 1:
        flags["--pipeline-parallel-size"] = split.pipeline
    if kind == "gaudi" and service.quantization in _ON_GAUDI:
        flags["--quantization"] = _ON_GAUDI[service.quantization]
    if kind == "gaudi" and service.task == "generate":
        flags |= _gaudi_flags(service, placement)
    if "--shutdown-timeout" in known:
        # Otherwise SIGTERM aborts the requests in flight, and can hang on an open stream.
        flags["--shutdown-timeout"] = 60
    return flags | settings.card_share(service, "--gpu-memory-utilization")


def _pooling_flags(service: Service, known: FlagSet) -> dict[str, Any]:
    if "--runner" in known:
        return {"--runner": "pooling"}
    if service.task == "rerank":
        return {"--task": "score"}
    return {"--task": "embedding" if known.version < (0, 7) else "embed"}


def _gaudi_flags(service: Service, placement: Placement) -> dict[str, Any]:
    """Every shape up to these limits is compiled at start, so they follow the workload."""
    workload = service.workload
    flags: dict[str, Any] = {
        "--block-size": 128,
        "--max-model-len": settings.request_room(workload, placement.context),
    }
    if "concurrency" in workload.model_fields_set:
        flags["--max-num-seqs"] = workload.concurrency
    flags = settings.tuned(service, flags)
    if service.quantization == "fp8" and service.env.get("QUANT_CONFIG"):
        # vLLM refuses any method but the checkpoint's own, and the plug-in goes by the variable.
        method = None if placement.is_quantized else "inc"
        flags |= {"--quantization": method, "--kv-cache-dtype": "fp8_inc"}
    return flags


def _variables(
    service: Service, placement: Placement, known: FlagSet, flags: settings.Flags
) -> dict[str, str]:
    kind = placement.hardware.kind
    env = settings.card_variables(placement) | {
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # Its own limit is ten minutes. rollout.ready_timeout is the one that should count.
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
        "VLLM_HOST_IP": placement.rank.address if placement.rank else "127.0.0.1",
        **parallel.variables(placement),
    }
    if _uses_ray(placement, known, flags):
        # vLLM would wait for a Ray node of this address, and Ray goes by the host's own.
        del env["VLLM_HOST_IP"]
    if kind == "nvidia":
        env |= kernels.variables(service, placement, known, flags)
    if kind == "gaudi":
        env |= habana.bridge_variables(placement)
    if kind == "cpu":
        env["VLLM_TARGET_DEVICE"] = "cpu"
        # Left alone it takes most of the host's memory. The variable overrides the flags, which
        # the CPU heeds from 0.20.
        is_sized = flags.get("--kv-cache-memory-bytes") or flags.get("--gpu-memory-utilization")
        if not is_sized or known.version < (0, 20):
            env["VLLM_CPU_KVCACHE_SPACE"] = str(CPU_CACHE_GIB)
    return env


def _uses_ray(placement: Placement, known: FlagSet, flags: settings.Flags) -> bool:
    needs_ray = placement.on_gaudi and known.version < (0, 7)
    usual = "ray" if needs_ray and len(placement.cards) > 1 else None
    workers = flags.get("--distributed-executor-backend") or usual
    return "ray" in (workers, flags.get("--data-parallel-backend"))


def _warnings(
    service: Service, placement: Placement, flags: settings.Flags
) -> Iterator[SettingWarning]:
    memory_share = settings.share(flags, "--gpu-memory-utilization") or 1
    if placement.hardware.shares_memory and memory_share > SHARED_MEMORY_SHARE:
        message = (
            "this card uses the host's own memory, of which vLLM would leave Linux too little."
        )
        advice = f"Set this to {SHARED_MEMORY_SHARE} or less."
        yield ("args", "--gpu-memory-utilization"), f"{message} {advice}"
    if memory_share > (service.card_share or 1):
        yield ("args", "--gpu-memory-utilization"), "this is more than card_share. Remove it."
    if service.batch and (settings.count(flags, "--data-parallel-size") or 1) > 1:
        yield ("batch",), "vLLM's offline API refuses data-parallel-size. Use replicas instead."
    yield from settings.config_warnings(flags)


def _check(service: Service, placement: Placement, known: FlagSet, flags: settings.Flags) -> None:
    if service.batch and service.task == "embed" and known.version < (0, 6, 5):
        raise SettingError("vLLM embeds offline from 0.6.5 on. Use a newer one.", "batch")
    if service.task == "rerank" and known.version < (0, 7):
        raise SettingError("vLLM reranks from 0.7 on. Use a newer one.", "task")
    has_stages = (settings.count(flags, "--pipeline-parallel-size") or 1) > 1
    if placement.rank and not placement.cards and has_stages and flags.get("--enforce-eager"):
        # It skips the warm-up that makes a stage's buffers: v1/worker/cpu_model_runner.py.
        message = "on the CPU, a pipeline dies at its first request with this. Remove it."
        raise SettingError(message, "args", "--enforce-eager")
    # entrypoints/openai/cli_args.py, validate_parsed_serve_args.
    has_parser = flags.get("--tool-call-parser") or flags.get("--config")
    if flags.get("--enable-auto-tool-choice") and not has_parser:
        message = "vLLM does not start with this flag alone. Add tool-call-parser."
        raise SettingError(message, "args", "--enable-auto-tool-choice")
    if flags.get("--ssl-keyfile") and not flags.get("--ssl-certfile"):
        raise SettingError(
            "a key needs its certificate. Add ssl-certfile.", "args", "--ssl-keyfile"
        )
    if str(flags.get("--ssl-cert-reqs")) == "2":
        message = "inferfleet has no client certificate to verify the server with. Use api_key."
        raise SettingError(message, "args", "--ssl-cert-reqs")
    batched, sequences = (
        length(flags, "--max-num-batched-tokens"),
        settings.count(flags, "--max-num-seqs"),
    )
    if batched and sequences and batched < sequences:
        message = f"must be at least max-num-seqs, which is {sequences}."
        raise SettingError(message, "args", "--max-num-batched-tokens")


ENGINE = Engine(
    launch=launch,
    key_variable="VLLM_API_KEY",
    fixed_length={"ignore_eos": True},
    accelerators=("cpu", "gaudi", "nvidia"),
    tasks=("generate", "embed", "rerank"),
    card_groups=card_groups,
    version_query=settings.python_version_query("python3", ["vllm"], site_of="vllm"),
    wheels=Wheels({"vllm": ()}, imports=("torch", "vllm")),
    opens_ports=True,
    open_routes=(
        "any route outside /v1, /v2, /inference and /cohere, though /invocations, "
        "/generative_scoring, /pooling, /score and /rerank run the model"
    ),
    failures={
        r"is less than desired [CG]PU memory": (
            "something else is using the memory. Stop it, or lower gpu-memory-utilization."
        ),
        r"larger than the (available KV cache memory|maximum number of tokens that can be)": (
            "the KV cache cannot hold one full request. Enlarge it, or lower max-model-len."
        ),
        r"No available memory for the cache blocks": settings.NO_ROOM_FOR_CACHE,
        r"User-specified max_model_len": "max-model-len is more than the model allows. Lower it.",
        r"must be divisible by tensor parallel size": "tensor_parallel does not divide its heads.",
        r"Insufficient space in /dev/shm": "/dev/shm is too small. Enlarge it.",
        **settings.REMOTE_CODE_FAILURE,
        r"Failed to find C compiler|Python\.h: No such file": (
            "it compiles kernels at start. Install gcc and Python's headers."
        ),
        r"Could not find nvcc|No such file or directory: '(nvcc|ninja)'": (
            "FlashInfer needs nvcc and ninja. Install them, or set VLLM_USE_FLASHINFER_SAMPLER=0."
        ),
        r"(?i)failed to download or load vocab": (
            "it cannot download gpt-oss's vocabulary. Use vLLM 0.31 or newer."
        ),
        r"(Permission denied|Read-only file system): '\S*/(site|dist)-packages/": (
            "it writes into its own packages. For an image, set runtime.root: true."
        ),
        r"libcudart\.so\.\d+: cannot open": "vLLM and PyTorch are built for different CUDAs.",
        r"Failed to infer device type": "this build is not for the host's hardware.",
        r"EADDRINUSE|Address already in use": "a port that it picked was taken. Run again.",
        **parallel.FAILURES,
        **cuda.FAILURES,
        **habana.FAILURES,
    },
    speculation_counters=(
        "vllm:spec_decode_num_accepted_tokens_total",
        "vllm:spec_decode_num_draft_tokens_total",
    ),
    offline=Offline("python3", "with_vllm.py", ("generate", "embed")),
    path_flags=PATH_FLAGS,
    compiles_on=("nvidia",),
    spans_hosts=True,
    has_pipeline=True,
)
