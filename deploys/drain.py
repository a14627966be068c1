"""Take hosts out of service until undrain. Needs --limit HOST and --data reason=TEXT."""

from inferfleet import steps

plan = steps.survey()

steps.drain(plan)
