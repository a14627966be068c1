"""A copy of a fleet file that gives each service a new release, and differs in nothing else."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from inferfleet.errors import Failure
from inferfleet.fleet import load_fleet
from inferfleet.fleet.lock import lock_path
from inferfleet.fleet.parsing.document import Bare

MARKER = "INFERFLEET_HARDWARE_TEST"


@contextmanager
def marked_copy(fleet: Path, mark: str) -> Iterator[Path]:
    """It lies hidden beside the file, where relative paths and templates/ mean the same."""
    file = load_fleet(fleet)
    data = {key: value for key, value in file.document.data.items() if not key.startswith("x-")}
    for service in data["services"].values():
        service["env"] = {**(service.get("env") or {}), MARKER: mark}
    copy = fleet.with_name(f".hardware-test-{mark}.yaml")
    # These two are found by the fleet file's name.
    links = {copy.with_suffix(".lock"): lock_path(file), copy.with_suffix(".bundle"): file.bundle}
    try:
        try:
            copy.touch(mode=0o600)
            copy.write_text(as_yaml(data), encoding="utf-8")
            for link, target in links.items():
                if target.exists():
                    link.symlink_to(target.absolute())
        except OSError as error:
            raise Failure(f"cannot put a copy beside {fleet}: {error.strerror}.") from None
        yield copy
    finally:
        for path in filter(os.path.lexists, (copy, *links)):
            path.unlink()


def as_yaml(data: Any) -> str:
    """A document's data, with its anchors expanded. What had no quotes has none."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_bare(self, text: Bare) -> yaml.ScalarNode:
        tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        return self.represent_scalar(tag, str(text))

    def represent_quoted(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(self.DEFAULT_SCALAR_TAG, text, style='"')

    def represent_keys(self, data: dict[str, Any]) -> yaml.MappingNode:
        pairs = [(self.represent_str(key), self.represent_data(one)) for key, one in data.items()]
        return yaml.MappingNode(self.DEFAULT_MAPPING_TAG, pairs)


_Dumper.add_representer(Bare, _Dumper.represent_bare)
_Dumper.add_representer(str, _Dumper.represent_quoted)
_Dumper.add_representer(dict, _Dumper.represent_keys)
