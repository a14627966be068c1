"""Reads and validates the fleet file."""

from inferfleet.fleet.load import FleetFile, fleet_path, load_fleet
from inferfleet.fleet.schema.benchmarks import Bench, Tune
from inferfleet.fleet.schema.gateway import Gateway
from inferfleet.fleet.schema.hosts import LOCAL
from inferfleet.fleet.schema.spec import (
    Accelerator,
    Batch,
    Check,
    Fleet,
    Group,
    Rollout,
    Runtime,
    Service,
    Ssh,
    Workload,
)
from inferfleet.fleet.schema.values import ModelSource, Secret

__all__ = [
    "LOCAL",
    "Accelerator",
    "Batch",
    "Bench",
    "Check",
    "Fleet",
    "FleetFile",
    "Gateway",
    "Group",
    "ModelSource",
    "Rollout",
    "Runtime",
    "Secret",
    "Service",
    "Ssh",
    "Tune",
    "Workload",
    "fleet_path",
    "load_fleet",
]
