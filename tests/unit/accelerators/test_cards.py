from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator, Service
from inferfleet.plan.host.placement import place

BOARD = Hardware("gaudi", cards=8, ids=tuple(range(8)))


def service(cards=None, replicas=1, engine="vllm"):
    return Service(group="g", engine=engine, model="/m", tensor_parallel=cards, replicas=replicas)


def read(kind, output, **stated):
    machine = {"cards": {"status": 0, "output": output}}
    return replace(ACCELERATORS[kind].hardware(Accelerator(kind=kind, **stated), machine), found=())


def test_hl_smi_is_read_by_module_and_by_the_memory_in_use():
    output = """module_id, name, driver_version, memory.total [MiB], memory.used [MiB]
5, HL-325L, 1.24.1-0c1d2e3, 131072 MiB, 672 MiB
4, HL-325L, 1.24.1-0c1d2e3, 131072 MiB, 90000 MiB
"""
    assert read("gaudi", output, driver="1.24.1-482") == Hardware(
        "gaudi", "HL-325L", 2, "1.24.1-0c1d2e3", 128 << 30, ids=(4, 5), busy=(4,)
    )
    with pytest.raises(SettingError, match="the host shows only 2"):
        read("gaudi", output, count=8)
    with pytest.raises(SettingError, match=r"the host runs 1\.24\.1"):
        read("gaudi", output, driver="1.22.0-740")


def test_what_nvidia_smi_does_not_know_is_not_zero():
    output = "index, name, driver_version, memory.total [MiB], memory.used [MiB], compute_cap\n"
    output += "0, NVIDIA A100, 580.95.05, [N/A], [Not Supported], 8.0\n"

    assert read("nvidia", output) == Hardware(
        "nvidia", "NVIDIA A100", 1, "580.95.05", None, ids=(0,), capability="8.0"
    )
    with pytest.raises(SettingError, match="lists no card: Failed to initialize NVML"):
        read("nvidia", "Failed to initialize NVML: Driver/library version mismatch\n")


def test_an_h20_may_be_the_3e():
    kind = ACCELERATORS["nvidia"]
    stated = Accelerator(kind="nvidia", model=kind.model_of("NVIDIA H20-3e"))

    assert kind.hardware(stated, {}).memory == 143771 << 20


@pytest.mark.parametrize("name", ["NVIDIA GH200 144G HBM3e", "NVIDIA GB200", "NVIDIA H200"])
def test_the_page_cache_is_named_where_it_can_fill_a_card(name):
    with pytest.raises(SettingError, match="Something else is using 0") as refusal:
        place({"a": service()}, Hardware("nvidia", name, 1, ids=(0,), busy=(0,)), {})

    assert ("vm.drop_caches=1" in str(refusal.value)) == (" G" in name)


def test_the_largest_go_first_and_the_rest_share_what_is_left():
    services = {
        "one": service(1),
        "rest": service(),
        "four": service(4),
        "cpu": service(engine="llamacpp"),
    }

    assert place(services, BOARD, {}) == {
        "four": ((0, 1, 2, 3),),
        "rest": ((4, 5),),
        "one": ((6,),),
        "cpu": (),
    }


def test_only_gaudi_needs_aligned_groups():
    assert place({"a": service(2)}, replace(BOARD, busy=(0,)), {}) == {"a": ((2, 3),)}
    assert place({"a": service(2)}, replace(BOARD, kind="nvidia", busy=(0,)), {}) == {
        "a": ((1, 2),)
    }


def test_a_running_service_keeps_its_cards_as_it_grows():
    placed = place({"a": service(2, replicas=2)}, replace(BOARD, busy=(6, 7)), {"a": ((6, 7),)})

    assert placed == {"a": ((6, 7), (0, 1))}


@pytest.mark.parametrize(
    ("services", "held", "message"),
    [
        (
            {"a": service(8, 2)},
            {},
            "requires 16 cards, but a host has 8. Set tensor_parallel to 1, 2 or 4",
        ),
        ({"a": service(None, 9)}, {}, "Lower replicas"),
        ({"a": service(3)}, {}, "1, 2, 4 or 8 of these cards, not 3"),
        ({"a": service(4), "b": service(8)}, {}, "other services leave 4 of 8"),
        ({"a": service(4)}, {"x": ((3,),), "y": ((4,),)}, 'Service "x" runs on 3.'),
    ],
)
def test_a_shortage_names_a_way_out(services, held, message):
    with pytest.raises(SettingError, match=message):
        place(services, BOARD, held)


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(1, 4)), min_size=1, max_size=4)
)
def test_whatever_adds_up_is_placed_aligned_unshared_and_for_good(sizes):
    while sum(cards * replicas for cards, replicas in sizes) > 8:
        sizes.pop()
    services = {f"s{index}": service(*size) for index, size in enumerate(sizes)}

    placed = place(services, BOARD, {})

    groups = [cards for replicas in placed.values() for cards in replicas]
    used = [card for cards in groups for card in cards]
    assert len(set(used)) == len(used) == sum(cards * replicas for cards, replicas in sizes)
    assert all(cards[0] % len(cards) == 0 for cards in groups)
    reordered = dict(reversed(services.items()))
    assert place(reordered, replace(BOARD, busy=tuple(used)), placed) == placed
