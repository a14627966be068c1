"""fill, cards, card_share and overrides, as far as the fleet file alone tells."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.accelerators import Hardware
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Group, Service, load_fleet
from inferfleet.plan.host.placement import all_cards, place, shares_of
from inferfleet.plan.workloads.batches import BatchSpec, find_room
from inferfleet.plan.workloads.tuning import Candidate, trial_of
from tests.support.commands import invoke
from tests.support.rendering import CPU, GAUDI, NVIDIA
from tests.unit.plan.test_rollout_plans import host_serving, spec

VLLM = {"group": "pool", "engine": "vllm", "model": "/models/m"}


def cards_of(rendered, variable="CUDA_VISIBLE_DEVICES"):
    return [launch.env[variable] for launch in rendered.launches]


@pytest.mark.parametrize(
    ("settings", "cards"),
    [
        ({"replicas": "Fill", "tensor_parallel": 3}, ["0,1,2", "3,4,5"]),
        ({"replicas": "fill", "cards": "5-6"}, ["5", "6"]),
        ({"replicas": "fill", "cards": 7, "card_share": "30%"}, ["7"] * 3),
        ({"cards": [1, "4, 6-7"], "replicas": 2}, ["1,4", "6,7"]),
        ({"card_share": 0.4, "replicas": 3}, ["0", "0", "1"]),
    ],
)
def test_the_cards_that_a_service_gets(render, settings, cards):
    assert cards_of(render("vllm", NVIDIA, **settings)) == cards


def test_fill_keeps_to_gaudis_aligned_groups(render):
    rendered = render("vllm", GAUDI, replicas="fill", tensor_parallel=2, cards="1-6")

    assert cards_of(rendered, "HABANA_VISIBLE_MODULES") == ["2,3", "4,5"]


@pytest.mark.parametrize(
    ("engine", "flag", "warning"),
    [
        ("vllm", "--gpu-memory-utilization", None),
        ("fastdeploy", "--gpu-memory-utilization", "Set num-gpu-blocks-override"),
        ("tgi", "--cuda-memory-fraction", "add that share in cuda-memory-fraction"),
    ],
)
@pytest.mark.parametrize("defaults", [True, False])
def test_a_share_becomes_the_engines_own_setting(render, engine, flag, warning, defaults):
    rendered = render(engine, NVIDIA, card_share=0.25, defaults=defaults)

    assert rendered.flags[flag] == "0.25"
    assert warning in rendered.warnings if warning else "card_share" not in rendered.warnings


@pytest.mark.parametrize(
    ("accelerator", "settings", "message"),
    [
        (GAUDI, {"card_share": 0.5}, "card_share: one process holds a gaudi card alone"),
        (CPU, {"replicas": "fill"}, "replicas: cpu has no cards. Write a number."),
        (CPU, {"cards": [0]}, "cards: cpu has no cards"),
        (NVIDIA, {"card_share": 25}, "card_share: should be less than or equal to 1"),
        (NVIDIA, {"cards": [8]}, "cards: the host has no card 8 to use"),
        (NVIDIA, {"cards": "3-1"}, 'cards: "3-1" is not a card'),
        (NVIDIA, {"cards": [0], "tensor_parallel": 2}, "cards: no room for 1 x 2 cards"),
        (NVIDIA, {"replicas": "all"}, "replicas: expected a whole number or fill"),
        (
            NVIDIA,
            {"tensor_parallel": 16},
            "requires 16 cards, but a host has 8. With hosts_per_replica: 2,",
        ),
        (NVIDIA, {"args": {"enable-auto-tool-choice": True}}, "Add tool-call-parser"),
        (NVIDIA, {"hosts": ["b"]}, "hosts: b is not in the service's group"),
        (NVIDIA, {"group": ["pool", "pol"]}, 'group: there is no group "pol"'),
        (NVIDIA, {"api_key": [{"env": "A"}, {"env": "B"}]}, "api_key: this takes one secret"),
    ],
)
def test_what_cannot_be_placed_is_refused(render, accelerator, settings, message):
    assert message in render.refusal("vllm", accelerator, **settings)


def test_shares_may_reach_one_and_not_pass_it(render):
    def sharing(*shares, **more):
        services = {
            f"s{n}": VLLM | {"card_share": share, "port": 8000 + n, **more}
            for n, share in enumerate(shares)
        }
        return render.services(NVIDIA if more else NVIDIA | {"count": 1}, **services)

    assert not sharing(0.45, 0.5).warnings
    assert "Keep the shares of a card to 0.95" in sharing(0.1, 0.2, 0.7).warnings
    for more in ({}, {"cards": [3]}):
        with pytest.raises(Failure, match=r"s1.card_share: no room .* may add up to 1 at most"):
            sharing(0.5, 0.6, **more)


def test_two_services_cannot_both_take_what_is_left(render):
    filling = VLLM | {"replicas": "fill"}

    with pytest.raises(Failure, match=r'b.replicas: "a" fills the host already'):
        render.services(NVIDIA, a=filling, b=filling | {"port": 9000})
    with pytest.raises(Failure, match=r'b.tensor_parallel: "a" fills the host'):
        render.services(NVIDIA, a=filling, b=VLLM | {"port": 9000})
    with pytest.raises(Failure, match=r"port 8003 is wanted by replica 3"):
        render.services(NVIDIA, a=filling, b=VLLM | {"port": 8003, "tensor_parallel": 1})


def test_a_trial_fills_the_host_again_and_a_batch_has_as_many_replicas(render):
    rendered = render(
        "vllm", NVIDIA, replicas="fill", workload={"concurrency": 4}, batch={"prompts": 1}
    )
    host = host_serving(spec()).model_copy(update={"services": {}})
    neighbours = load_fleet(render.folder / "fleet.yaml").fleet.services

    trial = trial_of(rendered.spec, Candidate({("tensor_parallel",): 4}), neighbours, host)
    batch, _ = find_room(BatchSpec.of(rendered.spec), host)

    assert trial.cards == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert (trial.service.replicas, trial.service.workload.concurrency) == (2, 16)
    assert len(batch.cards) == len(batch.usual_launches) == 8


def test_render_and_validate_go_by_each_host(render, tmp_path):
    big = {"hosts": ["a", "b"], "accelerator": NVIDIA | {"count": 4}}
    big["overrides"] = {"b": {"skip_cards": [1], "env": {"NIC": "eth7"}}}
    groups = {"big": big, "small": {"hosts": ["c", "d"], "accelerator": NVIDIA | {"count": 2}}}
    llm = VLLM | {"group": ["big", "small"], "hosts": ["a", "b", "d"], "replicas": "fill"}
    render.fleet({"groups": groups, "services": {"llm": llm}})

    launches = json.loads(invoke("render", str(tmp_path / "fleet.yaml"), "--json").stdout)

    found = [one["host"] + one["env"]["CUDA_VISIBLE_DEVICES"] for one in launches]
    assert found == ["a0", "a1", "a2", "a3", "b0", "b2", "b3", "d0", "d1"]
    assert {one["host"] for one in launches if "NIC" in one["env"]} == {"b"}
    with pytest.raises(Failure, match="This is for b, which has overrides"):
        render.fleet({"groups": groups, "services": {"llm": llm | {"tensor_parallel": 4}}})


def test_render_mounts_a_models_own_folder_and_not_its_siblings(render, tmp_path):
    render("vllm", NVIDIA, runtime={"image": "vllm/vllm-openai:v0.30.0"})

    invoke("render", tmp_path / "fleet.yaml", "--out", tmp_path)

    assert "--volume=/models/m:/models/m:ro" in (tmp_path / "a/llm/container.sh").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"node2": {}}, "overrides.node2: node2 is not in this group"),
        ({"node1": {"out": True}}, "out: this is no switch. Give the reason"),
        ({"node1": {"skip_cards": "0-7"}}, "skip_cards: skip_cards leaves the host no card"),
    ],
)
def test_a_wrong_override_is_refused(render, overrides, message):
    pool = {"hosts": ["node1"], "accelerator": NVIDIA, "overrides": overrides}

    with pytest.raises(Failure, match=message):
        render.fleet({"groups": {"pool": pool}, "services": {"llm": VLLM}})


def test_a_hosts_own_login_replaces_only_the_keys_that_it_sets():
    own = {"b": {"ssh": {"port": 2222}}}
    group = Group(hosts=["a", "b"], ssh={"user": "ops", "port": 2200}, overrides=own)

    logins = [group.for_host(host).ssh for host in "ab"]

    assert [(one.user, one.port) for one in logins] == [("ops", 2200), ("ops", 2222)]


_SETTINGS = st.fixed_dictionaries(
    {"replicas": st.sampled_from([1, 1, 2, "fill"]), "tensor_parallel": st.sampled_from([1, 1, 2])},
    optional={
        "card_share": st.sampled_from([0.1, 0.25, 0.6]),
        "cards": st.lists(st.integers(0, 7), min_size=2),
    },
)


@given(st.lists(_SETTINGS, min_size=1, max_size=3), st.sets(st.integers(0, 7), max_size=2))
def test_no_card_is_overfull_or_failed_and_a_second_placing_moves_nothing(settings, failed):
    services = {str(n): Service(**VLLM, **one) for n, one in enumerate(settings)}
    causes = tuple((card, "it has failed.") for card in failed)
    hardware = Hardware("nvidia", cards=8, ids=tuple(range(8)), failed=causes)
    try:
        placing = place(services, hardware, {})
    except SettingError:
        return

    loads = [shares_of(placing[name], one.card_share) for name, one in services.items()]
    assert all(round(sum(load.get(card, 0) for load in loads), 6) <= 1 for card in range(8))
    assert not all_cards(*placing.values()) & failed
    assert all(all_cards(placing[n]) <= set(s.cards or range(8)) for n, s in services.items())
    shares = {name: one.card_share or 1 for name, one in services.items()}
    assert place(services, hardware, placing, shares) == placing
