"""Where software comes from: URLs, requirements, wheels and images, as the fleet file has them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from inferfleet.fleet.schema.values import local_path

_IMAGE = re.compile(
    r"(?P<scheme>https?://)?"
    r"((?P<registry>localhost(:\d+)?|[\w-]+(\.[\w-]+)+(:\d+)?|[\w-]+:\d+)/)?"
    r"(?P<name>[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*)"
    r"(:(?P<tag>\w[\w.-]{0,127}))?(@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


def _url(text: str) -> str:
    if "@" in urlsplit(text).netloc:
        raise ValueError("keep the password out of this file. Put it in ~/.netrc.")
    if not re.fullmatch(r"(https?://[^/]|file:/)[\w.~:/?#@!&()*+,;=%\[\]-]+", text, re.ASCII):
        raise ValueError(f'"{text}" is not a URL. Write https://HOST/PATH, with %20 for a space.')
    return text


Url = Annotated[str, AfterValidator(_url)]


def _requirement(text: str) -> str:
    if text.endswith(".whl") and "@" not in text:
        raise ValueError("this is a wheel. List it under wheels.")
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f'"{text}" is not a requirement, such as vllm==0.30.0.') from None
    if requirement.url:
        raise ValueError("list a wheel's URL under wheels.")
    return str(requirement)


RequirementText = Annotated[str, AfterValidator(_requirement)]


@dataclass(frozen=True)
class FileSource:
    """A URL, or a path or glob on the controller."""

    written: str
    # Where a relative path starts; None for a URL.
    folder: Path | None = None

    @property
    def path(self) -> Path:
        return Path(self.folder or "", os.path.expanduser(self.written))


def _file_source(text: Any, info: ValidationInfo) -> FileSource:
    if isinstance(text, FileSource):
        return text
    if not isinstance(text, str) or not text:
        raise ValueError("write a path or a URL.")
    if text.startswith("file:/"):
        text = unquote(urlsplit(text).path)
    elif "://" in text:
        return FileSource(_url(text))
    return FileSource(str(text), local_path(".", info))


FileSetting = Annotated[FileSource, BeforeValidator(_file_source)]


@dataclass(frozen=True)
class Image:
    registry: str
    name: str
    tag: str | None
    digest: str | None = None
    scheme: str = "https://"

    def __str__(self) -> str:
        tag, digest = self.tag and f":{self.tag}", self.digest and f"@{self.digest}"
        return f"{self.registry}/{self.name}{tag or ''}{digest or ''}"

    @property
    def is_on_hosts(self) -> bool:
        """Podman's name for an image that was built there, and is in no registry."""
        return self.registry == "localhost"

    @property
    def site(self) -> str:
        return self.scheme + {"docker.io": "registry-1.docker.io"}.get(self.registry, self.registry)


def _image(text: Any) -> Image:
    if isinstance(text, Image):
        return text
    if not (match := isinstance(text, str) and _IMAGE.fullmatch(text)):
        raise ValueError(
            "write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with the name in lower case."
        )
    registry, name, digest = match["registry"] or "docker.io", match["name"], match["digest"]
    if registry == "docker.io" and "/" not in name:
        name = f"library/{name}"
    tag = match["tag"] or (None if digest else "latest")
    return Image(registry, name, tag, digest, match["scheme"] or "https://")


ImageSetting = Annotated[Image, BeforeValidator(_image)]
