"""Bring drained hosts to the fleet file's release, through the gates of serve.py."""

from pathlib import Path

from pyinfra import local

from inferfleet import steps

plan = steps.survey()

steps.begin_undrain(plan)
local.include(plan.run.data.get("playbook") or str(Path(__file__).absolute().with_name("serve.py")))
steps.end_undrain(plan)
