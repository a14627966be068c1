"""Install, hold and load the driver that each group names, and nothing else."""

from inferfleet import steps

plan = steps.survey()

steps.install_driver(plan)
