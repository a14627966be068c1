"""Stop serving, across reboots too. Everything stays installed, and serve starts it again."""

from inferfleet import steps

plan = steps.survey()

steps.stop(plan)
