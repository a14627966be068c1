"""What is planned for a driver, and the problems that no lab host is dressed for."""

from types import SimpleNamespace

import pytest

from inferfleet.accelerators import ACCELERATORS
from inferfleet.accelerators.nvidia_health import VERSION_FILE, grave_xids
from inferfleet.accelerators.system import System
from inferfleet.agent.host import kernel
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Accelerator
from inferfleet.plan.host.drivers import Driver, choose_version
from inferfleet.plan.validate.host_problems import driver_problems, install_problems
from inferfleet.probe.host import system as probed
from inferfleet.probe.layout import Layout
from inferfleet.steps.driver import packages, swap
from inferfleet.steps.install import os_packages
from tests.unit.plan.test_plan import host

GPU = {"address": "0000:10:00.0", "device": "2330", "kind": "0302"}
GAUDI3 = {"address": "0000:10:00.0", "device": "1060", "kind": "1200"}
SWITCH = {"address": "0000:05:00.0", "device": "22a3", "kind": "0680"}
UBUNTU = {"id": "ubuntu", "version": "22.04", "codename": "jammy", "manager": "apt"}
LISTINGS = {
    "nvidia": "index, driver_version, memory.total, memory.used\n0, 580.95.05, 81559 MiB, 0 MiB",
    "gaudi": "module_id, driver_version, memory.used\n0, 1.22.0-4f2c1de, 672 MiB",
}


def driver(kind, wanted=None, listing=None, supervisor="systemd", image=False, **facts):
    answers = {name: {"output": text} for name, text in facts.pop("answers", {}).items()}
    pci = [GPU if kind == "nvidia" else GAUDI3]
    system = System(**UBUNTU | {"pci": pci, "answers": answers} | facts)
    output = LISTINGS[kind] if listing is None else listing
    machine = {"cards": {"status": 0, "output": output}, "cores": 160, "memory_bytes": 1 << 40}
    seen = host().model_copy(
        update={"system": system, "machine": machine, "supervisor": supervisor}
    )
    return Driver(ACCELERATORS[kind].vendor, Accelerator(kind=kind, driver=wanted), seen, image)


def problems(driver):
    found = [*install_problems(driver, ()), *driver_problems(driver)]
    assert all(one.fix for one in found)
    return [f"{one.severity}, {one.check}: {one.cause}" for one in found]


def reading(field, value):
    return {"answers": {"health": f"index, {field}\n0, {value}"}}


@pytest.mark.parametrize(
    ("facts", "problem"),
    [
        (reading("mig.mode.current", "Enabled"), "warning, health: card 0 is split"),
        (reading("ecc.errors.uncorrected.volatile.total", 3), "warning, health: card 0 counts 3"),
        (reading("remapped_rows.pending", "Yes"), "warning, health: card 0 has a memory row"),
        (reading("remapped_rows.failure", "Yes"), "error, health: card 0 has run out"),
        (reading("mig.mode.current", "[Unknown Error]"), "error, health: card 0 does not answer"),
        (
            {"answers": {"state": "index, pstate\n0, [GPU requires reset]"}},
            "error, health: card 0 has faulted",
        ),
        (
            {
                "answers": {
                    "state": "index, pstate\n0, [GPU requires reset]",
                    "recovery": "index, gpu_recovery_action\n0, Reset",
                }
            },
            "error, health: card 0 asks for this: Reset",
        ),
        ({"listing": ""}, "error, driver: no driver is loaded for its 1 cards"),
        ({"listing": "", "pci": [GPU | {"driver": "nouveau"}]}, "error, driver: nouveau has"),
        ({"image": True}, "error, containers: containers cannot use the cards without nvidia-ctk"),
        ({"wanted": "595", "supervisor": "supervisord"}, "error, driver: the host has driver 580"),
        (
            {"image": True, "programs": ["nvidia-ctk"], "container_engine": "podman"}
            | {"has_old_podman": True},
            "error, containers: Podman before 4.1",
        ),
        (
            {"wanted": "595", "answers": {"processes": "pid, process_name\n41, small.py"}},
            "error, busy: small.py (pid 41) is using a card",
        ),
        ({"wanted": "595", "id": "arch"}, "error, system: NVIDIA has no packages for arch"),
        (
            {
                "wanted": "595",
                "listing": LISTINGS["nvidia"].replace(" 0 MiB", " 70000 MiB"),
                "answers": {"processes": "pid, process_name\n41, train.py"},
            },
            "error, busy: train.py (pid 41) is using card 0",
        ),
    ],
)
def test_an_nvidia_hosts_problem_is_the_only_one_found(facts, problem):
    (found,) = problems(driver("nvidia", **facts))

    assert found.startswith(problem)


def test_sound_hosts_have_no_problem():
    assert problems(driver("nvidia")) == problems(driver("gaudi")) == []
    assert problems(driver("nvidia", **reading("remapped_rows.pending", "[N/A]"))) == []
    assert problems(driver("nvidia", "580.95.05", listing="")) == []


@pytest.mark.parametrize(
    ("device", "kernel", "iommu", "severities"),
    [
        ("1060", "6.8.0-45-generic", "DMA-FQ", ["error"]),
        ("1060", "5.15.0-122-generic", "DMA", ["warning"]),
        ("1020", "6.8.0-45-generic", "DMA-FQ", ["warning"]),
        ("1060", "6.8.0-45-generic", "identity", []),
        ("1060", "6.8.0-45-generic", None, []),
    ],
)
def test_only_gaudi_3_on_a_new_kernel_must_have_iommu_pt(device, kernel, iommu, severities):
    found = problems(
        driver("gaudi", kernel=kernel, pci=[GAUDI3 | {"device": device, "iommu": iommu}])
    )

    assert [one.partition(", iommu: ")[0] for one in found] == severities


def test_gaudis_memory_errors_and_other_firmware_are_warnings():
    answers = {
        "ecc": "module_id, ecc.errors.uncorrected.volatile.total\n3, 2",
        "firmware": "  Firmware [SPI] Version : Preboot version hl-gaudi3-1.21.2-fw-61.0.0-sec-2",
    }
    files = {"/sys/module/habanalabs/version": "1.22.0-4f2c1de"}

    assert problems(driver("gaudi", answers=answers, files=files)) == [
        "warning, health: card 3 counts 2 uncorrected memory errors.",
        "warning, firmware: the cards' firmware is from 1.21, and the driver is 1.22.",
    ]


@pytest.mark.parametrize(
    ("facts", "wanted", "module", "fabric"),
    [
        ({}, "570.172.08", "nvidia-dkms-570-open", "nvidia-fabricmanager-570"),
        ({}, "595.91.07", "nvidia-dkms-open", "nvidia-fabricmanager"),
        ({"id": "debian"}, "580", "nvidia-kernel-open-dkms", "nvidia-fabricmanager"),
        ({"manager": "dnf"}, "570", "kmod-nvidia-open-dkms", "nvidia-fabric-manager"),
    ],
)
def test_nvidias_packages_go_by_system_branch_and_board(facts, wanted, module, fabric):
    plain = driver("nvidia", wanted, **facts).recipe
    board = driver("nvidia", wanted, image=True, pci=[GPU, SWITCH], **facts).recipe

    assert (plain.packages[0], plain.tools) == (module, ())
    assert board.packages == (*plain.packages, fabric)
    assert "nvidia-container-toolkit" in board.tools


@pytest.mark.parametrize(("used", "busy"), [(350, ()), (106448, (0,))])
def test_a_gb10_has_its_hosts_memory_and_is_busy_by_its_processes(used, busy):
    listing = "index, name, memory.total [MiB], memory.used [MiB]\n0, NVIDIA GB10, [N/A], [N/A]"
    users = f"pid, process_name, used_gpu_memory [MiB]\n41, python, {used} MiB"

    found = driver("nvidia", listing=listing, answers={"processes": users}).hardware()

    assert (found.memory, found.shares_memory, found.busy) == (1 << 40, True, busy)


@pytest.mark.parametrize(
    ("kernel", "flavour"),
    [
        ("6.12.57+deb13-cloud-amd64", "cloud-amd64"),
        ("6.12.57+deb13-amd64", "amd64"),
        ("6.1.0-40-cloud-arm64", "cloud-arm64"),
        ("6.8.0-45-generic", "generic"),
        ("6.8.0-1015-nvidia-64k", "nvidia-64k"),
    ],
)
def test_the_next_kernel_gets_the_headers_of_its_flavour(monkeypatch, kernel, flavour):
    installed = []
    monkeypatch.setattr(os_packages, "offered", lambda _, names: {name: ["1"] for name in names})
    monkeypatch.setattr(os_packages, "install", lambda _, names: installed.extend(names))

    packages._install_build_needs(None, driver("nvidia", "580", kernel=kernel))

    assert {name for name in installed if "headers" in name} == {
        f"linux-headers-{kernel}",
        f"linux-headers-{flavour}",
    }


@pytest.mark.parametrize("system", ["debian", "ubuntu"])
def test_a_missing_dependency_on_debian_points_to_contrib(monkeypatch, system):
    def refuse(*_, **__):
        raise Failure("apt failed.\n  | a : Depends: b but it is not installable")

    monkeypatch.setattr(os_packages, "install", refuse)
    for step in ("_add_repository", "_install_build_needs", "_order"):
        monkeypatch.setattr(packages, step, lambda *_: packages.PackageChanges({}, []))

    with pytest.raises(Failure, match="Depends: b") as failure:
        packages.download(None, driver("nvidia", "580", listing="", id=system))

    assert ("contrib" in str(failure.value)) == (system == "debian")


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_only_docker_gets_habanas_runtime(engine):
    recipe = driver("gaudi", "1.22", image=True, container_engine=engine).recipe

    assert ("habanalabs-container-runtime" in recipe.packages) == (engine == "docker")


def test_a_v100_gets_the_proprietary_module():
    recipe = driver("nvidia", "580", pci=[GPU | {"device": "1db5"}]).recipe

    assert recipe.packages[0] == "nvidia-dkms-580"


def test_a_driver_from_a_run_file_is_left_as_it_is():
    files = {VERSION_FILE: "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.95.05  Tue Sep 23"}
    found = driver("nvidia", "580.95.05", files=files)

    assert (found.needs_install, found.is_unsettled) == (False, False)


def test_a_running_driver_is_named_without_its_distributions_suffix():
    package = {"nvidia-dkms-580-open": {"version": "580.95.05-0ubuntu0.24.04.1"}}

    assert driver("nvidia", packages=package).running == "580.95.05"


def test_a_bare_ubuntu_22_04_gets_docker_as_its_podman_is_too_old():
    assert System(**UBUNTU).chosen_engine == "docker"
    assert System(**UBUNTU | {"version": "24.04"}).chosen_engine == "podman"


def test_huge_pages_are_never_lowered():
    assert driver("gaudi", "1.22").huge_pages == 17601
    assert driver("gaudi", "1.22", answers={"huge pages": "32768\n"}).huge_pages == 32768


def test_a_partial_version_takes_the_newest_that_it_begins():
    offered = ["1.2.0-9", "1.22.0-99", "1.22.0-740", "3:1.22.1-6.el9", "1.23.0-695"]

    def chosen(wanted):
        return choose_version("dkms", offered, wanted, "URL")

    assert [*map(chosen, ["1.2", "1.22", "1.22.0"])] == ["1.2.0-9", "3:1.22.1-6.el9", "1.22.0-740"]
    with pytest.raises(SettingError, match=r"URL has no dkms 1\.22\.0-74\. It has 1\.2\.0-9, "):
        chosen("1.22.0-74")


@pytest.mark.parametrize(
    ("change", "is_grave"),
    [
        ("0x0 (None) to 0x1 (GPU Reset Required)", True),
        ("0x0 (None) to 0x2 (Node Reboot Required)", True),
        ("0x0 (None) to 0x4 (Drain and Reset)", True),
        ("0x4 (Drain and Reset) to 0x0 (None)", False),
    ],
)
def test_xid_154_is_as_grave_as_the_recovery_that_it_names(change, is_grave):
    line = f"NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from {change}"

    assert grave_xids(line) == ({"0000:01:00": [154]} if is_grave else {})


def test_debians_renamed_module_is_found(monkeypatch):
    def modinfo(argv):
        is_there = argv[-1] == "nvidia-current"
        return {"status": int(not is_there), "output": "version:  535.247.01\n" * is_there}

    monkeypatch.setattr(probed, "ask", modinfo)

    assert probed._module_of("6.1.0-40-amd64", "nvidia") == {"version": "535.247.01"}
    assert probed._module_of("6.1.0-40-amd64", "habanalabs") == {}


@pytest.mark.parametrize(("wanted", "daemon"), [("580", "580.95.05-0ubuntu1"), ("550", None)])
def test_the_persistence_daemon_is_installed_where_it_is_a_package(monkeypatch, wanted, daemon):
    def offers(plan, driver, names):
        found = {name: [f"{wanted}.95.05-0ubuntu1"] for name in names}
        return found | {"nvidia-persistenced": ["580.95.05-0ubuntu1", "595.91.07-1ubuntu1"]}

    monkeypatch.setattr(packages, "_offers", offers)
    for step in ("_add_repository", "_install_build_needs", "os_packages.install"):
        monkeypatch.setattr(f"{packages.__name__}.{step}", lambda *_, **__: None)
    plan = SimpleNamespace(agent=SimpleNamespace(remote=lambda _: lambda **_: None))

    order = packages.download(plan, driver("nvidia", wanted, listing=""))

    assert order.wanted.get("nvidia-persistenced") == daemon


@pytest.mark.parametrize(
    ("engine", "has_toolkit", "containers", "outcome"),
    [
        ("docker", False, "", ["systemctl restart docker"]),
        ("docker", False, "3f9a1c\n", ["a warning"]),
        ("docker", True, "", []),
        ("podman", False, "", []),
    ],
)
def test_an_idle_docker_is_restarted_for_a_new_toolkit(
    monkeypatch, engine, has_toolkit, containers, outcome
):
    happened = []

    def run(*argv, **_):
        happened.extend([" ".join(argv)] * ("restart" in argv))
        return containers if argv[0] == "docker" else "active\n"

    monkeypatch.setattr(kernel, "run", run)
    toolkit = {"nvidia-container-toolkit": {"version": "1.19.0-1"}} if has_toolkit else {}
    before = driver("nvidia", "580", image=True, container_engine=engine, packages=toolkit)
    plan = SimpleNamespace(
        agent=SimpleNamespace(
            remote=lambda handler: lambda **a: handler(Layout(), **a | {"files": {}})
        ),
        warn=lambda _: happened.append("a warning"),
    )

    swap._configure(plan, before, before.missing_tools)

    assert happened == outcome
