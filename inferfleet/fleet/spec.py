"""The fleet file's sections. docs/fleet-file.md describes every key."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from packaging.utils import canonicalize_name
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.benchmarks import Bench, Concurrency, Tune
from inferfleet.fleet.gateway import Gateway
from inferfleet.fleet.hosts import expand_hosts
from inferfleet.fleet.sources import FileSetting, ImageSetting, RequirementText, Url
from inferfleet.fleet.values import (
    NULL_MEANS_OFF,
    Address,
    AnyCase,
    Choice,
    Count,
    EnvValue,
    HostPath,
    Json,
    LocalPath,
    Many,
    ModelSetting,
    Name,
    Port,
    Secret,
    Section,
    Text,
    Variable,
    json_value,
    matching,
    one_or_many,
    short_for,
    spelled_flags,
)
from inferfleet.probe.client import RESERVED_FIELDS

# pyinfra's own groups, and the parameters of the constructor that receives ours as keywords.
_RESERVED_GROUPS = ("all", "inventory", "names_data", "override_data", "self")

MAX_PROMPTS = 1_000_000

Share = Annotated[str, BeforeValidator(str), matching(r"\d{1,4}%?", "Write a count, or 25%.")]
DriverVersion = Annotated[
    str, matching(r"v?\d[\w.+~-]{0,63}", "Write a version, such as 1.22.0-740 or 580.95.05.")
]
PythonVersion = Annotated[
    str, matching(r"3\.([89]|[1-9]\d)", "Write two numbers, such as 3.10, from 3.8 on.")
]


class Ssh(Section):
    user: Text | None = None
    port: Port | None = None
    key: LocalPath | None = None
    known_hosts: LocalPath | None = None


class Repository(Section):
    url: Url
    # The signing key. By default it is looked for where the vendor keeps it.
    key: FileSetting | None = None


class Accelerator(Section):
    kind: Choice = "cpu"
    model: Choice | None = None
    count: Count | None = None
    driver: DriverVersion | None = None
    repository: Annotated[Repository, short_for("url")] | None = None
    reboot: bool = False

    @model_validator(mode="after")
    def _manages_a_driver(self) -> Self:
        if self.repository and not self.driver:
            raise SettingError("no driver is to be installed from it. Add driver.", "repository")
        return self


class Group(Section):
    hosts: Annotated[list[Text], Field(min_length=1), Many, AfterValidator(expand_hosts)]
    ssh: Ssh = Ssh()
    accelerator: Annotated[Accelerator, short_for("kind")] = Accelerator()


def _switch_or_names(value: Any) -> bool | list[str]:
    if isinstance(switch := json_value(value), bool):
        return switch
    names = one_or_many(value)
    if not all(isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise ValueError("write true, or the names of packages.")
    return list(map(canonicalize_name, names))


class Runtime(Section):
    version: Text | None = None
    conda: Annotated[list[Text], Many] = []
    path: HostPath | None = None
    packages: Annotated[list[RequirementText], Many] = []
    wheels: Annotated[list[FileSetting], Many] = []
    indexes: Annotated[list[Url], Many] = []
    no_deps: Annotated[bool | list[str], PlainValidator(_switch_or_names)] = False
    python: PythonVersion | None = None
    image: ImageSetting | None = None

    @property
    def has_wheels(self) -> bool:
        return bool(self.packages or self.wheels)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.conda and (self.path or self.version):
            raise SettingError("cannot be combined with path or version. Keep one.", "conda")
        for key in ("packages", "wheels", "image"):
            if getattr(self, key) and (self.conda or self.path):
                other = "conda" if self.conda else "path"
                raise SettingError(f"cannot be combined with {other}. Keep one.", key)
        for key in ("indexes", "no_deps", "python"):
            if getattr(self, key) and not self.has_wheels:
                raise SettingError("applies to packages and wheels. Add one, or remove this.", key)
        return self


class Limits(Section):
    ttft_ms: Annotated[float, Field(gt=0)] | None = None
    tpot_ms: Annotated[float, Field(gt=0)] | None = None

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


class Workload(Section):
    input_tokens: Count = 128
    output_tokens: Count = 64
    concurrency: Concurrency = 4
    requests: Count | None = None
    scenario: Annotated[Literal["offline", "server"], AnyCase] = "offline"
    limits: Limits = Limits()

    @property
    def request_count(self) -> int:
        return self.requests or 4 * self.concurrency

    @model_validator(mode="after")
    def _enough_requests(self) -> Self:
        if self.request_count < self.concurrency:
            raise SettingError(f"must be at least the concurrency, {self.concurrency}.", "requests")
        return self


class Check(Section):
    """An answer must contain some text; an embedding must be nearer to one text than another."""

    prompt: Text
    contains: Text | None = None
    chat: bool = False
    max_tokens: Count = 64
    near: Text | None = None
    far: Text | None = None


class Batch(Section):
    input: LocalPath | None = None
    prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] | None = None
    chat: bool = False
    stop_service: bool = False
    save_every: Count = 2048

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.input is None) == (self.prompts is None):
            raise ValueError("write either {input: FILE}, or {prompts: COUNT} for synthetic ones.")
        return self


def _fraction(value: Any) -> Any:
    if isinstance(json_value(value), bool):
        raise ValueError("write a share, such as 0.10 or 10%, or null to turn the gate off.")
    percent = isinstance(value, str) and re.fullmatch(r"(\d{1,2}(\.\d+)?) ?%", value)
    return float(percent[1]) / 100 if percent else value


class Rollout(Section):
    ready_timeout: Annotated[float, Field(gt=0, le=86_400)] = 3600
    canary: Share = "1"
    wave: Share = "25%"
    max_slowdown: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None, BeforeValidator(_fraction)
    ] = Field(0.10, json_schema_extra=NULL_MEANS_OFF)
    drain_timeout: Annotated[float, Field(ge=0, le=86_400)] = 300
    max_unreachable: Annotated[int, Field(ge=0)] = 0
    allow_garbled: bool = False
    # Shell commands that stop a server that inferfleet did not start, and start it again.
    replaces: Text | None = None
    restores: Text | None = None

    @model_validator(mode="after")
    def _restores_what_it_replaces(self) -> Self:
        if self.restores and not self.replaces:
            raise SettingError("there is nothing to restore. Add replaces.", "restores")
        return self


class Service(Section):
    group: Text
    engine: Choice
    model: ModelSetting
    command: list[str] = []
    runtime: Runtime = Runtime()
    task: Annotated[Literal["generate", "embed"], AnyCase] = "generate"
    quantization: Choice | None = None
    served_name: Text | None = None
    port: Port = 8000
    bind: Address = "127.0.0.1"
    api_key: Secret | None = None
    open_internal_ports: bool = False
    tensor_parallel: Count | None = None
    replicas: Annotated[int, Field(ge=1, le=64)] = 1
    workload: Workload = Workload()
    args: Annotated[dict[str, Any], AfterValidator(spelled_flags)] = {}
    env: dict[Variable, EnvValue] = {}
    files: Annotated[list[LocalPath], Many] = []
    request: dict[str, Json] = {}
    checks: Annotated[list[Check], Many] = []
    rollout: Rollout = Rollout()
    gateway: Annotated[Gateway, short_for("host")] | None = None
    batch: Batch | None = None
    bench: Bench = Bench()
    tune: Tune | None = None

    @property
    def ports(self) -> range:
        return range(self.port, self.port + self.replicas)

    @property
    def load(self) -> dict[str, int]:
        """What a warm-up or a benchmark sends to each replica."""
        sizes = self.workload.model_dump(include={"input_tokens", "output_tokens", "concurrency"})
        if self.task == "embed":
            sizes["output_tokens"] = 0
        return sizes | {"requests": self.workload.request_count}

    @model_validator(mode="before")
    @classmethod
    def _listen_for_the_gateway(cls, data: Any) -> Any:
        is_behind = isinstance(data, dict) and data.get("gateway") and not data.get("bind")
        return {**data, "bind": "0.0.0.0"} if is_behind else data

    @field_validator("request")
    @classmethod
    def _leave_the_probe_its_fields(cls, request: dict[str, Any]) -> dict[str, Any]:
        for key in request:
            if key in RESERVED_FIELDS:
                raise SettingError("inferfleet sets this field itself. Remove it.", key)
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
            message = "it takes two output tokens to measure this. Use ttft_ms."
            raise SettingError(message, "workload", "limits", "tpot_ms")
        if self.task == "embed" and self.bench.api == "chat":
            raise SettingError("an embedding is no chat. Remove it.", "bench", "api")
        for keys, files in ((["files"], self.files), (["bench", "files"], self.bench.files)):
            names = [path.name for path in files]
            for index, name in enumerate(names):
                if name in names[:index]:
                    message = f'two files would be named "{name}". Rename one.'
                    raise SettingError(message, *keys, index)
        return self

    @model_validator(mode="after")
    def _checks_suit_the_task(self) -> Self:
        wanted = ("near", "far") if self.task == "embed" else ("contains",)
        for index, check in enumerate(self.checks):
            for key in ("contains", "near", "far"):
                if getattr(check, key) and key not in wanted:
                    message = f"task {self.task} is checked with {' and '.join(wanted)} instead."
                    raise SettingError(message, "checks", index, key)
            for key in wanted:
                if not getattr(check, key):
                    raise SettingError("this key is required. Add it.", "checks", index, key)
        return self


class Fleet(Section):
    version: int = 1
    groups: Annotated[dict[Name, Group], Field(min_length=1)]
    services: Annotated[dict[Name, Service], Field(min_length=1)]
    bundle: LocalPath | None = None

    @property
    def hosts(self) -> dict[str, Group]:
        """Every host with its group, in the file's order."""
        return {host: group for group in self.groups.values() for host in group.hosts}

    def services_on(self, host: str) -> dict[str, Service]:
        return {
            name: service
            for name, service in self.services.items()
            if host in self.groups[service.group].hosts
        }

    def gateways_on(self, host: str) -> dict[str, Gateway]:
        """By the names of their services."""
        gateways = ((name, service.gateway) for name, service in self.services.items())
        return {name: gateway for name, gateway in gateways if gateway and gateway.host == host}

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this inferfleet reads version 1, not {version}.")
        return version

    @model_validator(mode="after")
    def _groups_are_distinct(self) -> Self:
        homes: dict[str, str] = {}
        for name, group in self.groups.items():
            if name in _RESERVED_GROUPS:
                raise SettingError("pyinfra keeps this name. Choose another.", "groups", name)
            for host in group.hosts:
                if homes.setdefault(host, name) != name:
                    message = f'{host} is already in group "{homes[host]}". Keep it in one.'
                    raise SettingError(message, "groups", name, "hosts")
        return self

    @model_validator(mode="after")
    def _services_have_a_place(self) -> Self:
        owners: dict[tuple[str, int], str] = {}
        for name, service in self.services.items():
            if service.group not in self.groups:
                message = f'there is no group "{service.group}". '
                message += suggest(service.group, self.groups)
                raise SettingError(message, "services", name, "group")
            for port in service.ports:
                owner = owners.setdefault((service.group, port), name)
                if owner != name:
                    message = f'service "{owner}" has port {port} on these hosts. Choose another.'
                    raise SettingError(message, "services", name, "port")
        return self

    @model_validator(mode="after")
    def _gateways_have_a_place(self) -> Self:
        """A host that is in no group gets one, and is logged in to as the service's hosts are."""
        for name, service in self.services.items():
            if not (gateway := service.gateway):
                continue
            if gateway.host not in self.hosts and gateway.host in self.groups:
                message = f'"{gateway.host}" is a group. Name one host.'
                raise SettingError(message, "services", name, "gateway")
            if gateway.host not in self.hosts:
                ssh = self.groups[service.group].ssh
                self.groups[f"{name}:gateway"] = Group(hosts=[gateway.host], ssh=ssh)
            ports = {other: s.ports for other, s in self.services_on(gateway.host).items()}
            fronts = {o: [g.front_port] for o, g in self.gateways_on(gateway.host).items()}
            del fronts[name]
            for owner, taken in (*ports.items(), *fronts.items()):
                if gateway.front_port in taken:
                    message = f'"{owner}" has port {gateway.front_port} there. Choose another.'
                    raise SettingError(message, "services", name, "gateway", "port")
        return self
