"""The parsers, on the output of real tools, where such captures lie beside the project."""

import re

import pytest

from inferfleet.accelerators import ACCELERATORS, gaudi_driver, nvidia_driver, nvidia_health
from inferfleet.accelerators.base import listed
from inferfleet.accelerators.listing import MIB, mebibytes
from inferfleet.accelerators.system import System
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator
from inferfleet.probe.devices.cards import table
from tests.support.controller import PROJECT
from tests.unit.accelerators.test_cards import read

SAMPLES = PROJECT.parent / "shared/samples"

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="there are no captures")

GPUS = {
    "h100-590": ("NVIDIA H100 80GB HBM3", "590.48.01", 81559, "9.0"),
    "h100-mig-590": ("NVIDIA H100 80GB HBM3", "590.48.01", 81559, "9.0"),
    "h200-590": ("NVIDIA H200", "590.48.01", 143771, "9.0"),
    "l40s-595": ("NVIDIA L40S", "595.80", 46068, "8.9"),
    "rtx2080s-610": ("NVIDIA GeForce RTX 2080 SUPER", "610.57.04", 8192, "7.5"),
}
# The others' load takes under a tenth of their memory, which leaves room for an engine.
FULL = ("h100-590", "h100-mig-590", "h200-590")
PROCESSES = {
    "h100-590.compute-apps-load": (3, "./gpu_burn (pid 11345)"),
    "h100-mig-590.compute-apps-load": (3, "./gpu_burn (pid 21198)"),
    "h200-590.compute-apps-idle": (0, None),
}
MODULES = {
    "query-gaudi2-four-cards-units": {0: 2, 2: 0, 3: 3, 6: 1},
    "query-module-id-gaudi2e": dict(enumerate((2, 6, 3, 7, 0, 4, 5, 1))),
    "query-module-id-unsorted": dict(enumerate((6, 7, 4, 2, 5, 3, 0, 1))),
}


def sample(name):
    (path,) = SAMPLES.glob(f"*/{name}.*")
    return path.read_text()


def answering(files=None, **outputs):
    return System(files=files or {}, answers={k: {"output": v} for k, v in outputs.items()})


def on_the_bus(name, vendor):
    pattern = rf"^(\S+) .*?\[(\w{{4}})\]: .*\[{vendor}:(\w{{4}})\]"
    rows = re.findall(pattern, sample(name), re.MULTILINE)
    return System(pci=[{"address": a, "kind": kind, "device": id} for a, kind, id in rows])


def test_no_query_is_left_out():
    read_here = {f"{gpu}.query-gpu-{state}" for gpu in GPUS for state in ("idle", "load")}
    read_here |= {*PROCESSES, *MODULES, "query-gaudi1-nounits"}
    at_hand = [*SAMPLES.glob("gaudi/*.csv"), *SAMPLES.glob("nvidia/*.csv")]

    assert {path.stem for path in at_hand} == read_here


@pytest.mark.parametrize("state", ["idle", "load"])
@pytest.mark.parametrize("gpu", GPUS)
def test_nvidia_smis_cards(gpu, state):
    output = sample(f"{gpu}.query-gpu-{state}")

    found = read("nvidia", output)

    assert (found.model, found.driver, found.memory / MIB, found.capability) == GPUS[gpu]
    assert (found.ids, bool(found.busy)) == ((0,), state == "load" and gpu in FULL)
    causes = [one.cause for one in nvidia_health.problems(answering(health=output))]
    assert causes == ["card 0 is split by MIG, and shows no instance."] * ("mig" in gpu)


def test_nvidia_smis_mig_instances():
    output = sample("h100-mig-590.query-gpu-idle")
    listing = sample("h100-mig-590.list")
    machine = {"cards": {"output": output}, "instances": listing}

    found = ACCELERATORS["nvidia"].hardware(Accelerator(kind="nvidia"), machine)

    assert listed(found.ids) == "0:0,0:1,0:2,0:3"
    assert [card.memory >> 30 for card in found.found] == [40, 20, 10, 10]
    assert all(f"(UUID: {card.selector})" in listing for card in found.found)
    assert not list(nvidia_health.problems(answering(health=output, instances=listing)))


@pytest.mark.parametrize("name", PROCESSES)
def test_nvidia_smis_processes(name):
    users = nvidia_health.card_users(answering(processes=sample(name)))

    assert (len(users), users[-1] if users else None) == PROCESSES[name]


@pytest.mark.parametrize("name", MODULES)
def test_hl_smis_modules(name):
    rows, found = table(sample(name), "module_id"), read("gaudi", sample(name))

    assert {int(row["index"]): int(row["module_id"]) for row in rows} == MODULES[name]
    assert (found.ids, found.busy) == (tuple(sorted(MODULES[name].values())), ())


def test_hl_smi_without_units():
    rows = table(sample("query-gaudi1-nounits"), "memory.total")

    assert [int(row["temperature.aip"]) for row in rows] == [29, 32, 30, 35, 31, 33, 31, 34]
    memories = {(mebibytes(row["memory.used"]), mebibytes(row["memory.total"])) for row in rows}
    assert memories == {(512 * MIB, 32768 * MIB)}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gaudi", "fail-hl-smi-no-driver"), ("nvidia", "fail-smi-no-driver")],
)
def test_a_tool_without_its_driver(kind, name):
    with pytest.raises(SettingError, match=f"lists no card: {sample(name)[:30]}"):
        read(kind, sample(name))


def test_the_loaded_module_and_a_mismatch():
    def running(name, **outputs):
        return answering({nvidia_health.VERSION_FILE: sample(name)}, **outputs)

    assert nvidia_health.loaded(running("proc-version-open")) == "580.95.05"
    system = running("proc-version-proprietary", health=sample("fail-smi-mismatch"))
    (problem,) = nvidia_health.problems(system)
    assert problem.cause.startswith("module 580.173.02 is loaded, and the libraries are")


def test_xids():
    assert nvidia_health.grave_xids(sample("fail-dmesg-xid119")) == {"0000:9b:00": [119]}
    assert nvidia_health.grave_xids(sample("fail-xid-shapes")) == {
        "0000:03:00": [79],
        "0000:00:00": [149],
        "0009:01:00": [154],
    }


def test_gaudis_firmware_and_packages():
    def problems(driver):
        files = {"/sys/module/habanalabs/version": driver}
        return list(gaudi_driver.problems(answering(files, firmware=sample("firmware-spi-line"))))

    assert problems("1.20.1-366eb9c") == []
    assert "firmware is from 1.20, and the driver is 1.23" in problems("1.23.0-2eae87a")[0].cause
    machine = {"cores": 8, "memory_bytes": 1 << 40}
    recipe = gaudi_driver.recipe(System(manager="apt"), "1.23.0-695", machine, None)
    assert set(recipe.packages) < set(re.findall(r"(\S+)/jammy", sample("apt-list-1.23")))


@pytest.mark.parametrize(
    ("name", "vendor", "driver", "cards", "model"),
    [
        ("lspci-nn-gaudi2e", "1da3", gaudi_driver, 8, "HL-288E"),
        ("lspci-nn-1xa10", "10de", nvidia_driver, 1, "A10"),
        ("lspci-nn-8xa100-nvswitch", "10de", nvidia_driver, 8, "A100"),
    ],
)
def test_cards_and_switches_on_the_bus(name, vendor, driver, cards, model):
    system = on_the_bus(name, vendor)

    assert [driver.MODELS[card.device][0] for card in driver.cards(system)] == [model] * cards
    assert nvidia_health.has_switch(system) == ("nvswitch" in name)
