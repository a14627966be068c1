"""Show what each host runs, and fail unless every service is serving. Changes nothing."""

from inferfleet import steps

plan = steps.survey()

steps.require_serving(plan)
