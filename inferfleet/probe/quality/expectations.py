"""What a check expects of an answer: some text, a pattern, JSON of a schema, or a tool's call."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from inferfleet.probe.llm.stream import Stream
from inferfleet.probe.quality.schemas import violations
from inferfleet.probe.quality.scoring import quoted


def shown_answer(check: Mapping[str, Any], reply: Stream) -> str:
    calls = (f"{call['name']}({call['arguments']})" for call in reply.calls.values())
    return (check.get("calls") and ", ".join(calls)) or reply.text


def unmet(check: Mapping[str, Any], reply: Stream) -> str | None:
    """Completes "the answer should". With `calls`, the rest is expected of the arguments."""
    text = reply.text
    if name := check.get("calls"):
        functions = (tool["function"] for tool in check["request"]["tools"])
        schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        for call in reply.calls.values():
            if call["name"] not in schemas:
                return "call only the tools that were offered"
            if fault := _misfit(call["arguments"] or "{}", schemas[call["name"]]):
                return f"give {call['name']} arguments that {fault}"
        if not (own := [call for call in reply.calls.values() if call["name"] == name]):
            return f"call {name}"
        text = own[0]["arguments"]
    if "json_schema" in check and (fault := _misfit(text, check["json_schema"])):
        return fault.replace("are JSON", "be JSON", 1)
    if "contains" in check and check["contains"] not in text:
        return f"contain {quoted(check['contains'])}"
    if "matches" in check and not re.search(check["matches"], text):
        return f"match {quoted(check['matches'])}"
    return None


def _misfit(text: str, schema: Any) -> str | None:
    try:
        fault = next(violations(json.loads(text, parse_constant=int), schema), None)
    except (ValueError, RecursionError):
        return "are JSON"
    return fault and f"fit the schema ({fault})"
