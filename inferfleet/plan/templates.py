"""Renders templates/. Shell quoting happens here, and nowhere else on the way to an engine."""

import json
import shlex
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from inferfleet.errors import Failure, suggest
from inferfleet.fleet.parsing.text import decode
from inferfleet.resources import RESOURCES

_OURS = RESOURCES / "templates"


@dataclass(frozen=True)
class Templates:
    """Ours, beneath any of the same name in a user's folder."""

    folder: Path | None = None

    @classmethod
    def of(cls, fleet_file: Path) -> "Templates":
        """The user's are beside the fleet file, or beside the inventories/ that holds it."""
        home = fleet_file.absolute().parent
        folder = (home.parent if home.name == "inventories" else home) / "templates"
        return cls(folder if folder.is_dir() and not folder.samefile(_OURS) else None)

    def render(self, template: str, **values: Any) -> str:
        with self.blamed():
            return _environment(self).get_template(template).render(**values)

    @property
    def loader(self) -> jinja2.BaseLoader:
        """A user's template reaches the one that it replaces as inferfleet/NAME."""
        ours = jinja2.FileSystemLoader(_OURS)
        theirs = [_UsersLoader(self.folder)] if self.folder else []
        return jinja2.ChoiceLoader([*theirs, ours, jinja2.PrefixLoader({"inferfleet": ours})])

    def check(self) -> Iterator[str]:
        """Raise Failure for a user's template that cannot be read, and say which are used."""
        if not self.folder:
            return
        names = sorted(path.name for path in _OURS.iterdir())
        for path in sorted(self.folder.iterdir()):
            if path.name in names:
                with self.blamed():
                    _environment(self).parse(_read(path), path.name, str(path))
                yield f"{path} is used in place of ours."
            elif f"{path.name}.j2".lower() in names or path.name.lower() in names:
                yield f"{path} replaces nothing. {suggest(path.name, names)}"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn whatever a user's template raises into a Failure that names its line."""
        try:
            yield
        except Failure:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            places = [(f.filename, f.lineno) for f in frames if f.filename.endswith(".j2")]
            theirs = [place for place in places if Path(place[0]).parent == self.folder]
            if not theirs:
                raise
            path, line = theirs[-1]
            cause = str(getattr(error, "message", None) or error).rstrip(".")
            if isinstance(error, jinja2.TemplateNotFound):
                cause = f"there is no template {cause}"
            elif isinstance(error, RecursionError):
                cause = f"it includes itself. Ours is inferfleet/{Path(path).name}"
            raise Failure(f"{path}:{line}: {cause}. Fix it, or delete it to use ours.") from None


OURS = Templates()
render = OURS.render  # Kept for compatibility.


class _UsersLoader(jinja2.FileSystemLoader):
    """Accepts the encodings that a fleet file may have."""

    def get_source(
        self, environment: jinja2.Environment, template: str
    ) -> tuple[str, str, Callable[[], bool]]:
        path = Path(self.searchpath[0], template)
        if not path.is_file():
            raise jinja2.TemplateNotFound(template)
        return _read(path), str(path), lambda: True


def _read(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise Failure(f"{path}: cannot read the template: {error.strerror}.") from None


def _command_lines(argv: Sequence[str]) -> str:
    """A line for each flag, with its values."""
    lines: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("-"):
            lines.append([])
        lines[-1].append(word)
    return " \\\n    ".join(map(shlex.join, lines))


def _haproxy_json(value: Any) -> str:
    """In single quotes HAProxy reads every character as it is."""
    return "'" + json.dumps(value, separators=(",", ":")).replace("'", r"\u0027") + "'"


@cache
def _environment(templates: Templates) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=templates.loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["sh"] = lambda value: shlex.quote(str(value))
    environment.filters["mount"] = lambda path, mode: shlex.quote(f"{path}:{path}:{mode}")
    environment.filters["command_lines"] = _command_lines
    environment.filters["haproxy_json"] = _haproxy_json
    # As body.lua quotes what a client asks for.
    environment.filters["url_word"] = lambda text: quote(text, safe="/:@")
    return environment
