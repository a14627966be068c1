"""SGLang on NVIDIA and on the CPU."""

from collections.abc import Iterator
from typing import Any

from inferfleet.engines import cuda, parallel, settings
from inferfleet.engines.base import Engine, Launch, Offline, Placement, Wheels
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.sglang import ranks
from inferfleet.engines.sglang.options import FLAGS, PATH_FLAGS, card_groups, length, user_flags
from inferfleet.engines.sglang.requirements import needs
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service

DEFAULT_VERSION = "1.0.1"
KEY_VARIABLE = "SGLANG_API_KEY"
CPU_CACHE_TOKENS = 32768
# From these releases on it has /ready, and keeps its key out of its log and /server_info.
_HAS_READY, _HIDES_KEY = (0, 5, 20), (0, 5, 22)
# SGLang takes its key only as a flag. One that is added in its own process is not shown by ps.
_WITH_KEY = (
    f'import os, sys; sys.argv.append("--api-key=" + os.environ["{KEY_VARIABLE}"]); '
    "from sglang.cli.main import main; main()"
)


def launch(service: Service, placement: Placement) -> Launch:
    known = FLAGS.at(service, placement, DEFAULT_VERSION)
    given = user_flags(service, known)
    ranks.check(service, placement, given)
    ports = ranks.ports(service, placement, given)
    flags = _defaults(service, placement, given) | given | ranks.flags(placement, ports)
    env = settings.plain_env(_variables(placement, known), service)
    _check(service, known, flags)
    program = ("python3", "-c", _WITH_KEY) if service.api_key else ("sglang",)
    return Launch(
        argv=(*program, "serve", placement.model, *known.words(flags)),
        env=env,
        internal_ports=ports,
        health_route=None if known.version >= _HAS_READY else "/health",
        dialect=service.dialect,
        needs=needs(service, placement, flags, env),
        warnings=(
            *known.warnings(flags),
            *settings.revision_warnings(service, flags),
            *_warnings(service, placement, flags),
            *ranks.warnings(service, placement),
        ),
        tls=bool(flags.get("--ssl-certfile")),
    )


def _defaults(service: Service, placement: Placement, given: settings.Flags) -> dict[str, Any]:
    split, workload = parallel.split(service, placement, card_groups(service)), service.workload
    flags = settings.server_flags(service, placement) | {
        "--tp-size": split.tensor if placement.cards or placement.rank else None,
        "--pp-size": split.pipeline if split.pipeline > 1 else None,
        "--enable-metrics": True,
    }
    if service.task != "generate":
        # An encoder must read its whole input at once. With a cached prefix, BERT's embeddings are
        # silently wrong, and its reranker crashes.
        flags |= {"--is-embedding": True, "--disable-radix-cache": True}
        flags["--chunked-prefill-size"] = -1
    if not placement.cards:
        # Left alone it takes most of the host's memory, and a core while it has nothing to do.
        tokens = max(CPU_CACHE_TOKENS, settings.request_room(workload) * workload.concurrency)
        sizes = {"--max-total-tokens": tokens, "--sleep-on-idle": True}
        if given.get("--mem-fraction-static"):
            del sizes["--max-total-tokens"]
        flags |= {"--device": "cpu", **settings.tuned(service, sizes)}
    # The fraction is of what is free, so it would cut a cache of a set size by the neighbours'.
    is_sized = given.get("--max-total-tokens")
    return flags | ({} if is_sized else settings.card_share(service, "--mem-fraction-static"))


def _variables(placement: Placement, known: FlagSet) -> dict[str, str]:
    env = settings.card_variables(placement) | {
        "DO_NOT_TRACK": "1",
        # Its own limit is ten minutes. rollout.ready_timeout is the one that should count.
        "SGLANG_WARMUP_TIMEOUT": "86400",
        "SGLANG_HOST_IP": placement.rank.address if placement.rank else "127.0.0.1",
        **parallel.variables(placement),
    }
    if known.version < _HAS_READY:
        env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
    if not placement.cards:
        env["SGLANG_USE_CPU_ENGINE"] = "1"
    return env


def _warnings(
    service: Service, placement: Placement, flags: settings.Flags
) -> Iterator[SettingWarning]:
    is_sized = bool(length(flags, "--max-total-tokens"))
    yield from settings.neighbour_warnings(service, is_sized, "Set max-total-tokens in args.")
    memory_share = settings.share(flags, "--mem-fraction-static") or 0
    if memory_share > (service.card_share or 1) and not is_sized:
        yield ("args", "--mem-fraction-static"), "this is more than card_share. Remove it."
    if placement.cards and not placement.toolchain.nvcc:
        cause = "SGLang and its libraries compile kernels as it starts, and the host has no nvcc."
        yield ("runtime",), f"{cause} Install the CUDA toolkit, or use runtime.image."
    yield from settings.config_warnings(flags)


def _check(service: Service, known: FlagSet, flags: settings.Flags) -> None:
    if service.api_key and known.version < _HIDES_KEY:
        message = (
            f"{known.title} shows its key in its log and in /server_info. Use 0.5.22 or newer."
        )
        raise SettingError(message, "api_key")
    if bool(flags.get("--ssl-keyfile")) != bool(flags.get("--ssl-certfile")):
        flag = "--ssl-keyfile" if flags.get("--ssl-keyfile") else "--ssl-certfile"
        raise SettingError("TLS takes both ssl-certfile and ssl-keyfile.", "args", flag)


ENGINE = Engine(
    launch=launch,
    key_variable=KEY_VARIABLE,
    # Its /health generates a token, and takes a second or more.
    health_route="/ready",
    fixed_length={"ignore_eos": True},
    accelerators=("cpu", "nvidia"),
    tasks=("generate", "embed", "rerank"),
    card_groups=card_groups,
    version_query=settings.python_version_query("python3", ["sglang"], site_of="sglang"),
    wheels=Wheels({"sglang": ()}, imports=("torch", "sglang")),
    opens_ports=True,
    open_routes="/ready, /metrics, /health and /health_generate, though the last two run the model",
    failures={
        r"leave no GPU memory for the KV cache|Not enough memory\. Please try to increase": (
            f"{settings.NO_ROOM_FOR_CACHE} Or raise mem-fraction-static."
        ),
        r"memory capacity is unbalanced": "something else is using one of its cards. Stop it.",
        r"ValueError: .* is greater than the derived context_length": (
            "context-length is more than the model allows. Lower it."
        ),
        r"No prompt fits": "no request fits. Raise context-length or max-total-tokens.",
        r"Capture (cuda|prefill CUDA) graph failed": (
            "it could not capture its CUDA graphs. Lower mem-fraction-static or "
            "cuda-graph-max-bs-decode."
        ),
        rf"{ranks.THREADS} is not set|out of range for the \d+ {ranks.THREADS}": (
            f"it has more ranks than NUMA nodes. Name each one's cores in env.{ranks.THREADS}."
        ),
        r"'PPMissingLayer' object has no attribute": (
            "it cannot divide this model into stages, as when its embeddings are tied. "
            "Use tensor_parallel alone."
        ),
        **settings.REMOTE_CODE_FAILURE,
        r"Failed to find C compiler|Python\.h: No such file|cannot execute .cc1plus": (
            "it compiles kernels at start. Install gcc, g++ and Python's headers."
        ),
        r"Could not find nvcc|nvcc: (not found|No such file)": (
            "it compiles kernels at start. Install the CUDA toolkit, or use runtime.image."
        ),
        r"is installed with version \S+, which is less than": (
            "its kernel packages are for an older SGLang. Install those that this release names."
        ),
        r"No accelerator \(.*\) .*is available": "this build is not for the host's hardware.",
        r"EADDRINUSE|Address already in use": "a port that it picked was taken. Run again.",
        **parallel.FAILURES,
        **cuda.FAILURES,
    },
    offline=Offline("python3", "with_sglang.py", ("generate", "embed")),
    path_flags=PATH_FLAGS,
    compiles_on=("nvidia",),
    spans_hosts=True,
    has_pipeline=True,
)
