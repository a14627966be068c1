"""A volume: a path of the host that a service's container is given."""

import posixpath
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import BeforeValidator

_FORM = "Write HOST_PATH[:CONTAINER_PATH][:ro|rw]."


@dataclass(frozen=True)
class Volume:
    # On the host, and in the container.
    source: str
    target: str
    mode: str = "rw"

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{self.mode}"

    def holds(self, path: str) -> bool:
        """Whether that path of the container lies in it."""
        return PurePosixPath(_normal(path)).is_relative_to(self.target)


def _normal(path: str) -> str:
    """normpath alone would keep two leading slashes."""
    return posixpath.normpath(path).replace("//", "/")


def _volume(text: Any) -> Volume:
    if isinstance(text, Volume):
        return text
    if not isinstance(text, str) or not text.isprintable():
        raise ValueError(f"expected one line of text, with no space after a colon. {_FORM}")
    paths = text.split(":")
    mode = paths.pop() if paths[1:] and paths[-1] in ("ro", "rw") else "rw"
    if len(paths) == 3 and paths[2] and "/" not in paths[2]:
        raise ValueError(f'"{paths[2]}" is not supported as an option. Write ro or rw.')
    if len(paths) > 2 or not all(paths):
        raise ValueError(f'"{text}" is not a volume. {_FORM}')
    source, target = paths[0], paths[-1]
    if "/" not in source and source[0].isalnum():
        raise ValueError(
            f'"{source}" is a named volume. Write the path of its folder on the hosts, '
            "which `docker volume inspect` shows."
        )
    for path, where in ((source, "on the hosts"), (target, "in the container")):
        if not path.startswith("/"):
            raise ValueError(f'"{path}" must be an absolute path {where}. Write it out.')
    if _normal(target) == "/":
        raise ValueError("this would hide the whole image. Choose a folder in the container.")
    # On the host, a .. may follow a link.
    return Volume(str(PurePosixPath("/", source.lstrip("/"))), _normal(target), mode)


VolumeSetting = Annotated[Volume, BeforeValidator(_volume)]
