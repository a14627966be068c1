"""Sum the shared gateways' requests by team and model. Changes nothing."""

from inferfleet import steps

steps.report_usage()
