"""The playbook by which `inferfleet lock` learns what the hosts are, and what they run."""

import json
import os
from pathlib import Path

from inferfleet.steps.surveying import survey_fleet

run = survey_fleet()
surveys = {host: plan.seen.model_dump(mode="json") for host, plan in run.plans.items()}
run.once("tell", lambda: Path(os.environ["INFERFLEET_SURVEYS"]).write_text(json.dumps(surveys)))
