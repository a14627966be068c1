"""Undo the newest rollout, in waves. A second run changes nothing."""

from inferfleet import steps

plan = steps.survey()

steps.roll_back(plan)
