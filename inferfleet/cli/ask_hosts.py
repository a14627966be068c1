"""The playbook behind cli/surveys.py."""

import json
import os
from pathlib import Path

from inferfleet.steps.context.survey import tell_servers, tell_surveys

kinds = json.loads(os.environ.get("INFERFLEET_KINDS", "[]"))
tell_surveys(Path(os.environ["INFERFLEET_SURVEYS"]), kinds)
if servers := os.environ.get("INFERFLEET_SERVERS"):
    tell_servers(Path(servers))
