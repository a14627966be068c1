"""The kinds of hardware that engines run on. A new kind is one file and one line here."""

from inferfleet.accelerators import cpu
from inferfleet.accelerators.base import AcceleratorKind, Hardware

__all__ = ["ACCELERATORS", "AcceleratorKind", "Hardware"]

ACCELERATORS: dict[str, AcceleratorKind] = {
    "cpu": cpu.KIND,
}
