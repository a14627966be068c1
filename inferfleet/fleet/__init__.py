"""Reads and validates the fleet file."""

from inferfleet.fleet.load import FleetFile, fleet_path, load_fleet
from inferfleet.fleet.schema.benchmarks import Bench, Tune
from inferfleet.fleet.schema.gateway import AnyGateway, Gateway, SharedGateway
from inferfleet.fleet.schema.groups import Accelerator, Group, Ssh
from inferfleet.fleet.schema.hosts import LOCAL
from inferfleet.fleet.schema.quality import Check
from inferfleet.fleet.schema.rollout import Rollout
from inferfleet.fleet.schema.runtime import Runtime
from inferfleet.fleet.schema.service import Service
from inferfleet.fleet.schema.spec import Fleet
from inferfleet.fleet.schema.values import ModelSource, Secret
from inferfleet.fleet.schema.workloads import Batch, Workload

__all__ = [
    "LOCAL",
    "Accelerator",
    "AnyGateway",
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
    "SharedGateway",
    "Ssh",
    "Tune",
    "Workload",
    "fleet_path",
    "load_fleet",
]
