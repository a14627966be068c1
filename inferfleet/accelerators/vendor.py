"""What a vendor of cards provides, for inferfleet to install and examine its driver."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inferfleet.accelerators.system import PciDevice, System
from inferfleet.errors import Problem


@dataclass(frozen=True)
class Source:
    """A package repository, and the URLs of the keys that sign it."""

    url: str
    keys: tuple[str, ...]
    # What follows the URL in a line of apt's sources.
    suite: str = "/"


@dataclass(frozen=True)
class Recipe:
    """One version of a driver, for one host."""

    # Each is installed at that version. The first holds the kernel module.
    packages: tuple[str, ...]
    # Those of them that can be added to a driver that is running.
    additions: tuple[str, ...] = ()
    # Packages with versions of their own.
    tools: tuple[str, ...] = ()
    # From the distribution: what building the module requires, and what else each kernel needs.
    build_needs: tuple[str, ...] = ()
    per_kernel: tuple[str, ...] = ()
    load: tuple[str, ...] = ()
    unload: tuple[str, ...] = ()
    services: tuple[str, ...] = ()
    # Modules that would take the cards.
    blacklist: tuple[str, ...] = ()
    huge_pages: int = 0
    # The name under which Docker must know the vendor's runtime, and its path.
    docker_runtime: tuple[str, str] | None = None
    # Whether another version must be purged before this one is installed.
    purges_first: bool = False
    # Packages that only some releases have. They too are installed at that version.
    if_offered: tuple[str, ...] = ()
    # The one of `tools` that Docker looks for only when it starts.
    docker_tool: str | None = None


@dataclass(frozen=True)
class Vendor:
    name: str
    # The arguments of probe/host/system.py.
    questions: Mapping[str, Any]
    # Whether an installed package, by name and version, is part of the driver.
    owns: Callable[[str, str], bool]
    cards: Callable[[System], list[PciDevice]]
    # By PCI id: the card's name and MiB. For a host that has no driver to ask yet.
    models: Mapping[str, tuple[str, int]]
    # The version of the vendor's module, if that is loaded.
    loaded: Callable[[System], str | None]
    # Takes a mirror's URL. Raises SettingError on a system that the vendor does not support.
    source: Callable[[System, str | None], Source]
    # Takes the version, the survey's `machine`, and the container engine if an image is used.
    recipe: Callable[[System, str, Mapping[str, Any], str | None], Recipe]
    problems: Callable[[System], Iterator[Problem]]
    # Names the programs that are using cards, where the vendor's tool can tell.
    card_users: Callable[[System], list[str]] | None = None
    # Services that keep the module in use.
    holders: tuple[str, ...] = ()
    # The program that containers need, and the engines that cannot do without it.
    container_program: tuple[str, tuple[str, ...]] = ("", ())
    # How long the cards may take to come up.
    start_seconds: int = 60
