"""Put the checks, the questions and lm-eval's tasks to what is serving. Restarts nothing."""

from inferfleet import steps

plan = steps.survey()

steps.evaluate(plan)
