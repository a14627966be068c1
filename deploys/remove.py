"""Stop serving and take away all that was installed: units, releases, models and the account."""

from inferfleet import steps

plan = steps.survey()

steps.remove(plan)
