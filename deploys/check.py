"""Report every problem on every host, each with its fix. Changes nothing."""

from inferfleet import steps

steps.report_problems()
