"""The commands of the page on CI, word for word, with real llama.cpp."""

import json
import subprocess

import pytest
import yaml

from inferfleet.engines import llamacpp
from tests.support import lab
from tests.support.controller import BIN, PROJECT
from tests.support.manual import blocks

pytestmark = [pytest.mark.lab, pytest.mark.engine]

PAGE = PROJECT / "docs/tasks/deploy-from-ci.md"


def test_staging_and_then_production_are_deployed_from_one_lock(hosts, spend):
    controller, names = spend(hosts[:2]), ("base", "staging", "production")
    files = dict(zip(names, map(yaml.safe_load, blocks(PAGE, "yaml")), strict=True))
    ssh = {"key": str(lab.KEY), "known_hosts": "known_hosts"}
    files["base"]["groups"]["pool"]["ssh"] |= ssh
    for name, host in zip(names[1:], hosts, strict=False):
        files[name]["groups"]["pool"]["hosts"] = [host.address]
    for name, fleet in files.items():
        (controller.folder / f"{name}.yaml").write_text(yaml.safe_dump(fleet))
    controller.env |= {"PATH": f"{BIN}:{controller.env['PATH']}", "LLM_KEY": "sesame"}
    controller.env |= {
        f"GIT_{who}_{k}": "test" for who in ("AUTHOR", "COMMITTER") for k in ("NAME", "EMAIL")
    }
    lock, review, staging, production = (f"set -e\n{block}" for block in blocks(PAGE, "sh"))
    controller.shell("git init -q")

    controller.shell(lock)
    controller.shell(review)
    (plan,) = json.loads((controller.folder / "plan.json").read_text())["plan"]
    controller.shell(staging)
    assert not hosts[1].path("/opt/inferfleet").exists()
    controller.shell(production)

    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=controller.folder, text=True)
    wanted = plan["services"][0]["to"]
    assert wanted["engine"] == f"llamacpp {llamacpp.DEFAULT_VERSION}"
    for name in names[1:]:
        passed = controller.inferfleet("history", f"{name}.yaml", "--json").json[-1]
        assert (passed["event"], passed["release"]) == ("passed", wanted["release"])
        assert (passed["engine"], passed["commit"]) == (wanted["engine"], commit[:12])
        assert passed["message"] == "Lock the versions"
        controller.inferfleet("serve", f"{name}.yaml", "--dry", "--exit-code")

    with (controller.folder / "production.yaml").open("a") as file:
        file.write("services: {chat: {runtime: {version: 999999}}}\n")
    refused = controller.inferfleet("lock", "production.yaml", "--from", "staging.yaml", status=1)
    assert "staging.lock is for other settings" in refused.output
    (controller.folder / "production.lock").unlink()
    assert (
        "cannot get llama.cpp ==999999"
        in controller.inferfleet("check", "production.yaml", status=1).output
    )
