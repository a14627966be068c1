"""Holds a value to a JSON Schema, as far as tools and structured output use that language."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Iterator
from typing import Any

_TYPES: dict[str, Any] = {
    **{"object": dict, "array": list, "string": str, "boolean": bool, "null": type(None)},
    **{"integer": (int, float), "number": (int, float)},
}
# Each with the type that it applies to. Text and collections count by their length.
_BOUNDS = {
    **{"minimum": ("number", operator.ge), "exclusiveMinimum": ("number", operator.gt)},
    **{"maximum": ("number", operator.le), "exclusiveMaximum": ("number", operator.lt)},
    **{"minLength": ("string", operator.ge), "maxLength": ("string", operator.le)},
    **{"minItems": ("array", operator.ge), "maxItems": ("array", operator.le)},
}
_ONE, _NAMED = ("items", "additionalProperties"), ("properties", "$defs", "definitions")
_SEVERAL = ("anyOf", "oneOf", "allOf")
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(_ONE, (dict, bool)),
    **dict.fromkeys(_NAMED, dict),
    **dict.fromkeys((*_SEVERAL, "enum", "required"), list),
    **{"type": (str, list), "pattern": str, "$ref": str, "const": object},
    # These only describe.
    **dict.fromkeys(("title", "description", "default", "examples", "format", "$schema"), object),
}


def flaws_of(schema: Any, root: Any = None) -> Iterator[str]:
    """What keeps `violations` from judging by this schema."""
    if not isinstance(schema, (dict, bool)):
        yield "a schema is a mapping, such as {type: string}."
    for key, rule in schema.items() if isinstance(schema, dict) else ():
        if key not in _KEYWORDS:
            yield f'inferfleet cannot check the keyword "{key}". Remove it.'
        elif not isinstance(rule, _KEYWORDS[key]) or not _is_sound(key, rule, root or schema):
            yield f'"{key}" cannot be {_shown(rule)}. Correct it.'
        elif key in (*_ONE, *_NAMED, *_SEVERAL):
            for inner in [rule] if key in _ONE else rule.values() if key in _NAMED else rule:
                yield from flaws_of(inner, root or schema)


def violations(value: Any, schema: Any, root: Any = None, at: str = "$") -> Iterator[str]:
    if schema is False:
        yield f"{at} is not allowed"
    for key, rule in schema.items() if isinstance(schema, dict) else ():
        root = root or schema
        if key == "required" and isinstance(value, dict):
            yield from (f'{at} lacks "{name}"' for name in rule if name not in value)
        elif not _holds(value, key, rule, root):
            yield f'{at} is {_shown(value)}, against "{key}": {_shown(rule)}'
        for step, part, inner in _parts(value, key, schema, root):
            yield from violations(part, inner, root, at + step)


def _holds(value: Any, key: str, rule: Any, root: Any) -> bool:
    if key == "type":
        return any(_is_a(value, kind) for kind in _listed(rule))
    if key in ("enum", "const"):
        return any(_equal(value, one) for one in (rule if key == "enum" else [rule]))
    if key in ("anyOf", "oneOf"):
        count = sum(not any(violations(value, one, root)) for one in rule)
        return count == 1 or (count > 1 and key == "anyOf")
    if key in _BOUNDS and _is_a(value, _BOUNDS[key][0]):
        return bool(_BOUNDS[key][1](value if _is_a(value, "number") else len(value), rule))
    return not (key == "pattern" and isinstance(value, str)) or bool(re.search(rule, value))


def _parts(value: Any, key: str, schema: Any, root: Any) -> list[tuple[str, Any, Any]]:
    """What a keyword holds to another schema: each with the step to it, and that schema."""
    rule, named = schema[key], schema.get("properties", {})
    if key in ("$ref", "allOf"):
        return [("", value, one) for one in ([_target(rule, root)] if key == "$ref" else rule)]
    if key == "items" and isinstance(value, list):
        return [(f"[{index}]", item, rule) for index, item in enumerate(value)]
    if key in ("properties", "additionalProperties") and isinstance(value, dict):
        own = (name for name in value if (name in named) == (key == "properties"))
        return [(f".{name}", value[name], named.get(name, rule)) for name in own]
    return []


def _is_sound(key: str, rule: Any, root: Any) -> bool:
    try:
        if key == "pattern":
            re.compile(rule)
        if key == "$ref":
            return isinstance(_target(rule, root), dict)
    except (re.error, LookupError, TypeError):
        return False
    names = _listed(rule) if key in ("type", "required") else []
    return all(isinstance(name, str) and (key != "type" or name in _TYPES) for name in names)


def _target(reference: str, root: Any) -> Any:
    start, *steps = reference.split("/")
    for step in steps:
        root = root[step]
    return root if start == "#" else None


def _is_a(value: Any, kind: str) -> bool:
    is_one = isinstance(value, _TYPES[kind]) and isinstance(value, bool) == (kind == "boolean")
    return is_one and (kind != "integer" or value % 1 == 0)


def _equal(one: Any, other: Any) -> bool:
    """To Python, 1 is True."""
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _listed(rule: Any) -> list[Any]:
    return rule if isinstance(rule, list) else [rule]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:80]
