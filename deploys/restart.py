"""Start the same releases again, in waves."""

from inferfleet import steps

plan = steps.survey()

steps.restart(plan)
