"""The kinds of hardware that engines run on. A new kind is one file and one line here."""

from inferfleet.accelerators import cpu, gaudi, nvidia
from inferfleet.accelerators.base import AcceleratorKind, Cards, Hardware

__all__ = ["ACCELERATORS", "AcceleratorKind", "Cards", "Hardware"]

ACCELERATORS: dict[str, AcceleratorKind] = {
    "cpu": cpu.KIND,
    "gaudi": gaudi.KIND,
    "nvidia": nvidia.KIND,
}
