"""Hugging Face's TGI: on NVIDIA from 3.0, and on Gaudi as the fork (1.2, 2.0) or from 3.1.1."""

import re
from collections.abc import Mapping
from typing import Any

from inferfleet.engines import cuda, habana, settings
from inferfleet.engines.base import Engine, Launch, Needs, PathFlag, Placement
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.engines.tgi import gaudi
from inferfleet.errors import KeyPath, SettingError, suggest
from inferfleet.fleet import Service, Workload
from inferfleet.fleet.versions import parse_version

DEFAULT_VERSION = "3.3.7"
# Beyond its limit a request gets 429 and no place in a queue, and its own limit is 128.
CONCURRENT_REQUESTS = 1024
# What the engine is sized for, where the fleet file does not say.
USUAL_WORKLOAD = Workload(input_tokens=1024, output_tokens=1024, concurrency=128)

FLAGS = FlagHistory(
    "TGI",
    oldest="1.2.0",
    newest="3.3",
    reserved={
        **settings.own_keys(
            model="--model-id", port="--port", bind="--hostname", api_key="--api-key"
        ),
        **settings.own_keys(tensor_parallel="--num-shard", quantization="--quantize"),
        **settings.own_keys(tensor_parallel="--sharded"),
        "--ngrok-authtoken": settings.SECRET_FLAG,
    },
    synonyms=(("--max-input-tokens", "--max-input-length"),),
)
_QUANTIZATIONS = (
    *("awq", "bitsandbytes", "bitsandbytes-fp4", "bitsandbytes-nf4", "compressed-tensors"),
    *("eetq", "exl2", "fp8", "gptq", "marlin"),
)
_TOKEN_IDS = re.compile(r" *\d+( *, *\d+)* *")


def launch(service: Service, placement: Placement) -> Launch:
    known = FLAGS.at(service, placement, DEFAULT_VERSION)
    given, on_gaudi = known.read(service), placement.on_gaudi
    _check_service(service, known, on_gaudi)
    if given.get("--usage-stats") is False:
        given["--usage-stats"] = "off"
    input_flag = next(flag for flag in FLAGS.synonyms[0] if flag in known)
    workload = settings.sized_for(service.workload, USUAL_WORKLOAD)
    flags, variables = _defaults(service, placement, known), settings.card_variables(placement)
    # On NVIDIA it sizes itself from the model and the memory, unless the workload says otherwise.
    if on_gaudi or {"input_tokens", "output_tokens"} & service.workload.model_fields_set:
        longest = settings.count(given, input_flag) or workload.input_tokens
        total = settings.count(given, "--max-total-tokens") or longest + workload.output_tokens
        flags |= settings.tuned(service, {input_flag: longest, "--max-total-tokens": total})
        if on_gaudi:
            batching = gaudi.Batching(service, known, given, longest, total, workload)
            flags |= settings.tuned(service, batching.flags())
            variables |= batching.variables() | habana.bridge_variables(placement)
    ports = _ports(service, placement, known, given)
    flags |= given | {flag: port for flag, port in ports.items() if flag in known}
    env = settings.plain_env(variables, service)
    longest_input = settings.count(flags, input_flag)
    _check_lengths(flags, input_flag, on_gaudi)
    _check_requests(service, known, longest_input, settings.count(flags, "--max-total-tokens"))
    _check_variables(service, flags, input_flag)
    warnings = [*known.warnings(flags), *settings.revision_warnings(service, flags)]
    # server/text_generation_server/utils/import_utils.py, get_cuda_free_memory.
    advice = (
        "If it shares with a service that starts first, add that share in cuda-memory-fraction."
    )
    warnings += settings.neighbour_warnings(service, "--cuda-memory-fraction" in given, advice)
    if on_gaudi:
        gaudi.check(service, known, env, longest_input)
        warnings += gaudi.ignored_variables(service, known)
    return Launch(
        argv=("text-generation-launcher", *known.words(flags)),
        env=env,
        internal_ports=ports,
        # The fork's own test request is too short for its padding, so /health starts out failing.
        health_route="/info" if known.version < (3,) else None,
        dialect=_dialect(env, longest_input),
        needs=_needs(service, placement, known, flags, env),
        warnings=tuple(warnings),
    )


def _defaults(service: Service, placement: Placement, known: FlagSet) -> dict[str, Any]:
    shards, on_gaudi = len(placement.cards), placement.on_gaudi
    measured = on_gaudi and known.version < gaudi.PAGED
    requests = max(CONCURRENT_REQUESTS, service.workload.concurrency)
    is_bf16 = (on_gaudi and service.defaults) or service.quantization == "bf16"
    return {
        "--model-id": placement.model,
        "--hostname": service.bind,
        "--port": placement.port,
        "--sharded": True if shards > 1 else None,
        "--num-shard": shards,
        "--shard-uds-path": f"/tmp/text-generation-server-{placement.port}",
        **settings.tuned(service, {"--max-concurrent-requests": requests}),
        "--quantize": None if measured else settings.quantization(service),
        "--dtype": "bfloat16" if is_bf16 else None,
        "--usage-stats": "off" if "--usage-stats" in known else None,
        **settings.card_share(service, "--cuda-memory-fraction"),
    }


def _ports(
    service: Service, placement: Placement, known: FlagSet, given: settings.Flags
) -> dict[str, int]:
    ports = settings.internal_ports(
        service, placement, ("--prometheus-port", "--master-port"), given
    )
    if "--prometheus-port" not in known:
        del ports["--prometheus-port"]
    if len(placement.cards) == 1:
        del ports["--master-port"]
    elif placement.on_gaudi and known.version < gaudi.PAGED:
        # Its shards meet through DeepSpeed, which --master-port does not reach.
        del ports["--master-port"]
        ports["DeepSpeed"] = 29500
    return ports


def _check_service(service: Service, known: FlagSet, on_gaudi: bool) -> None:
    if len(parse_version(known.release)) < 3:
        message = (
            f"TGI's settings change with its last number. Write all three, as in {DEFAULT_VERSION}."
        )
        raise SettingError(message, "runtime", "version")
    if on_gaudi and (2, 1) <= known.version < (3, 1, 1):
        message = f"{known.title} is not supported on Gaudi. Name 1.2.1, 2.0.x, or 3.1.1 or newer."
        raise SettingError(message, "runtime", "version")
    if not on_gaudi and known.version < (3,):
        message = f"{known.title} is not supported on NVIDIA. Name 3.0.0 or newer."
        raise SettingError(message, "runtime", "version")
    # A shared gateway goes by the name.
    if service.served_name and not service.gateway:
        raise SettingError("TGI answers to any name. Remove this key.", "served_name")
    if service.api_key and "--api-key" not in known:
        raise SettingError(f"{known.title} has no keys. Remove it, or use 3.x.", "api_key")
    choices = ("bf16", *(gaudi.quantizations(known) if on_gaudi else _QUANTIZATIONS))
    if service.quantization and service.quantization not in choices:
        advice = suggest(service.quantization, choices)
        raise SettingError(f"{known.title} does not have this here. {advice}", "quantization")
    quantized = not (service.quantization or "bf16").startswith(("bf16", "bitsandbytes"))
    if quantized and not on_gaudi and service.args.get("--dtype"):
        raise SettingError("TGI takes either this or quantization. Keep one.", "args", "--dtype")
    if _takes_token_ids(service.env) and known.version >= (3,):
        message = f"only the Gaudi fork takes token ids, not {known.title}. "
        message += "Remove it, or set runtime.version to 1.2.1 or 2.0.x."
        raise SettingError(message, "env", "SKIP_TOKENIZER_IN_TGI")
    for index, check in enumerate(service.checks):
        if check.is_chat and (known.version < (2,) or _takes_token_ids(service.env)):
            raise SettingError("this server cannot chat. Remove it.", "checks", index, "chat")
        if _takes_token_ids(service.env) and not _TOKEN_IDS.fullmatch(check.prompt):
            message = 'under SKIP_TOKENIZER_IN_TGI, write token ids, as in "1, 450, 7483".'
            raise SettingError(message, "checks", index, "prompt")


def _check_lengths(flags: settings.Flags, input_flag: str, on_gaudi: bool) -> None:
    rules = [
        (input_flag, "--max-total-tokens", 1),
        ("--max-total-tokens", "--max-batch-total-tokens", 0),
        ("--max-batch-prefill-tokens", "--max-batch-total-tokens", 0),
    ]
    if on_gaudi:
        rules.append((input_flag, "--max-batch-prefill-tokens", 0))
    for smaller, larger, gap in rules:
        low, high = settings.count(flags, smaller), settings.count(flags, larger)
        if low and high and high < low + gap:
            message = f"{larger} is {high}, but {smaller} is {low}. Make it {low + gap} or more."
            raise SettingError(message, "args", larger)


def _check_requests(
    service: Service, known: FlagSet, longest: int | None, total: int | None
) -> None:
    """Our own requests must be within the limits, or a gate would fail after a long start."""
    if longest and longest < service.workload.input_tokens:
        message = f"TGI is set to take {longest} at most. Lower this, or raise max-input-tokens."
        raise SettingError(message, "workload", "input_tokens")
    requests: dict[KeyPath, tuple[int, int]] = {
        ("checks", index, "max_tokens"): (len(check.prompt.split()) + 1, check.max_tokens)
        for index, check in enumerate(service.checks)
    }
    requests["workload", "output_tokens"] = (1, service.workload.output_tokens)
    for keys, (prompt, reply) in requests.items():
        # The fork counts every prompt as if it were the longest.
        counted = longest if longest and known.version < (3,) else prompt
        if total and reply > total - counted:
            raise SettingError(f"TGI is set to give {total - counted} at most. Lower this.", *keys)


def _check_variables(service: Service, flags: settings.Flags, input_flag: str) -> None:
    """The launcher also reads each flag from a variable, which a flag overrides or clashes with."""
    for name, value in service.env.items():
        flag = "--" + name.lower().replace("_", "-")
        ours = flags.get(input_flag if flag in FLAGS.synonyms[0] else flag)
        if value and ours is not None and value != str(flags.get(flag)):
            advice = FLAGS.reserved.get(flag, f"write {flag[2:]} under args instead.")
            raise SettingError(advice, "env", name)


def _takes_token_ids(env: Mapping[str, object]) -> bool:
    return str(env.get("SKIP_TOKENIZER_IN_TGI")).lower() == "true"


def _dialect(env: settings.Env, longest: int | None) -> dict[str, Any]:
    return {
        "api": "tgi",
        # Any temperature turns sampling on, and 0 is refused.
        "greedy": {},
        "prompts": "ids as text" if _takes_token_ids(env) else "words",
        # With its start token, a prompt of the workload's length would be one too long.
        "truncate": longest,
    }


def _needs(
    service: Service, placement: Placement, known: FlagSet, flags: settings.Flags, env: settings.Env
) -> Needs:
    cuda_release = placement.cuda or ("12.4" if known.version >= (3, 1, 1) else "12.1")
    method = service.quantization or "bf16"
    small_cache = flags.get("--kv-cache-dtype") or env.get("QUANT_CONFIG")
    return Needs(
        shards=len(placement.cards),
        copies_kv_heads=False,
        context=settings.count(flags, "--max-total-tokens"),
        context_flag="--max-total-tokens",
        stretches_context=bool(flags.get("--rope-factor")),
        kv_tokens=settings.count(flags, "--max-batch-total-tokens")
        if known.version < (3,)
        else None,
        kv_bytes=1 if small_cache else 2,
        memory_share=settings.share(flags, "--cuda-memory-fraction") or 1,
        weight_bits={"bf16": None, "fp8": 8, "eetq": 8, "bitsandbytes": 8}.get(method, 4),
        driver_floor=None if placement.on_gaudi else cuda.driver_floor(cuda_release),
        drivers=(
            gaudi.software(known) if placement.on_gaudi else cuda.paired_driver(cuda_release),
        ),
        quant_config=env.get("QUANT_CONFIG") if placement.on_gaudi else None,
    )


ENGINE = Engine(
    launch=launch,
    accelerators=("gaudi", "nvidia"),
    version_query=("text-generation-launcher", "--version"),
    # 3.3.7 calls itself 3.3.6-dev0, and the fork's 2.0.5 calls itself 2.0.4.
    reports_exact_version=False,
    image_setup=(
        "ldconfig 2>/dev/null || true; "
        "if [ -r /usr/src/.venv/bin/activate ]; then . /usr/src/.venv/bin/activate; fi"
    ),
    # Its Python lies in /root.
    image_needs_root=True,
    key_taker="text-generation-router",
    path_flags=(
        PathFlag(("--lora-adapters",), sources=("controller", "hub"), form="named paths"),
        PathFlag(("--tokenizer-config-path",)),
    ),
    opens_ports=True,
    open_routes="/chat_tokenize, /info, /metrics, /v1/models and /health",
    failures={
        **habana.FAILURES,
        **cuda.FAILURES,
        r"Not enough memory to warmup decode": "the batch is too large. Lower the concurrency.",
        r"Not enough memory to handle": (
            "warm-up failed. If for memory, lower the concurrency or max-batch-prefill-tokens."
        ),
        r"Attention is not valid": "this build does not have the backend that ATTENTION names.",
        r"Download encountered an error": "it cannot read the model. Check its files.",
        r"failed to build prometheus recorder": "its Prometheus port, 9000 before 3.3, is taken.",
        **settings.REMOTE_CODE_FAILURE,
    },
)
