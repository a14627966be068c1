"""The packages of one version of a driver: found, downloaded, installed and held."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from inferfleet.agent.host import packages
from inferfleet.agent.host.kernel import build_modules
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.versions import agree, is_release_of
from inferfleet.plan.host.drivers import Driver, choose_version
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.install import os_packages
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.worker import work


@dataclass(frozen=True)
class PackageChanges:
    """Packages with their exact versions, and those of another version that must go."""

    wanted: dict[str, str | None]
    unwanted: list[str]
    preferences: str | None = None


def download(plan: HostPlan, driver: Driver) -> PackageChanges:
    """All that can be done while the old driver is in use."""
    installed = driver.packages
    is_in_place = driver.installed and not driver.missing_additions
    is_right = all(is_release_of(p.upstream, driver.wanted or "") for p in installed.values())
    module = driver.system.kernels.get(driver.system.kernel)
    has_module = module and agree(module.version or "", driver.wanted or "")
    if is_in_place and is_right and has_module and all(p.whole for p in installed.values()):
        # It has only to be loaded, and that must work when the repository is out of reach.
        return PackageChanges({}, [])
    _add_repository(plan, driver)
    recipe = driver.recipe
    order = _order(plan, driver, [*recipe.packages], list(installed), recipe.if_offered)
    _install_build_needs(plan, driver)
    try:
        os_packages.install(plan, order.wanted, download_only=True, preferences=order.preferences)
    except Failure as failure:
        if driver.system.id != "debian" or "Depends:" not in str(failure):
            raise
        advice = "NVIDIA's packages may need some from Debian's contrib. Add it to apt's sources."
        raise Failure(f"{failure}\n{advice}") from None
    return order


def is_offered(plan: HostPlan, driver: Driver) -> bool:
    module = driver.recipe.packages[0]
    versions = _offers(plan, driver, [module])[module]
    return any(is_release_of(one.rpartition(":")[2], driver.wanted or "") for one in versions)


def _offers(plan: HostPlan, driver: Driver, names: Iterable[str]) -> dict[str, list[str]]:
    on_apt = driver.system.manager == "apt"
    return os_packages.offered(plan, names, driver.source.url if on_apt else driver.vendor.name)


def install(plan: HostPlan, driver: Driver, order: PackageChanges) -> None:
    manager = driver.system.manager
    if order.wanted:
        plan.agent.remote(packages.hold)(manager=manager, names=[], release=list(driver.packages))
        os_packages.remove(plan, order.unwanted)
        os_packages.install(plan, order.wanted, preferences=order.preferences)
        plan.agent.remote(build_modules)(kernels=list(driver.system.kernels))


def add_missing(plan: HostPlan, driver: Driver) -> None:
    """To a driver that is running, at its own version."""
    if not driver.missing_additions:
        return
    _add_repository(plan, driver)
    names = [name for name in driver.missing_additions if name in driver.recipe.additions]
    order = _order(plan, driver, names, [])
    os_packages.install(plan, order.wanted, preferences=order.preferences)


def hold(plan: HostPlan, driver: Driver) -> None:
    """A hold on one package does not hold those that it needs, so each gets its own."""
    system = driver.system
    if system.manager == "dnf":
        os_packages.install(plan, {"python3-dnf-plugin-versionlock": None})
    tools = [name for name in driver.recipe.tools if name in system.packages]
    plan.agent.remote(packages.hold)(system.manager, names=[*driver.packages, *tools], release=[])


def _add_repository(plan: HostPlan, driver: Driver) -> None:
    source, mirror = driver.source, driver.accelerator.repository
    if mirror and mirror.key and mirror.key.folder:
        keys = [base64.b64encode(mirror.key.path.read_bytes()).decode()]
    else:
        keys = _fetch_keys(plan, [mirror.key.written] if mirror and mirror.key else [*source.keys])
    name, manager = driver.vendor.name, driver.system.manager
    plan.agent.remote(packages.add_repository)(manager, name, source.url, source.suite, keys)
    os_packages.refresh(plan)


def _fetch_keys(plan: HostPlan, urls: list[str]) -> list[str]:
    """The host may have a proxy for its package manager alone, so the controller tries too."""
    keys, reason = [], ""
    for url in urls:
        try:
            keys.append(plan.agent.remote(packages.fetch_key)(url=url))
        except ConnectionLost:
            raise
        except Failure as failure:
            reason = reason or str(failure)
            with suppress(Failure):
                keys.append(plan.run.call_once(_read_key, url))
    if not keys:
        raise Failure(f"{reason} Name a mirror and its key: repository: {{url: URL, key: FILE}}.")
    return keys


def _read_key(url: str) -> str:
    return str(work(url, "read_key", url=url))


def _order(
    plan: HostPlan,
    driver: Driver,
    names: list[str],
    installed: list[str],
    if_offered: tuple[str, ...] = (),
) -> PackageChanges:
    source, on_apt = driver.source, driver.system.manager == "apt"
    everything = dict.fromkeys([*names, *installed, *if_offered, *driver.missing_tools])
    offers = _offers(plan, driver, everything)
    # A partial version is settled once, so that all packages get the same.
    version = driver.wanted or ""
    if not driver.needs_install:
        version = driver.installed or version
    wanted: dict[str, str | None] = {}
    try:
        for name in names:
            wanted[name] = choose_version(name, offers[name], _release(version, wanted), source.url)
    except SettingError as error:
        raise Failure(str(error)) from None
    first = next(iter(wanted.values()), None) or version
    # The site's other packages of the driver go along to the new version, or else go.
    unwanted = []
    for name in (name for name in (*installed, *if_offered) if name not in wanted):
        with suppress(SettingError):
            if not _is_replaced(name, driver):
                wanted[name] = choose_version(name, offers[name], _release(version, wanted), "")
    for name, package in ((name, driver.packages[name]) for name in installed):
        changes = wanted.get(name) != package.version
        if name not in wanted or (changes and driver.recipe.purges_first) or not package.whole:
            unwanted.append(name)
    wanted |= dict.fromkeys(driver.missing_tools)
    if not on_apt:
        return PackageChanges(wanted, unwanted)
    patterns, versions = driver.vendor.questions["packages"], [first, f"{_bare(first)}-*"]
    prefer = plan.agent.remote(packages.prefer)
    preferences = prefer(name=driver.vendor.name, patterns=patterns, versions=versions)
    return PackageChanges(wanted, unwanted, preferences)


def _is_replaced(name: str, driver: Driver) -> bool:
    """The module of another flavour, which would conflict."""
    return "dkms" in name and name != driver.recipe.packages[0]


def _bare(version: str) -> str:
    return version.partition("-")[0]


def _release(version: str, chosen: dict[str, str | None]) -> str:
    """After the first package, its release. Builds and revisions may differ between packages."""
    first = next(iter(chosen.values()), None)
    return _bare(first.rpartition(":")[2]) if first else version


def _flavour(kernel: str) -> str:
    """What follows the numbers, of which Debian 13 has one part less: 6.12.43+deb13-cloud-amd64."""
    return re.sub(r"^(\d[^-]*-)+", "", kernel)


def _install_build_needs(plan: HostPlan, driver: Driver) -> None:
    system, recipe = driver.system, driver.recipe
    prefix = "linux-headers-" if system.manager == "apt" else "kernel-devel-"
    running = prefix + system.kernel
    optional = [
        one + kernel
        for kernel in {system.kernel, *system.kernels}
        for one in (prefix, *recipe.per_kernel)
    ]
    if system.manager == "apt":
        # So that the next kernel comes with its headers, and gets the module too.
        optional.append(prefix + _flavour(system.kernel))
        offers = os_packages.offered(plan, optional)
        optional = [name for name, versions in offers.items() if versions]
    else:
        there = os_packages.offered(plan, ["kernel-devel"])["kernel-devel"]
        optional = [name for name in optional if any(name.startswith(prefix + v) for v in there)]
    try:
        os_packages.install(plan, dict.fromkeys([running, *recipe.build_needs, *sorted(optional)]))
    except Failure as failure:
        advice = "If the running kernel's headers are gone, upgrade the kernel and reboot."
        epel = " dkms comes from EPEL." if system.manager == "dnf" else ""
        raise Failure(f"{failure}\n{advice}{epel}") from None
