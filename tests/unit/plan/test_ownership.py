"""Whose a service is, and how a host records a change of that."""

import json

import pytest

from inferfleet.agent.service.ownership import adopt, require_owners
from inferfleet.errors import Failure
from inferfleet.fleet import Fleet, load_fleet
from inferfleet.plan.gateway.routing import Backend, Listener, Routing
from inferfleet.plan.host.ownership import Ownership
from inferfleet.plan.host.survey import ObservedGateway, ObservedService
from inferfleet.probe.layout import LAST, OPEN, Layout
from inferfleet.probe.service.history import read_history
from tests.support.commands import invoke

HERE, THERE = "/ci/job2/fleet.yaml", "/ci/job1/fleet.yaml"
NAMED = {"name": "prod"}


def fleet(**keys):
    gateway = {"host": "lb", "port": 8000}
    llm = {"group": "g", "engine": "vllm", "model": "/models/a", "gateway": gateway}
    return Fleet.model_validate({**keys, "groups": {"g": {"hosts": "h"}}, "services": {"llm": llm}})


def seen(owner, **changes):
    manifest = {"engine": "vllm", "ports": [8000], "model": {"folder": "/models/a"}}
    return ObservedService(fleet=owner, current="r", manifest=manifest | changes)


@pytest.mark.parametrize(
    ("keys", "services", "ours"),
    [
        # A name holds wherever the file lies, and against any other file.
        (NAMED, {"llm": seen("prod"), "old": seen("prod"), "x": seen("dev")}, "llm old"),
        (NAMED, {"llm": seen("dev"), "llm.batch": seen("dev"), "llm.tune": seen("dev")}, ""),
        ({}, {"llm": seen("prod")}, ""),
        # Without one, a file has what it lists and what came from its path.
        ({}, {"llm": seen(THERE), "old": seen(HERE), "x": seen(THERE)}, "llm old"),
        ({}, {"llm.batch": seen(THERE)}, ""),
        # A new name takes all that the file has deployed, from this checkout or another.
        (NAMED, {"llm": seen(HERE, ports=[1]), "old": seen(HERE), "x": seen(THERE)}, "llm old"),
        (NAMED, {"llm": seen(THERE), "old": seen(THERE), "x": seen("/b.yaml")}, "llm old"),
        (NAMED, {"llm.batch": seen(THERE)}, "llm.batch"),
        # But not what another file has deployed from this path, or under the same service name.
        (NAMED, {"x": seen(HERE)}, ""),
        (NAMED, {"llm": seen("prod"), "x": seen(HERE)}, "llm"),
        (NAMED, {"llm": seen(THERE, ports=[9000])}, ""),
        (NAMED, {"llm": seen(THERE, engine="tgi")}, ""),
        (NAMED, {"llm": seen(THERE, model={"folder": "/srv/b"})}, ""),
        (NAMED, {"llm": seen(THERE, model={"asked": "a/b safetensors"})}, ""),
        # Told to adopt, it takes only what it lists.
        (NAMED | {"adopt": "dev"}, {"llm": seen("dev"), "x": seen("dev")}, "llm"),
        (NAMED | {"adopt": THERE}, {"llm": seen(THERE, ports=[9000])}, "llm"),
        # A damaged state file names no owner, and nor does a service that was only staged.
        (NAMED, {"llm": seen(None), "x": seen(None), "staged": ObservedService()}, "llm staged"),
        ({}, {"llm": seen(None), "x": seen(None)}, "llm"),
    ],
)
def test_a_fleet_owns_these_services(keys, services, ours):
    rule = Ownership.of(fleet(**keys), HERE, {"h": services})

    assert [name for name, one in services.items() if rule.owns("h", name, one)] == ours.split()


@pytest.mark.parametrize(
    ("keys", "owner", "port", "host", "is_ours"),
    [
        (NAMED, "prod", 1, "other", True),
        (NAMED, "dev", 8000, "h", False),
        ({}, "prod", 8000, "h", False),
        ({}, THERE, 1, "other", True),
        (NAMED, HERE, 1, "other", True),
        (NAMED, THERE, 8000, "h", True),
        (NAMED, THERE, 1, "h", False),
        (NAMED, THERE, 8000, "other", False),
        (NAMED | {"adopt": ["dev"]}, "dev", 1, "other", True),
    ],
)
def test_a_fleet_owns_the_gateway_that_it_lists(keys, owner, port, host, is_ours):
    members = {host: Backend(address="a", ports=[8000], health_route="/", key="")}
    record = Routing(fleet=owner, front=Listener(bind="::", port=port), keys=[], members=members)
    rule = Ownership(fleet(**keys), HERE)

    assert rule.owns_gateway("lb", "llm", ObservedGateway(record=record)) is is_ours


def test_only_a_named_fleet_adopts():
    with pytest.raises(ValueError, match="only a fleet with a name can adopt"):
        fleet(adopt="dev")


@pytest.fixture
def layout(tmp_path):
    layout, state = Layout(tmp_path, "supervisord"), {"format": 1, "fleet": THERE}
    service = layout.service("llm")
    files = {service.state_file: state, layout.gateway("llm").record_file: state}
    files |= {service.checkpoint(one) / "checkpoint.json": {"state": state} for one in (OPEN, LAST)}
    for path, record in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record))
    return layout


def test_adoption_leaves_the_old_owner_in_no_record_and_is_safe_to_repeat(layout):
    for _ in range(2):
        adopt(layout, "prod", ["llm"], ["llm"])

    texts = [path.read_text() for path in layout.root.rglob("*.json")]
    assert [('"prod"' in text, THERE in text) for text in texts] == [(True, False)] * 4
    assert [entry["event"] for entry in read_history(layout)] == ["adopted"]


@pytest.mark.parametrize("kind", ["services", "gateways"])
def test_what_another_fleet_took_after_the_survey_is_not_touched(layout, kind):
    nothing = {"services": {}, "gateways": {}}
    require_owners(layout, "prod", **nothing | {kind: {"llm": THERE, "new": None}})

    with pytest.raises(Failure, match="someone else has deployed here"):
        require_owners(layout, "prod", **nothing | {kind: {"llm": None}})


@pytest.mark.parametrize(("folder", "stem"), [("my lab", "my-lab"), ("模型", "fleet")])
def test_init_names_the_fleet_after_its_folder(tmp_path, folder, stem):
    invoke("init", tmp_path / folder)

    name = load_fleet(tmp_path / folder / "inventories/local.yaml").fleet.name
    assert (name[:-7], len(name)) == (stem, len(stem) + 7)
