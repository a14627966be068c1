"""Gaudi's FP8 needs a configuration, and measurements that were taken on the same card count."""

import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferfleet.errors import SettingError
from inferfleet.plan.release.spec import File

KEYS = ("env", "QUANT_CONFIG")
MAX_CONFIG_BYTES = 1 << 20


class NotShipped(SettingError):
    """The configuration is not among the service's files."""


def check_measurements(path: str, files: Mapping[str, File], cards: int | None) -> str | None:
    """Raise SettingError unless every rank has its file. Returns what could not be checked."""
    if path.startswith("/"):
        return "a file on the hosts is not checked, nor are its measurements. List it in files."
    name = posixpath.normpath(path)
    if name not in files:
        raise NotShipped(f"{path} is not among the service's files. List its top folder.", *KEYS)
    config = _read(path, files[name].content)
    if config.get("mode", "QUANTIZE") != "QUANTIZE":
        raise SettingError(f"{path} has mode {config['mode']}. To serve, it needs QUANTIZE.", *KEYS)
    method = str(config.get("scale_method", "")).lower()
    if "unit_scale" in method or "dyn" in method or config.get("dynamic_quantization"):
        return None
    stats = posixpath.normpath(str(config.get("dump_stats_path", "stats")))
    if stats.startswith("/"):
        return "measurements on the hosts are not checked. List their folder in files."
    prefix = f"{stats}_hooks_{str(config.get('observer', 'maxabs')).lower()}"
    if cards and not (cards == 1 and f"{prefix}.npz" in files):
        _check_ranks(prefix, files, cards)
    return None


def _read(path: str, content: bytes | Path) -> dict[str, Any]:
    if isinstance(content, Path):
        with content.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES)
    try:
        # As the engine reads it, so a byte-order mark is a fault.
        return dict(json.loads(content.decode()))
    except (ValueError, TypeError, RecursionError) as error:
        message = f"{path} is not a JSON object in plain UTF-8 ({error}). Correct it."
        raise SettingError(message, *KEYS) from None


def _check_ranks(prefix: str, files: Mapping[str, File], cards: int) -> None:
    missing = [rank for rank in range(cards) if f"{prefix}_{rank}_{cards}.npz" not in files]
    if not missing:
        return
    pattern = re.compile(rf"{re.escape(prefix)}_\d+_(\d+)\.npz")
    others = {int(match[1]) for match in map(pattern.fullmatch, files) if match} - {cards}
    message = f"{len(missing)} of {cards} ranks have no measurements: "
    message += f"{prefix}_{missing[0]}_{cards}.npz is not among the service's files. "
    if others and len(missing) == cards:
        message += f"Set tensor_parallel to {max(others)}, for which they were taken, or "
        raise SettingError(f"{message}measure again.", *KEYS)
    raise SettingError(f"{message}Add it; paths start in the engine's working folder.", *KEYS)
