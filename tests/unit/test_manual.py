"""The manual's links lead somewhere, and its examples work."""

import re

import pytest
import yaml

from inferfleet.fleet import Fleet, Group, Service, load_fleet
from inferfleet.fleet.reference import reference
from inferfleet.fleet.schema.groups import Accelerator
from tests.support.commands import invoke, parse
from tests.support.controller import PROJECT
from tests.support.manual import PAGES, blocks


def examples(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, language), start=1)
    ]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("## Manual")[2]

    assert [page for page in PAGES[1:] if f"({page.relative_to(PROJECT)})" not in table] == []


def test_the_reference_is_that_of_the_models():
    listed = (PROJECT / "docs/reference/fleet-file.md").read_text().endswith(reference())

    assert listed, (
        "End docs/reference/fleet-file.md with the output of inferfleet schema --markdown."
    )


@pytest.mark.parametrize(
    "script", [one for one in examples("sh") if "inferfleet " in one.values[0]]
)
def test_commands_have_the_options_that_are_shown(script):
    lines = [line for line in script.splitlines() if line.startswith("inferfleet ")]

    assert [parse(line) for line in lines] == [line.split()[1] for line in lines]


def completed(excerpt):
    """A whole fleet file, around the keys of a group, an accelerator or a service."""
    if excerpt.keys() <= Fleet.model_fields.keys():
        is_whole = excerpt.keys() & {"groups", "services", "extends"}
        return excerpt if is_whole else completed({"port": 8000}) | excerpt
    group = {"hosts": ["a"], "accelerator": {"kind": "nvidia", "driver": "580"}}
    service = {"group": "pool", "engine": "vllm", "model": "/models/m"}
    homes = ((Group, group), (Service, service), (Accelerator, group["accelerator"]))
    for key, value in excerpt.items():
        next(home for model, home in homes if key in model.model_fields)[key] = value
    group["hosts"] += [] if "hosts" in excerpt else list(excerpt.get("overrides", ()))
    names = service["group"] if isinstance(service["group"], list) else ["pool"]
    groups = {names[0]: group, **{name: group | {"hosts": [name]} for name in names[1:]}}
    return {"groups": groups, "services": {"llm": service}}


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_fleet_file_or_a_part_of_one_is_valid(tmp_path, text):
    path, excerpt = tmp_path / "fleet.yaml", yaml.safe_load(text)
    path.write_text(text if "services" in excerpt else yaml.dump(completed(excerpt)))

    if "extends" in excerpt:
        (tmp_path / excerpt["extends"]).write_text(yaml.dump(completed({"port": 8000})))

    # An excerpt names files that only its reader has.
    assert load_fleet(path).fleet.services
    assert "services" not in excerpt or " is valid: " in invoke("validate", path).stdout


def test_the_tutorial_shows_what_import_prints(tmp_path):
    (script,), (shown,) = (blocks(PROJECT / "docs/tutorial.md", kind) for kind in ("bash", "yaml"))
    (tmp_path / "launch.sh").write_text(script)

    assert invoke("import", tmp_path / "launch.sh", "--hosts", "gpu[01-04]").stdout == shown


@pytest.mark.parametrize("text", examples("jinja"))
def test_a_template_renders(tmp_path, text):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / re.search(r'"inferfleet/(.*)"', text)[1]).write_text(text)
    (tmp_path / "fleet.yaml").write_text(yaml.dump(completed({"port": 8000})))

    invoke("render", tmp_path / "fleet.yaml", "--out", tmp_path / "out")

    assert any(text.partition("\n")[2] in path.read_text() for path in tmp_path.glob("out/a/llm/*"))
