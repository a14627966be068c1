"""Show what each replica runs and answers, and what has drifted. Changes nothing."""

from inferfleet import steps

steps.report_status()
