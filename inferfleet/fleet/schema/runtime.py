"""A service's `runtime`: where its engine comes from."""

import re
from typing import Annotated, Any, Self

from packaging.utils import canonicalize_name
from pydantic import PlainValidator, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.parsing.volumes import VolumeSetting
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.sources import FileSetting, ImageSetting, RequirementText, Url

PythonVersion = Annotated[
    str, values.matching(r"3\.([89]|[1-9]\d)", "Write two numbers, such as 3.10, from 3.8 on.")
]


def _switch_or_names(value: Any) -> bool | list[str]:
    if (switch := values.as_switch(value)) is not None:
        return switch
    names = values.one_or_many(value)
    if not all(isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise ValueError("write true, or the names of packages.")
    return list(map(canonicalize_name, names))


class Runtime(values.Section):
    version: values.Text | None = None
    """The engine's [version](engines.md#releases-and-their-flags). By default, read from the
    runtime. For llama.cpp, the build to install."""
    conda: Annotated[list[values.Text], values.Many] = []
    """For `llamacpp` and `command`: conda-forge packages to install instead of the default ones,
    such as `["python 3.12.*", pip]`. Their link scripts are not run."""
    path: values.HostPath | None = None
    """The path of an existing environment on the hosts, with a `bin` folder. Nothing is
    installed."""
    packages: Annotated[list[RequirementText], values.Many] = []
    """Python requirements, such as `vllm==0.30.0`. See [Wheels](runtimes.md#wheels)."""
    wheels: Annotated[list[FileSetting], values.Many] = []
    """Wheels to install: URLs, or files, folders and globs on the controller."""
    indexes: Annotated[list[Url], values.Many] = []
    """Package indexes to try before the default index."""
    no_deps: Annotated[bool | list[str], PlainValidator(_switch_or_names)] = False
    """The packages and wheels to install without their dependencies, or `true` for all."""
    python: PythonVersion | None = None
    """The Python version, such as `3.10`. By default, the host's version."""
    image: ImageSetting | None = None
    """A container [image](runtimes.md#images)."""
    root: bool = False
    """Runs the image as root, for an engine that writes into its own packages."""
    volumes: Annotated[list[VolumeSetting], values.Many] = []
    """Paths of the hosts to [mount in the image](runtimes.md#volumes), each as
    `HOST_PATH[:CONTAINER_PATH]`, with `:ro` at its end for read-only."""

    @property
    def has_wheels(self) -> bool:
        return bool(self.packages or self.wheels)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.conda and (self.path or self.version):
            raise SettingError("cannot be combined with path or version. Keep one.", "conda")
        for key in ("packages", "wheels", "image"):
            if getattr(self, key) and (self.conda or self.path):
                other = "conda" if self.conda else "path"
                raise SettingError(f"cannot be combined with {other}. Keep one.", key)
        for key in ("indexes", "no_deps", "python"):
            if getattr(self, key) and not self.has_wheels:
                raise SettingError("applies to packages and wheels. Add one, or remove this.", key)
        for key in ("root", "volumes"):
            if getattr(self, key) and not self.image:
                raise SettingError("applies to an image. Add one, or remove this.", key)
        return self

    @model_validator(mode="after")
    def _volumes_are_distinct(self) -> Self:
        targets = [volume.target for volume in self.volumes]
        for index, target in enumerate(targets):
            if target in targets[:index]:
                raise SettingError(f"two volumes are at {target}. Keep one.", "volumes", index)
        return self
