"""What a host needs for an engine that compiles kernels as it starts."""

from collections.abc import Iterator
from dataclasses import replace

from inferfleet.engines.base import Toolchain
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.software.runtimes import Environment
from inferfleet.plan.software.wheels import read_name


def toolchain_for(environment: Environment, seen: Toolchain | None) -> Toolchain:
    """The host's, with what a runtime that inferfleet builds will bring."""
    if not (seen and environment.pin and environment.pin.python):
        return seen or Toolchain()
    wheels = {read_name(wheel.name)[0] for wheel in environment.pin.all_wheels}
    # conda-forge's Python has its headers.
    headers = seen.headers or bool(environment.base)
    return replace(seen, headers=headers, flashinfer_kernels="flashinfer-jit-cache" in wheels)


def toolchain_packages(spec: ReleaseSpec, host: Survey) -> list[str]:
    """What the distribution can add. The headers of a user's own Python are not among that."""
    toolchain, manager, needs = spec.toolchain, host.system.manager, spec.usual_launches[0].needs
    if not (needs and needs.compiles and manager and host.supervisor == "systemd"):
        return []
    packages = []
    if not toolchain.compiler and "CC" not in spec.service.env:
        packages += ["gcc", "libc6-dev"] if manager == "apt" else ["gcc"]
    if not toolchain.headers and host.machine["python"].startswith(f"{toolchain.python}."):
        packages.append(f"python{toolchain.python}-{'dev' if manager == 'apt' else 'devel'}")
    return packages


def check_toolchain(spec: ReleaseSpec, host: Survey) -> Iterator[SettingWarning]:
    """Name what is lacking and will not be installed."""
    toolchain, needs = spec.toolchain, spec.usual_launches[0].needs
    lacking, coming = [], toolchain_packages(spec, host)
    if not toolchain.compiler and "gcc" not in coming:
        lacking.append("a C compiler (gcc)")
    if not toolchain.headers and not any(name.startswith("python") for name in coming):
        lacking.append(f"the headers of Python {toolchain.python} (Python.h)")
    if not (lacking and needs and needs.compiles):
        return
    message = f"{spec.service.engine} compiles kernels as it starts, and the host lacks "
    message += f"{' and '.join(lacking)}. Install what it lacks, or use runtime.image."
    # A running engine has what it compiled in its cache.
    if needs.compiles == "always" and not host.service(spec.name).answers:
        raise SettingError(message, "runtime")
    yield ("runtime",), message
