"""A service: one model on one engine, on each of its hosts."""

import ipaddress
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from inferfleet.errors import SettingError
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.benchmarks import Bench, Tune
from inferfleet.fleet.schema.cards import CardList
from inferfleet.fleet.schema.endpoints import Endpoint
from inferfleet.fleet.schema.gateway import Gateway
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.fleet.schema.monitoring import Watchdog, WatchdogOrOff
from inferfleet.fleet.schema.quality import Check, Quality, checked_fields
from inferfleet.fleet.schema.rollout import Rollout
from inferfleet.fleet.schema.runtime import Runtime
from inferfleet.fleet.schema.workloads import Batch, Workload
from inferfleet.probe.service.endpoint import TASK_APIS

MAX_RANKS = 64
# In `env` and `wrapper`. Not a shell's ${host}, nor a template's {{host}}.
PER_REPLICA = re.compile(r"(?<![${])\{(host|replica)\}")


def _task(value: Any) -> str:
    word = str(value).lower()
    # vLLM's word for it.
    return "rerank" if word == "score" else word


def _groups(value: Any) -> str | list[str]:
    names = values.one_or_many(value)
    if not names or not all(name and isinstance(name, str) for name in names):
        raise ValueError("write a group's name, or a list of names.")
    return str(value) if isinstance(value, str) else list(dict.fromkeys(map(str, names)))


def _wrapper(words: list[str]) -> list[str]:
    if words and re.match(r"\w+=", words[0]):
        raise SettingError("this is a variable, and no program. Move it to env.", 0)
    if words and re.match(r"$|-|[^/]*\s", words[0]):
        example = '[numactl, --cpunodebind, "{replica}"]'
        raise SettingError(f"name a program, with commas between words, as in {example}.", 0)
    return words


class Fill(int):
    """`replicas: fill`. It counts as one replica until a host's cards are known."""


def _count_or_fill(value: Any, as_count: Callable[[Any], int]) -> int:
    if isinstance(value, Fill) or str(value).lower() == "fill":
        return Fill(1)
    if isinstance(value, str) and value.isalpha():
        raise ValueError(f'expected a whole number or fill, found "{value[:60]}".')
    return as_count(value)


_Replicas = Annotated[
    values.Replicas,
    WrapValidator(_count_or_fill),
    WithJsonSchema({"type": ["integer", "string"], "minimum": 1, "maximum": values.MAX_REPLICAS}),
]
_Hosts = Annotated[
    list[values.Text], Field(min_length=1), values.Many, AfterValidator(expand_hosts)
]
_CardShare = Annotated[float, Field(ge=0.01, le=1), BeforeValidator(values.percent_as_fraction)]


class Service(values.Section):
    group: Annotated[str | list[str], PlainValidator(_groups)]
    """The group of hosts, or a list of groups. The service runs on each of their hosts."""
    hosts: _Hosts = []
    """Narrows `group` to these hosts. Ranges such as `"node[01-04]"` are allowed."""
    engine: values.Choice
    """`vllm`, `sglang`, `fastdeploy`, `tgi`, `llamacpp` or `command`. See [Engines](engines.md)."""
    model: values.ModelSetting
    """`owner/name[@revision]` on the hub, `/path/on/the/hosts` or `./path/on/the/controller`. See
    [Models](models.md)."""
    command: list[str] = []
    """The program and its arguments, for engine `command`."""
    wrapper: Annotated[list[str], AfterValidator(_wrapper)] = []
    """Words that go [before the engine's command](#a-wrapper), such as `[numactl, --cpunodebind,
    "{replica}"]`."""
    endpoint: Endpoint = Endpoint()
    """The API of that program's server."""
    runtime: Runtime = Runtime()
    """Where the engine comes from."""
    task: Annotated[Literal["generate", "embed", "rerank"], BeforeValidator(_task)] = "generate"
    """`generate`, `embed` or `rerank`. `score` is another name for `rerank`."""
    quantization: values.Choice | None = None
    """The quantization method, as the engine names it; `bf16` means none. For llama.cpp: the GGUF
    to download, or the type to convert to."""
    served_name: values.Text | None = None
    """The model id that clients send. By default, the model's name; for engine `command`, the first
    id that the server lists."""
    port: values.Port = 8000
    """The first replica's port. Each further replica uses the next port."""
    bind: values.Address = "127.0.0.1"
    """The IP address to listen on; 0.0.0.0 with a `gateway`. For any address but loopback, a
    warning says what is unprotected."""
    api_key: values.Secret | None = None
    """A [secret](#secrets): the key that clients send. ASCII, without spaces or commas."""
    open_internal_ports: bool = False
    """Leaves the engine's [internal ports](engines.md#internal-ports) open to the network. Behind a
    `gateway`, also leaves the replicas' API ports open."""
    tensor_parallel: values.Count | None = None
    """The number of GPUs that each layer is split over. By default, a replica's share of the host's
    GPUs; 1 with `replicas: fill` or `card_share`. On the CPU, a host counts as one GPU."""
    pipeline_parallel: values.Count | None = None
    """The number of stages that the layers are divided into, each on `tensor_parallel` GPUs. By
    default, one for each host of a replica."""
    hosts_per_replica: Annotated[values.Count, Field(le=MAX_RANKS)] = 1
    """The number of hosts that [one replica spans](several-hosts.md), up to 64. Hosts form replicas
    in the file's order, head first."""
    replicas: _Replicas = 1
    """The number of engines on each host, up to 64, each with its own GPUs. `fill` starts [as many
    as the host's GPUs allow](gpus.md#filling-a-host). On the CPU, replicas share the cores, so
    limit their threads."""
    cards: CardList = []
    """The only [GPUs](gpus.md#which-gpus-a-replica-gets) that the service may use, such as `[0-3]`.
    By default, any."""
    card_share: _CardShare | None = None
    """The fraction of a GPU's memory that each replica takes, so that small models can [share a
    GPU](gpus.md#sharing-a-gpu). NVIDIA only."""
    workload: Workload = Workload()
    """The load that the service is sized for, warmed up with and benchmarked with."""
    args: Annotated[dict[str, Any], AfterValidator(values.spelled_flags)] = {}
    """The engine's own [flags](#flags-and-variables)."""
    env: dict[values.Variable, values.EnvValue] = {}
    """The engine's environment variables. Each value is a [secret](#secrets), or text in which
    [`{host}` and `{replica}`](#values-for-each-host-and-replica) are filled in."""
    files: Annotated[list[values.LocalPath], values.Many] = []
    """Files and folders to copy, read-only, into the engine's working folder. Each keeps its base
    name, and replaces anything of that name. Hidden files inside a folder are left out."""
    request: Annotated[dict[str, values.Json], AfterValidator(checked_fields)] = {}
    """Extra fields for every request that inferfleet sends. `model` sends every request to that
    model or adapter. `stream_options: null` leaves that field out."""
    checks: Annotated[list[Check], values.Many] = []
    """A list of prompts that a release must [answer correctly](quality.md#checks)."""
    quality: Quality = Quality()
    """How a release's answers are [compared](quality.md) with those of the release before it."""
    rollout: Rollout = Rollout()
    """How a change is [rolled out](rollouts.md) to the hosts."""
    watchdog: WatchdogOrOff = Watchdog()
    """[Restarts a replica that hangs](watchdog.md), and verifies one that has started again.
    `false` turns that off."""
    gateway: Annotated[Gateway, values.short_for("host")] | None = None
    """A [load balancer](gateway.md) (HAProxy) in front of all replicas: the name of one in
    `gateways`, or a host for the service's own."""
    batch: Batch | None = None
    """An [offline job](batch.md)."""
    bench: Bench = Bench()
    """How [`bench`](benchmarks.md#bench) measures the service."""
    tune: Tune | None = None
    """The settings that [`tune`](tuning.md) tries."""
    defaults: bool = True
    """With `false`, inferfleet leaves sizes and batching to `args`, `env` and the engine, as [a
    launch script](engines.md#from-a-launch-script) does."""
    allow_unknown_flags: bool = False
    """Passes [unknown flags](engines.md#releases-and-their-flags), such as a plug-in's, to the
    engine with a warning."""
    allow_unfit: bool = False
    """Turns the error for a model that does not [fit](gpus.md#fit) into a warning."""

    # Where a relative path in `args` starts.
    _folder: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any) -> None:
        self._folder = Path(os.path.abspath((context or {}).get("folder", "")))

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def groups(self) -> list[str]:
        return [self.group] if isinstance(self.group, str) else self.group

    @property
    def fills(self) -> bool:
        return isinstance(self.replicas, Fill)

    @property
    def spans_hosts(self) -> bool:
        return self.hosts_per_replica > 1

    @property
    def names_host(self) -> bool:
        """Whether its launch differs by the host's name."""
        texts = (one for one in (*self.env.values(), *self.wrapper) if isinstance(one, str))
        return any("host" in PER_REPLICA.findall(text) for text in texts)

    def for_replica(self, host: str, replica: int = 0) -> Self:
        """With `{host}` and `{replica}` filled in."""

        def fill(text: str) -> str:
            return PER_REPLICA.sub(lambda at: host if at[1] == "host" else str(replica), text)

        env = {name: fill(one) if isinstance(one, str) else one for name, one in self.env.items()}
        return self.model_copy(update={"env": env, "wrapper": [*map(fill, self.wrapper)]})

    def on_cards(self, replicas: int) -> Self:
        """With `fill` replaced by the number of replicas that have got cards."""
        if not self.fills:
            return self
        parallel = self.tensor_parallel or 1
        return self.model_copy(update={"replicas": replicas, "tensor_parallel": parallel})

    @property
    def ports(self) -> range:
        return range(self.port, self.port + self.replicas)

    @property
    def possible_ports(self) -> range:
        return range(self.port, self.port + values.MAX_REPLICAS) if self.fills else self.ports

    @property
    def dialect(self) -> dict[str, Any]:
        """What the fleet file says about the server's API. The readiness wait detects the rest."""
        route = self.endpoint.api
        stated = {
            "api": TASK_APIS.get(self.task),
            # Any other engine is told its name, and lists it.
            "model": self.served_name if self.engine == "command" else None,
            "chat": route and route == "chat",
        }
        return {key: value for key, value in stated.items() if value is not None}

    @property
    def load(self) -> dict[str, int]:
        """What a warm-up or a benchmark sends to each replica."""
        sizes = self.workload.model_dump(include={"input_tokens", "output_tokens", "concurrency"})
        if self.task != "generate":
            sizes["output_tokens"] = 0
        return sizes | {"requests": self.workload.request_count}

    @model_validator(mode="before")
    @classmethod
    def _listen_for_the_gateway(cls, data: Any) -> Any:
        is_behind = isinstance(data, dict) and data.get("gateway") and not data.get("bind")
        return {**data, "bind": "0.0.0.0"} if is_behind else data

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.fills and self.port + values.MAX_REPLICAS > 65536:
            raise SettingError(f"fill may need {values.MAX_REPLICAS} ports. Lower it.", "port")
        if self.ports[-1] > 65535:
            raise SettingError(f"{self.replicas} replicas would pass 65535. Lower it.", "port")
        if self.gateway and not ipaddress.ip_address(self.bind).is_unspecified:
            message = (
                "behind a gateway, replicas listen on 0.0.0.0 or ::. Set gateway.bind instead."
            )
            raise SettingError(message, "bind")
        if self.load["output_tokens"] < 2 and self.workload.limits.tpot_ms:
            message = "measuring this requires two output tokens. Use ttft_ms."
            raise SettingError(message, "workload", "limits", "tpot_ms")
        if self.task != "generate" and self.bench.api == "chat":
            reply = "an embedding" if self.task == "embed" else "a score"
            raise SettingError(f"{reply} is no chat. Remove it.", "bench", "api")
        for keys, files in ((["files"], self.files), (["bench", "files"], self.bench.files)):
            names = [path.name for path in files]
            for index, name in enumerate(names):
                if name in names[:index]:
                    message = f'two files would be named "{name}". Rename one.'
                    raise SettingError(message, *keys, index)
        return self

    @model_validator(mode="after")
    def _can_span_hosts(self) -> Self:
        if not self.spans_hosts:
            return self
        if self.fills or self.replicas > 1:
            message = "with hosts_per_replica, a host holds part of one replica. Remove this key."
            raise SettingError(message, "replicas")
        for key in (key for key in ("card_share", "batch", "tune") if getattr(self, key)):
            message = "this is for a replica on one host. Remove it, or hosts_per_replica."
            raise SettingError(message, key)
        address = ipaddress.ip_address(self.bind)
        if not (address.is_unspecified or address.is_loopback):
            message = "a replica's hosts cannot all have this address. Write 0.0.0.0."
            raise SettingError(message, "bind")
        return self

    @model_validator(mode="after")
    def _endpoint_and_request_apply(self) -> Self:
        if self.engine != "command" and self.endpoint != Endpoint():
            raise SettingError("only engine command takes this key. Remove it.", "endpoint")
        if self.task != "generate" and self.endpoint.api:
            message = f"task {self.task} has a route of its own. Remove it."
            raise SettingError(message, "endpoint", "api")
        for key in ("model", "stream_options"):
            if self.batch and key in self.request:
                message = "a batch asks no server, and cannot take this field. Remove one of them."
                raise SettingError(message, "request", key)
        return self

    @model_validator(mode="after")
    def _checks_suit_the_task(self) -> Self:
        for index, check in enumerate(self.checks):
            try:
                check.require_task(self.task)
            except SettingError as error:
                raise SettingError(str(error), "checks", index, *error.keys) from None
        if self.task == "rerank" and self.quality.max_drift:
            raise SettingError(
                "a reranker's drift is not measured. Remove it.", "quality", "max_drift"
            )
        if self.task != "generate" and self.quality.tasks:
            raise SettingError(
                "lm-eval needs a model that generates. Remove it.", "quality", "tasks"
            )
        return self
