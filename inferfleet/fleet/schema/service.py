"""A service: one model on one engine, on each host of a group."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, field_validator, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.benchmarks import Bench, Tune
from inferfleet.fleet.schema.endpoints import Endpoint
from inferfleet.fleet.schema.gateway import Gateway
from inferfleet.fleet.schema.rollout import Rollout
from inferfleet.fleet.schema.runtime import Runtime
from inferfleet.fleet.schema.workloads import Batch, Check, Workload
from inferfleet.probe.service.endpoint import TASK_APIS, field_problem


def _task(value: Any) -> str:
    word = str(value).lower()
    # vLLM's word for it.
    return "rerank" if word == "score" else word


class Service(values.Section):
    group: values.Text
    """The group of hosts. The service runs on each of them."""
    engine: values.Choice
    """`vllm`, `fastdeploy`, `tgi`, `llamacpp` or `command`. See [Engines](engines.md)."""
    model: values.ModelSetting
    """`owner/name[@revision]` on the hub, `/path/on/the/hosts` or `./path/on/the/controller`. See
    [Models](models.md)."""
    command: list[str] = []
    """The program and its arguments, for engine `command`."""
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
    GPUs. Must be 1 on the CPU."""
    replicas: values.Replicas = 1
    """The number of engines on each host, up to 64, each with its own GPUs. On the CPU, replicas
    share the cores, so limit their threads."""
    workload: Workload = Workload()
    """The load that the service is sized for, warmed up with and benchmarked with."""
    args: Annotated[dict[str, Any], AfterValidator(values.spelled_flags)] = {}
    """The engine's own [flags](#flags-and-variables)."""
    env: dict[values.Variable, values.EnvValue] = {}
    """The engine's environment variables. Each value is text or a [secret](#secrets)."""
    files: Annotated[list[values.LocalPath], values.Many] = []
    """Files and folders to copy, read-only, into the engine's working folder. Each keeps its base
    name, and replaces anything of that name. Hidden files inside a folder are left out."""
    request: dict[str, values.Json] = {}
    """Extra fields for every request that inferfleet sends. `model` sends every request to that
    model or adapter. `stream_options: null` leaves that field out."""
    checks: Annotated[list[Check], values.Many] = []
    """A list of prompts that a release must answer correctly."""
    rollout: Rollout = Rollout()
    """How a change is [rolled out](rollouts.md) to the hosts."""
    gateway: Annotated[Gateway, values.short_for("host")] | None = None
    """A [load balancer](gateway.md) (HAProxy) in front of all replicas."""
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
    def ports(self) -> range:
        return range(self.port, self.port + self.replicas)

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

    @field_validator("request")
    @classmethod
    def _refuse_reserved_fields(cls, request: dict[str, Any]) -> dict[str, Any]:
        for key, value in request.items():
            if problem := field_problem(key, value):
                raise SettingError(problem, key)
        return request

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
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
        wanted = ("contains",) if self.task == "generate" else ("near", "far")
        for index, check in enumerate(self.checks):
            for key in ("contains", "near", "far"):
                if getattr(check, key) and key not in wanted:
                    message = f"task {self.task} is checked with {' and '.join(wanted)} instead."
                    raise SettingError(message, "checks", index, key)
            for key in wanted:
                if not getattr(check, key):
                    raise SettingError("this key is required. Add it.", "checks", index, key)
        return self
