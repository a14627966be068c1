"""Try settings on many hosts at once, and print the best. The hosts end as they began."""

from inferfleet import steps

plan = steps.survey()

steps.check_tuning(plan)

steps.install_runtimes(plan)
steps.fetch_models(plan)

steps.tune(plan)
