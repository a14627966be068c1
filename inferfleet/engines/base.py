"""What every engine provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from inferfleet.accelerators import Cards, Hardware
from inferfleet.errors import SettingWarning
from inferfleet.fleet import Service


@dataclass(frozen=True)
class Installed:
    """The engine as a host has it."""

    version: str
    # The folder that holds the Python package of which it must know the place. In a runtime that
    # inferfleet builds, this starts at the runtime's folder.
    site: str | None = None


@dataclass(frozen=True)
class Toolchain:
    """What an engine outside an image finds on its host, to compile kernels with."""

    compiler: bool = True
    # Python.h, and the release of the Python that it is wanted for.
    headers: bool = True
    python: str | None = None
    nvcc: bool = True
    # The runtime has FlashInfer's kernels ready built.
    flashinfer_kernels: bool = False


@dataclass(frozen=True)
class Rank:
    """One host's place in a replica that spans several. The head has index 0."""

    index: int
    # By rank: each host's name in the fleet file, and its address on their network.
    hosts: tuple[str, ...]
    addresses: tuple[str, ...]
    # Its own interface on that network, and its active RDMA ports as DEVICE:PORT.
    interface: str = "INTERFACE"
    rdma: tuple[str, ...] = ()
    # What its own host name resolves to. None where no host was asked.
    named_address: str | None = None

    @classmethod
    def unseen(cls, index: int, hosts: tuple[str, ...]) -> "Rank":
        """Where no host was asked, names stand in for addresses."""
        return cls(index, hosts, hosts)

    @property
    def address(self) -> str:
        return self.addresses[self.index]

    @property
    def head(self) -> str:
        return self.addresses[0]


@dataclass(frozen=True)
class Placement:
    """Where one replica runs."""

    model: str
    port: int
    hardware: Hardware
    cards: Cards = ()
    # None when no host was asked.
    installed: Installed | None = None
    # Its working folder, and one for compiled graphs that outlasts releases.
    work: str = "."
    cache: str = "cache"
    # The longest request that the model takes, where that is known.
    context: int | None = None
    # More of what the model's config.json says, where that was read.
    is_quantized: bool = False
    model_type: str | None = None
    # The CUDA release that its image holds, where that is known.
    cuda: str | None = None
    toolchain: Toolchain = Toolchain()
    # None for a replica on one host. `cards` are always this host's.
    rank: Rank | None = None

    @property
    def on_gaudi(self) -> bool:
        return self.hardware.kind == "gaudi"


@dataclass(frozen=True)
class Needs:
    """What a launch asks of the model and the host, for plan/validate/fit.py to check."""

    # The cards that each layer is split over, and whether they may hold copies of a KV head.
    shards: int = 1
    copies_kv_heads: bool = True
    # The most tokens that a request may have, None for the model's own limit; and its flag.
    context: int | None = None
    context_flag: str = "--max-model-len"
    # Tokens by which a request must stay below that.
    spare_tokens: int = 0
    # Without a limit of its own, its KV cache must hold a request of the model's whole context.
    holds_whole_context: bool = False
    # The user has told the engine to go beyond the model's limit.
    stretches_context: bool = False
    # Tokens of KV cache that are taken at start, and the bytes of each number in it.
    kv_tokens: int | None = None
    kv_bytes: int = 2
    # The share of a card that it may use; None when weights may also lie elsewhere.
    memory_share: float | None = 1
    # Set when weights are quantized as they load.
    weight_bits: int | None = None
    # A folder that the model must have, and the flag that asks for it.
    model_folder: tuple[str, str] | None = None
    # The least driver that works, and those that the release was made for.
    driver_floor: str | None = None
    drivers: tuple[str, ...] = ()
    # The path of an FP8 configuration, where one is read.
    quant_config: str | None = None
    # What it keeps in the host's memory instead: a share of the weights, and bytes for each card.
    offloaded_share: float = 0
    offloaded_bytes: float = 0
    # It compiles C at start: "always", or "perhaps" where it could be told not to.
    compiles: Literal["always", "perhaps"] | None = None
    # The stages of its pipeline, each with a part of the layers on `shards` cards.
    stages: int = 1


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    # Ports that only the engine itself may reach, by what they are for.
    internal_ports: Mapping[str, int] = field(default_factory=dict)
    # Other things of which a host has one, and which no two engines can share.
    claims: tuple[str, ...] = ()
    # Where it departs from the engine's usual route, and from probe/llm/client.py's Dialect.
    health_route: str | None = None
    dialect: Mapping[str, Any] = field(default_factory=dict)
    # What must be said beside its benchmark's figures.
    caveats: tuple[str, ...] = ()
    needs: Needs | None = None
    warnings: tuple[SettingWarning, ...] = ()
    # Whether its port speaks HTTPS, and what stands in its routes in place of /v1.
    tls: bool = False
    base_path: str | None = None


@dataclass(frozen=True)
class Offline:
    """An engine's in-process API, for batch jobs."""

    python: str
    # The file under runners/ that drives it.
    runner: str
    tasks: tuple[str, ...]


@dataclass(frozen=True)
class Wheels:
    """An engine that is a Python package."""

    # Each name that it is published under, with the packages to install before it, in order.
    names: Mapping[str, tuple[str, ...]]
    # The modules that must import before a switch.
    imports: tuple[str, ...]


@dataclass(frozen=True)
class PathFlag:
    """A flag that names something for the engine to read, beside the model."""

    # Its spellings, and the key that holds the path if the flag takes JSON.
    names: tuple[str, ...]
    key: str | None = None
    # Where else than on the hosts that may lie: "controller", "hub".
    sources: tuple[str, ...] = ("controller",)
    # One path, several with commas between them, or several as NAME=PATH.
    form: Literal["path", "paths", "named paths"] = "path"


@dataclass(frozen=True)
class Engine:
    # Raises SettingError for settings that cannot work.
    launch: Callable[[Service, Placement], Launch]
    # The conda-forge packages to install when the service names no runtime of its own.
    packages: Callable[[Service], tuple[str, ...]] = lambda service: ()
    model_format: Literal["gguf", "any"] = "any"
    # The variable from which the engine reads its API key.
    key_variable: str = "API_KEY"
    # Answers 200 once the model is loaded, without running it.
    health_route: str = "/health"
    # Request fields that make a reply run to max_tokens.
    fixed_length: Mapping[str, Any] = field(default_factory=dict)
    # The kinds of accelerator that it uses. With cpu among them it runs on any host.
    accelerators: tuple[str, ...] = ("cpu",)
    tasks: tuple[str, ...] = ("generate",)
    # How many groups of `tensor_parallel` cards its `args` ask for.
    card_groups: Callable[[Service], int] = lambda service: 1
    # For an engine whose flags go by its release: prints its version, then `Installed.site`.
    version_query: tuple[str, ...] = ()
    # Whether that version can be relied on beyond its first number.
    reports_exact_version: bool = True
    # Whether it listens on more than its own port, on ports that it may pick at random.
    opens_ports: bool = False
    # The routes that answer without the key, as a warning names them.
    open_routes: str | None = None
    # A folder in the working folder where its real logs are, and which of them to collect.
    log_folder: str | None = None
    logs: tuple[str, ...] = ()
    # Patterns in the log of a failed start, each with its meaning. The likeliest come first.
    failures: Mapping[str, str] = field(default_factory=dict)
    # The Prometheus counters of speculative tokens: accepted, then drafted.
    speculation_counters: tuple[str, ...] = ()
    offline: Offline | None = None
    wheels: Wheels | None = None
    # What the entry point of its vendor's image does, as shell, and whether that requires root.
    image_setup: str | None = None
    image_needs_root: bool = False
    # A program on PATH that it starts with --api-key KEY, and which also reads `key_variable`.
    key_taker: str | None = None
    path_flags: tuple[PathFlag, ...] = ()
    # The kinds of accelerator on which it compiles kernels as it starts.
    compiles_on: tuple[str, ...] = ()
    # Whether it heeds `hosts_per_replica` and `pipeline_parallel`. See parallel.py.
    spans_hosts: bool = False
    has_pipeline: bool = False
