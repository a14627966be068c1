"""The flags of `sglang serve`: their other names, and those that name a file or another model."""

import re
from typing import Any

from inferfleet.engines import parallel, settings
from inferfleet.engines.base import PathFlag
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.fleet import Service

_COPIES = ("--dp-size", "--data-parallel-size", "--dp")
_ATTENTION_GROUPS = ("--attn-dp-size", "--attention-data-parallel-size")
_DRAFT = ("--speculative-draft-model-path", "--speculative-draft-model")
_OWN_CARDS = "inferfleet assigns the cards. Remove this flag, and choose them with cards."

FLAGS = FlagHistory(
    "SGLang",
    oldest="0.5.19",
    newest="1.0",
    reserved={
        **settings.own_keys(model="--model-path", port="--port", bind="--host"),
        **settings.own_keys(api_key="--api-key", served_name="--served-model-name"),
        **settings.own_keys(tensor_parallel="--tp-size", pipeline_parallel="--pp-size"),
        **settings.own_keys(task="--is-embedding"),
        **dict.fromkeys(("--nnodes", "--node-rank", "--dist-init-addr"), parallel.BY_HAND),
        **dict.fromkeys(("--base-gpu-id", "--gpu-id-step"), _OWN_CARDS),
        **dict.fromkeys(("--grpc-mode", "--smg-grpc-mode"), settings.PLAIN_HTTP_FLAG),
        "--admin-api-key": f"{settings.SECRET_FLAG} From 1.0 it is SGLANG_ADMIN_API_KEY.",
        "--ssl-keyfile-password": "any user of the host could read it there. Decrypt the key.",
    },
    synonyms=(
        ("--model-path", "--model"),
        ("--tp-size", "--tensor-parallel-size", "--tp"),
        ("--pp-size", "--pipeline-parallel-size", "--pp"),
        ("--ep-size", "--expert-parallel-size", "--ep"),
        _COPIES,
        _ATTENTION_GROUPS,
        _DRAFT,
        ("--dist-init-addr", "--nccl-init-addr"),
        ("--cuda-graph-bs-decode", "--cuda-graph-bs"),
        ("--cuda-graph-max-bs-decode", "--cuda-graph-max-bs"),
        ("--cuda-graph-bs-prefill", "--piecewise-cuda-graph-tokens"),
        ("--cuda-graph-max-bs-prefill", "--piecewise-cuda-graph-max-tokens"),
        ("--dsa-decode-backend", "--nsa-decode-backend"),
        ("--dsa-prefill-backend", "--nsa-prefill-backend"),
        ("--incremental-streaming-output", "--stream-output"),
        ("--mamba-radix-cache-strategy", "--mamba-scheduler-strategy"),
        ("--max-device-loras", "--max-loras-per-batch"),
        ("--max-host-loras", "--max-loaded-loras"),
    ),
    successors={
        "--disable-cuda-graph": "Write disable-decode-cuda-graph and disable-prefill-cuda-graph",
        "--disable-fast-image-processor": "Write image-processor-backend: pil",
        "--disable-piecewise-cuda-graph": "Write disable-prefill-cuda-graph",
        "--enable-dp-attention": "Write attn-dp-size in place of this and dp-size",
        "--enable-flashinfer-allreduce-fusion": "Write flashinfer-allreduce-fusion-backend: auto",
        "--enable-nsa-prefill-context-parallel": "Write enable-prefill-cp",
        "--enable-prefill-context-parallel": "Write enable-prefill-cp",
    },
)
_ANYWHERE = ("controller", "hub")
PATH_FLAGS = (
    PathFlag(_DRAFT, sources=_ANYWHERE),
    PathFlag(("--lora-paths",), "lora_path", _ANYWHERE, "named paths"),
    PathFlag(("--chat-template", "--completion-template", "--tokenizer-path")),
    PathFlag(("--quantization-param-path",)),
    # A key must not travel with the models, nor into a bundle.
    PathFlag(("--config", "--ssl-ca-certs", "--ssl-certfile", "--ssl-keyfile"), sources=()),
)
_JSON_LISTS = (
    *("--decoupled-spec-connect-endpoints", "--forward-hooks", "--sidecar-args"),
    "--remote-instance-weight-loader-send-weights-group-ports",
)
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def user_flags(service: Service, known: FlagSet) -> dict[str, Any]:
    given = known.read(service)
    return given | {flag: settings.as_word(given[flag]) for flag in _JSON_LISTS if given.get(flag)}


def length(flags: settings.Flags, flag: str) -> int | None:
    """SGLang reads 32k as 32,000 and 32Ki as 32,768."""
    match = re.fullmatch(r"(\d{1,9})(\.\d{1,9}(?!.i))?([kMG]|[KMG]i)", str(flags.get(flag)))
    if match:
        return int(float(match[1] + (match[2] or "")) * _UNITS[match[3]])
    return settings.count(flags, flag)


def attention_groups(service: Service) -> int:
    """They divide the tensor-parallel cards among them. Before 1.0, dp-size could count them."""
    if groups := _size(service, (*_ATTENTION_GROUPS, "--dwdp-size")):
        return groups
    return (service.args.get("--enable-dp-attention") and _size(service, _COPIES)) or 1


def card_groups(service: Service) -> int:
    """Whole copies of the model. The expert and context sizes only divide a copy's cards."""
    return 1 if service.args.get("--enable-dp-attention") else _size(service, _COPIES) or 1


def _size(service: Service, names: tuple[str, ...]) -> int | None:
    return max(filter(None, (settings.count(service.args, name) for name in names)), default=None)
