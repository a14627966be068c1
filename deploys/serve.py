"""Take each host to a warmed, measured server. A second run changes nothing."""

from inferfleet import steps

plan = steps.survey()

steps.check(plan)

# Stage everything first: a failed download must leave the old servers answering.
steps.stage(plan)

steps.roll_out(plan, prove=[steps.check_answers, steps.warm_up, steps.benchmark])
steps.collect(plan)
steps.prune(plan)
