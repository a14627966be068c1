"""Show who has deployed what on each host. Changes nothing."""

from inferfleet import steps

steps.report_history()
