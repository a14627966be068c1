"""The playbook behind `inferfleet logs`."""

import json
import os

from inferfleet.steps.service.logs import follow_logs

follow_logs(**json.loads(os.environ["INFERFLEET_LOGS"]))
