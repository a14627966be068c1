"""The fleet file's JSON Schema. An editor must not underline what `validate` would take."""

import inspect
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines import ENGINES
from inferfleet.fleet import Fleet
from inferfleet.fleet.reference import meanings

Schema = dict[str, Any]

# To an editor an unquoted 1.10 is a number, and to us it is text.
_SCALAR = {"type": ["string", "number", "boolean"]}


class _Tolerant(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> Schema:
        return dict(_SCALAR)

    # A model's source is written as text.
    dataclass_schema = str_schema

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": r"^\W*\d"}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": r"^\W*\d"}

    def bool_schema(self, schema: Any) -> Schema:
        return {"type": ["boolean", "string", "integer"]}

    def function_plain_schema(self, schema: Any) -> Schema:
        return {}

    def function_before_schema(self, schema: Any) -> Schema:
        """On a key, such a validator takes a short form: one item for a list, or a word."""
        full = self.generate_inner(schema["schema"])
        if inspect.ismethod(schema["function"]["function"]):
            return full
        return {"anyOf": [full, full.get("items", dict(_SCALAR))]}

    def default_schema(self, schema: Any) -> Schema:
        """A key with nothing after it reads as left out."""
        given, default = self.generate_inner(schema["schema"]), schema.get("default")
        shown = {"default": default} if isinstance(default, str | int | float) else {}
        return {"anyOf": [given, {"type": "null"}], **shown}

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        section = super().model_schema(schema)
        keys = self.resolve_ref_schema(section)
        keys["additionalProperties"] = False
        for key, text in meanings(schema["cls"]).items():
            keys["properties"][key]["description"] = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text)
        return section


def json_schema() -> Schema:
    schema = Fleet.model_json_schema(schema_generator=_Tolerant)
    sections = schema["$defs"]
    # Offered and not demanded, as any letter case will do.
    sections["Service"]["properties"]["engine"]["examples"] = sorted(ENGINES)
    sections["Accelerator"]["properties"]["kind"]["examples"] = sorted(ACCELERATORS)
    return {"$schema": _Tolerant.schema_dialect, **schema, "patternProperties": {"^x-": {}}}
