"""A user's template in place of ours."""

import pytest

from tests.support.commands import invoke
from tests.support.controller import Controller

PINNED = '{% include "inferfleet/unit.service.j2" %}\n[Service]\nCPUAffinity=0-47\n'


@pytest.fixture
def fleet(tmp_path):
    Controller(tmp_path, ["a"]).write(model="/nas/m")
    (tmp_path / "templates").mkdir()
    return tmp_path / "fleet.yaml"


def unit_of(fleet):
    invoke("render", fleet, "--out", fleet.parent / "out")
    return (fleet.parent / "out/a/llm/unit.service").read_text()


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_it_replaces_ours_by_name_and_can_build_on_it(fleet, encoding, end):
    (fleet.parent / "templates").rmdir()
    ours = unit_of(fleet)
    (fleet.parent / "templates").mkdir()
    (fleet.parent / "templates/unit.service.j2").write_text(PINNED, encoding, newline=end)

    assert unit_of(fleet) == f"{ours}[Service]\nCPUAffinity=0-47\n"
    assert "unit.service.j2 is used in place of ours" in invoke("validate", fleet).stderr


def test_in_a_lab_folder_it_lies_beside_inventories(fleet):
    (fleet.parent / "templates/unit.service.j2").write_text(PINNED)
    (fleet.parent / "inventories").mkdir()
    (fleet.parent / "engine.py").rename(fleet.parent / "inventories/engine.py")

    assert "CPUAffinity" in unit_of(fleet.rename(fleet.parent / "inventories/fleet.yaml"))


def test_a_near_miss_of_a_name_is_told_of(fleet):
    (fleet.parent / "templates/launch.sh").write_text("")

    assert 'replaces nothing. Did you mean "launch.sh.j2"?' in invoke("validate", fleet).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ no_such_value }}", "'no_such_value' is undefined"),
        ("{{ 1 / 0 }}", "division by zero"),
        ('{% include "launch.sh.j2" %}', "it includes itself. Ours is inferfleet/launch.sh.j2"),
        ('{% include "other.j2" %}', "there is no template other.j2"),
    ],
)
def test_a_fault_in_it_names_its_line(fleet, text, cause):
    (fleet.parent / "templates/launch.sh.j2").write_text(f"#!/bin/sh\n{text}\n")

    refused = invoke("validate", fleet)

    assert refused.status == 1
    assert f"templates/launch.sh.j2:2: {cause}" in refused.stderr
