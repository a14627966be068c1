"""Fetch the logs and the latest results, also after a failure. Changes no host."""

from inferfleet import steps

plan = steps.survey()

steps.collect_all(plan)
