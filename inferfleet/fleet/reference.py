"""The fleet file's keys as the manual lists them, read from the models and their docstrings."""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from inferfleet.fleet.schema.spec import Fleet
from inferfleet.fleet.schema.values import Secret, Section


@cache
def meanings(section: type[BaseModel]) -> dict[str, str]:
    """By key. pydantic could read them too, but would do so at every start."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    (base,) = section.__bases__
    return ({} if base in (Section, BaseModel) else meanings(base)) | {
        ast.unparse(key.target): " ".join(ast.literal_eval(text.value).split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def reference() -> str:
    """In Markdown: a table for each mapping."""
    return "\n".join(_tables(Fleet, []))


def _tables(section: type[Section], path: list[str]) -> Iterator[str]:
    fields = section.model_fields.items()
    rows = [
        f"| `{key}` | {_default(field)} | {meanings(section)[key]} |\n"
        # A section's own keys come before those that it inherits.
        for key, field in sorted(fields, key=lambda pair: pair[0] not in section.__annotations__)
    ]
    title = f"`{'.'.join(path)}`" if path else "The top level"
    yield f"### {title}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n{''.join(rows)}"
    for key, field in section.model_fields.items():
        for inner in _sections(field.annotation):
            name = f"{key}.NAME" if get_origin(field.annotation) is dict else key
            yield from _tables(inner, [*path, name])


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if inspect.isclass(annotation) and issubclass(annotation, Section) and annotation is not Secret:
        yield annotation
    for inner in get_args(annotation):
        yield from _sections(inner)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_plain = isinstance(field.default, str | int | float)
    return f"`{str(field.default).lower()}`" if is_plain else ""
