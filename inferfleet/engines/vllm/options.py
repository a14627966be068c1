"""The flags of `vllm serve`: their other names, and those that name a file or another model."""

import math
import re
from typing import Any

from inferfleet.engines import parallel, settings
from inferfleet.engines.base import PathFlag
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.fleet import Service

FLAGS = FlagHistory(
    "vLLM",
    oldest="0.6.4",
    newest="0.35",
    reserved={
        **settings.own_keys(model="--model", port="--port", bind="--host", api_key="--api-key"),
        **settings.own_keys(
            served_name="--served-model-name", tensor_parallel="--tensor-parallel-size"
        ),
        **settings.own_keys(task="--task"),
        **dict.fromkeys(("--grpc", "--uds"), settings.PLAIN_HTTP_FLAG),
        "--headless": parallel.BY_HAND,
        "--hf-token": settings.SECRET_FLAG,
    },
    synonyms=(
        ("--tensor-parallel-size", "-tp", "--tp"),
        ("--pipeline-parallel-size", "-pp", "--pp"),
        ("--data-parallel-size", "-dp", "--dp"),
        ("--prefill-context-parallel-size", "-pcp", "--pcp"),
        ("--decode-context-parallel-size", "-dcp", "--dcp"),
        ("--enable-expert-parallel", "-ep", "--ep"),
        ("--quantization", "-q", "--q"),
        ("--api-server-count", "-asc", "--asc"),
        ("--attention-config", "-ac", "--ac"),
        ("--compilation-config", "-cc", "--cc"),
        ("--speculative-config", "-sc", "--sc"),
        ("--optimization-level", "-O", "--O"),
        ("--gpu-memory-utilization", "--device-memory-utilization"),
        ("--cudagraph-capture-sizes", "--cuda-graph-sizes"),
        ("--pooler-config", "--override-pooler-config"),
    ),
    successors={
        "--device": "Set the group's accelerator",
        "--guided-decoding-backend": "Write structured-outputs-config: {backend: ...}",
        "--num-speculative-tokens": "Write speculative-config: {num_speculative_tokens: ...}",
        "--rope-scaling": "Write it under hf-overrides",
        "--rope-theta": "Write it under hf-overrides",
        "--speculative-model": "Write speculative-config: {model: ...}",
    },
)
_ANYWHERE = ("controller", "hub")
PATH_FLAGS = (
    PathFlag(("--speculative-config", "-sc", "--sc"), "model", _ANYWHERE),
    PathFlag(("--spec-model", "--speculative-model"), sources=_ANYWHERE),
    PathFlag(("--lora-modules",), "path", _ANYWHERE, "named paths"),
    PathFlag(("--chat-template", "--tokenizer", "--hf-config-path")),
    PathFlag(("--tool-parser-plugin", "--reasoning-parser-plugin", "--log-config-file")),
    # A key must not travel with the models, nor into a bundle.
    PathFlag(("--config", "--ssl-ca-certs", "--ssl-certfile", "--ssl-keyfile"), sources=()),
)
_PARALLEL_FLAGS = (
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--prefill-context-parallel-size",
)
_JSON_LISTS = ("--allowed-headers", "--allowed-methods", "--allowed-origins")
_LEVEL = re.compile(r"--?O[0-3]")


def user_flags(service: Service, known: FlagSet) -> dict[str, Any]:
    # served_name holds one name, and vLLM answers to several.
    args, names = dict(service.args), {}
    if isinstance(args.get("--served-model-name"), list) and not service.served_name:
        names = {"--served-model-name": args.pop("--served-model-name") or None}
    for flag in [flag for flag, value in args.items() if value is True and _LEVEL.fullmatch(flag)]:
        del args[flag]
        args["--optimization-level" if known.version >= (0, 12) else "-cc.level"] = flag[-1]
    given = known.read(service.model_copy(update={"args": args})) | names
    limits = given.get("--limit-mm-per-prompt")
    if isinstance(limits, dict) and known.version < (0, 8, 5):
        given["--limit-mm-per-prompt"] = [f"{kind}={most}" for kind, most in limits.items()]
    return given | {flag: settings.as_word(given[flag]) for flag in _JSON_LISTS if given.get(flag)}


def length(flags: settings.Flags, flag: str) -> int | None:
    """vLLM reads 32k as 32,000 and 32K as 32,768, and has words for "whatever fits"."""
    text = str(flags.get(flag))
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", text):
        return int(float(match[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[match[2]])
    return None if text in ("auto", "-1") else settings.count(flags, flag)


def card_groups(service: Service) -> int:
    names = (name for names in FLAGS.synonyms if names[0] in _PARALLEL_FLAGS for name in names)
    return math.prod(settings.count(service.args, name) or 1 for name in names)
