"""Run prompts through the engine's offline API. A second run does only what is missing."""

from inferfleet import steps

plan = steps.survey()

steps.check_batch(plan)

steps.install_runtimes(plan)
steps.fetch_models(plan)
steps.write_releases(plan)

steps.run_batch(plan)
