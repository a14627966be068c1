"""Measure what is running, and write a report. Restarts nothing."""

from inferfleet import steps

plan = steps.survey()

steps.run_bench(plan)
