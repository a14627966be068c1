"""What vLLM compiles or downloads on a bare host."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from inferfleet.accelerators import Hardware
from inferfleet.engines.base import Toolchain
from inferfleet.errors import SettingError
from inferfleet.plan.host.survey import ObservedService
from inferfleet.plan.software.shapes import Shape
from inferfleet.plan.validate.toolchain import check_toolchain, toolchain_packages
from inferfleet.probe.host.toolchain import describe_toolchain
from inferfleet.probe.layout import Layout
from tests.support.rendering import CPU, NVIDIA

BARE = Toolchain(compiler=False, headers=False, python="3.12", nvcc=False)
OFF = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}


@pytest.fixture
def planned(render):
    def plan(version="0.30.0", toolchain=BARE, capability="9.0", is_quantized=False, **settings):
        spec = render("vllm", NVIDIA, version, **settings).spec
        model = replace(spec.model, shape=Shape(32, 8, is_quantized=is_quantized))
        hardware = Hardware("nvidia", capability=capability)
        return replace(spec, toolchain=toolchain, hardware=hardware, model=model)

    return plan


def host(manager="apt", supervisor="systemd", python="3.12.3"):
    system, machine = SimpleNamespace(manager=manager), {"python": python}
    return SimpleNamespace(
        system=system,
        supervisor=supervisor,
        machine=machine,
        service=lambda name: ObservedService(),
    )


@pytest.mark.parametrize(
    ("version", "capability"), [("0.21.0", "7.5"), ("0.30.0", "8.0"), ("0.33.0", "9.0")]
)
def test_without_nvcc_the_kernels_that_need_it_are_turned_off(planned, version, capability):
    assert OFF.items() <= planned(version, capability=capability).usual_launches[0].env.items()


@pytest.mark.parametrize(
    "settings",
    [
        {"version": "0.20.0"},
        {"version": "0.34.0"},
        {"capability": "7.5"},
        {"task": "embed"},
        {"args": {"logprobs-mode": "processed_logprobs"}},
        {"env": {"VLLM_USE_FLASHINFER_SAMPLER": "0"}},
        {"toolchain": replace(BARE, flashinfer_kernels=True)},
    ],
)
def test_a_launch_that_worked_without_nvcc_keeps_its_release(planned, settings):
    bare = planned(**settings)

    assert bare.release(Layout()).id == replace(bare, toolchain=Toolchain()).release(Layout()).id


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, ""),
        ({"is_quantized": True}, ""),
        ({"capability": "12.0"}, ""),
        ({"capability": "10.0"}, "the host has no nvcc"),
        ({"args": {"attention-backend": "FLASHINFER"}}, "the host has no nvcc"),
        ({"capability": "10.0", "toolchain": Toolchain()}, "downloads kernels from NVIDIA"),
        ({"version": "0.20.0", "is_quantized": True}, "set VLLM_USE_DEEP_GEMM to 0"),
    ],
)
def test_what_cannot_be_turned_off_is_named(planned, settings, warning):
    said = "".join(text for _, text in planned(**settings).usual_launches[0].warnings)

    assert warning in said
    assert bool(said) == bool(warning)


def test_gpt_oss_needs_its_vocabulary_until_vllm_carries_it(render):
    def warnings(version, **env):
        return render("vllm", CPU, version, model="openai/gpt-oss-20b", env=env).warnings

    assert "downloads this model's vocabulary at the first chat" in warnings("0.30.0")
    assert warnings("0.30.0", TIKTOKEN_ENCODINGS_BASE="encodings") == warnings("0.31.0") == ""


@pytest.mark.parametrize(
    ("manager", "packages"),
    [("apt", ["gcc", "libc6-dev", "python3.12-dev"]), ("dnf", ["gcc", "python3.12-devel"])],
)
def test_the_distribution_supplies_a_compiler_and_headers(planned, manager, packages):
    assert toolchain_packages(planned(), host(manager)) == packages
    assert list(check_toolchain(planned(), host(manager))) == []
    assert toolchain_packages(planned(toolchain=Toolchain()), host(manager)) == []


def test_what_cannot_be_installed_is_refused(planned):
    with pytest.raises(SettingError, match=r"lacks a C compiler \(gcc\) and the headers of Py"):
        list(check_toolchain(planned(), host(supervisor="supervisord")))
    with pytest.raises(SettingError, match=r"lacks the headers of Python 3\.12"):
        list(check_toolchain(planned(), host(python="3.10.12")))
    eager = planned(args={"enforce-eager": True})
    assert len(list(check_toolchain(eager, host(supervisor="supervisord")))) == 1


def test_the_probe_looks_where_the_engine_would(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(os.path.realpath(sys.executable))
    env = {"PATH": "/nowhere", "CUDA_HOME": str(tmp_path)}

    def found():
        seen = describe_toolchain(Layout(supervisor="supervisord"), str(tmp_path), env, False)
        return Toolchain(**seen).compiler, Toolchain(**seen).nvcc

    assert found() == (False, False)
    for name in ("clang", "nvcc"):
        (tmp_path / "bin" / name).touch(0o755)
    assert found() == (True, True)
