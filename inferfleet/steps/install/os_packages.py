"""Installs system packages through pyinfra's apt and dnf operations, from inside a step."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import paramiko
from pyinfra.api.exceptions import NestedOperationError, PyinfraError
from pyinfra.context import ctx_host
from pyinfra.operations import apt, dnf, server

from inferfleet.agent.host import packages as host_packages
from inferfleet.agent.host.packages import finish_installing
from inferfleet.errors import Failure
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.ssh.sudo import root_arguments

SHOWN_LINES = 8

# apt prints these, from DKMS and from its solver, among its ordinary output.
_CAUSES = r"Error!|make\.log|Depends:|Conflicts:|Breaks:"
# Unattended upgrades often have the lock just after a boot.
_APT = ("-o", "DPkg::Lock::Timeout=600", "--allow-change-held-packages", "--ignore-hold")
# Or Ubuntu would restart the services that use an upgraded library, engines among them.
_ENV = {"NEEDRESTART_SUSPEND": "1"}
_DNF = ("--disableplugin=versionlock", "--allowerasing", "--setopt=install_weak_deps=False")


def refresh(plan: HostPlan) -> None:
    """dnf does this by itself."""
    if plan.seen.system.manager == "apt":
        plan.agent.remote(finish_installing)()
        _perform(plan, apt.update, "Update apt's lists")


def offered(
    plan: HostPlan, names: Iterable[str], repository: str | None = None
) -> dict[str, list[str]]:
    manager = plan.seen.system.manager
    return plan.agent.remote(host_packages.offered)(manager, [*names], repository)


def install(
    plan: HostPlan,
    packages: Mapping[str, str | None],
    download_only: bool = False,
    preferences: str | None = None,
) -> None:
    """Each at its version, where one is given, be that up or down."""
    title = f"{'Download' if download_only else 'Install'} {', '.join(packages)}"
    if not packages:
        return
    if plan.seen.system.manager == "apt":
        options = [*_APT, "--download-only"] if download_only else [*_APT]
        options += ["-o", f"Dir::Etc::Preferences={preferences}"] if preferences else []
        arguments = {"allow_downgrades": True, "no_recommends": True}
        operation, joint = apt.packages, "="
    else:
        options = [*_DNF, "--downloadonly"] if download_only else [*_DNF]
        arguments = {}
        operation, joint = dnf.packages, "-"  # type: ignore[assignment]
    names = [f"{name}{joint}{version}" if version else name for name, version in packages.items()]
    _perform(
        plan, operation, title, packages=names, extra_install_args=shlex.join(options), **arguments
    )


def remove(plan: HostPlan, names: Sequence[str]) -> None:
    """pyinfra's operations overlook a half-installed deb, and an rpm that is no longer offered."""
    if not names:
        return
    if plan.seen.system.manager == "apt":
        # apt fails on a name that it does not know, as of one that has just been purged.
        known = shlex.join(["dpkg-query", "--show", "--showformat=${binary:Package} ", *names])
        purge = f"apt-get purge -y {shlex.join(_APT)} $({known} 2>/dev/null)"
        command = f"DEBIAN_FRONTEND=noninteractive {purge}"
    else:
        command = f"dnf remove -y --disableplugin=versionlock --noautoremove {shlex.join(names)}"
    _perform(plan, server.shell, f"Remove {', '.join(names)}", commands=[command])


def _perform(plan: HostPlan, operation: Callable[..., Any], title: str, **arguments: Any) -> None:
    """While pyinfra is executing, an operation runs at once."""
    host = plan.host
    try:
        # The rollout's greenlets have no current host.
        with ctx_host.use(host):
            operation(name=title, _env=_ENV, **root_arguments(host, plan.agent.access), **arguments)
    except NestedOperationError as error:
        outcome = host.state.get_op_data_for_host(host, error.args[0]).operation_meta
        causes = [line for line in outcome.stdout_lines if re.search(_CAUSES, line)]
        ending = outcome.stderr_lines or outcome.stdout_lines
        lines = dict.fromkeys([*causes[:SHOWN_LINES], *ending[-SHOWN_LINES:]])
        said = "".join(f"\n  | {line}" for line in lines)
        raise Failure(f"{plan.seen.system.manager} failed.{said}") from None
    except (PyinfraError, OSError, paramiko.SSHException) as error:
        raise Failure(f"{plan.seen.system.manager} could not be run: {error}") from None
