"""The manual's playbook, as it is printed."""

from tests.support.controller import PROJECT
from tests.support.manual import blocks


def test_the_playbook_runs_its_gate_and_its_stock_operation(local):
    (playbook,) = blocks(PROJECT / "docs/reference/extending.md", "python")
    (local.folder / "own.py").write_text(playbook)
    (local.folder / "logger").write_text('#!/bin/sh\necho "$@" >>logged\n')
    (local.folder / "logger").chmod(0o755)
    local.env["PATH"] = f"{local.folder}:{local.env['PATH']}"

    local.write()
    assert "it does not speak French" in local.pyinfra("own.py", "-y", status=1).output
    local.write(args={"answer": "Bonjour Paris"})
    local.pyinfra("own.py", "-y")

    assert (local.folder / "logged").read_text() == "new release\n"
