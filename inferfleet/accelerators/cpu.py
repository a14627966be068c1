"""No accelerator: the host's own processors."""

from collections.abc import Mapping
from typing import Any

from inferfleet.accelerators.base import AcceleratorKind, Hardware
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator


def hardware(accelerator: Accelerator, machine: Mapping[str, Any]) -> Hardware:
    for key in ("count", "driver"):
        if getattr(accelerator, key):
            raise SettingError("cpu has no cards and no driver. Remove this key.", key)
    model = accelerator.model or machine.get("cpu")
    return Hardware("cpu", model, memory=machine.get("memory_bytes"))


KIND = AcceleratorKind(hardware)
