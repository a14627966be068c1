"""What a service must answer: its `checks`, and its `quality`."""

import base64
import json
import mimetypes
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.values import Count, Json, Many, Section, Text
from inferfleet.probe.quality.schemas import flaws_of
from inferfleet.probe.quality.scoring import EXPECTATIONS
from inferfleet.probe.service.endpoint import field_problem

# A host keeps each check with its verification record.
MAX_IMAGE_BYTES = 1 << 20
_FOR_CHAT = ("messages", "image", "tools", "json_schema")


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"this is not a regular expression ({error}). Correct it.") from None
    return text


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    if flaw := next(flaws_of(schema), None):
        raise ValueError(flaw)
    return schema


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("write a tool as {name: NAME, description: TEXT, parameters: SCHEMA}.")
    _schema(function.get("parameters", {}))
    return {"type": "function", "function": {k: v for k, v in function.items() if k != "type"}}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("role"), str):
        raise ValueError("write a message as {role: user, content: TEXT}.")
    # Unlike a tool's arguments, text stays text however it is spelled.
    return {
        key: one if isinstance(one, str) else values.json_value(one) for key, one in message.items()
    }


def _image(text: str, info: ValidationInfo) -> str:
    if text.startswith(("data:image/", "http://", "https://")):
        return text
    path = values.local_path(text, info)
    if not (kind := mimetypes.guess_type(path)[0] or "").startswith("image/"):
        raise ValueError("name an image, such as a .png or .jpg file.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    if not 0 < len(content) <= MAX_IMAGE_BYTES:
        raise ValueError(f"{path} must hold 1 byte to {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def checked_fields(request: dict[str, Any]) -> dict[str, Any]:
    for key, value in request.items():
        if problem := field_problem(key, value):
            raise SettingError(problem, key)
    return request


_Mapping = Annotated[dict[str, Any], BeforeValidator(values.json_value)]


class Check(Section):
    """What an answer must be like; or a prompt must be nearer to one text than to another."""

    prompt: str = ""
    """The prompt to send to every replica, with greedy decoding. Required, unless there are
    `messages`."""
    messages: list[Annotated[dict[str, Any], AfterValidator(_message)]] = []
    """A conversation in OpenAI's form. A `prompt` is added to it as the user's last message."""
    image: Annotated[Text, AfterValidator(_image)] | None = None
    """An image to send with `prompt`: a file of up to 1 MiB, or a URL that the hosts can fetch."""
    fact: Text | None = None
    """A sentence to [hide in a long text](quality.md#checks), which comes before `prompt`."""
    input_tokens: Count | None = None
    """The length of that text with the prompt. By default, the workload's."""
    tools: Annotated[list[Annotated[_Mapping, AfterValidator(_tool)]], Many] = []
    """Tools to offer, each with its `name` and `parameters`, or in OpenAI's form."""
    contains: Text | None = None
    """Text that the answer must contain, in the same letter case."""
    matches: Annotated[Text, AfterValidator(_pattern)] | None = None
    """A regular expression that must match somewhere in the answer."""
    json_schema: Annotated[_Mapping, AfterValidator(_schema)] | None = None
    """A JSON Schema that is sent as `response_format`, and that the answer must fit."""
    calls: Text | None = None
    """The tool that the answer must call, streamed and not, with arguments that fit its schema."""
    chat: bool = False
    """Sends the prompt through the chat route. `messages`, `image`, `tools` and `json_schema`
    always use it."""
    max_tokens: Count = 64
    """The longest answer. Without this key, a [thinking model](quality.md#thinking-models) gets
    more tokens, and so does JSON that is cut short."""
    near: Text | None = None
    """For `task: embed`: a text that must be nearer to the prompt than `far` is, by cosine. For
    `rerank`: a text that must score higher than `far`, with the prompt as the query."""
    far: Text | None = None
    """For `embed` and `rerank`: the text to compare `near` with."""
    model: Text | None = None
    """The model to ask, such as a [LoRA adapter](quality.md#checking-an-adapter)."""
    request: Annotated[dict[str, Json], AfterValidator(checked_fields)] = {}
    """Extra fields for this check's request, over the service's `request`."""

    @property
    def is_chat(self) -> bool:
        return self.chat or any(self._has(key) for key in _FOR_CHAT)

    def require_task(self, task: str) -> None:
        """Raise SettingError unless it suits a service with that task."""
        wrong: tuple[str, ...]
        if task == "generate":
            wrong, advice = ("near", "far"), "contains, matches, json_schema or calls"
        else:
            wrong, advice = (*EXPECTATIONS, *_FOR_CHAT, "fact"), "near and far"
        for key in filter(self._has, wrong):
            raise SettingError(f"task {task} is checked with {advice} instead.", key)
        if task == "generate" and not any(map(self._has, EXPECTATIONS)):
            others = "matches, json_schema or calls"
            raise SettingError(f"this key is required, or else {others}. Add it.", "contains")
        for key in (key for key in ("near", "far") if task != "generate" and not self._has(key)):
            raise SettingError("this key is required. Add it.", key)

    def asked(self, input_tokens: int) -> dict[str, Any]:
        """As a host takes it, and keeps it. `input_tokens` are the workload's."""
        apart = {"messages", "image", "tools", "request"}
        asked = self.model_dump(exclude_none=True, exclude=apart) | {"chat": self.is_chat}
        if any(map(self._has, EXPECTATIONS)) and "max_tokens" not in self.model_fields_set:
            asked["may_think"] = True
        if self.fact:
            asked.setdefault("input_tokens", input_tokens)
        if self.messages or self.image:
            asked["messages"] = self._conversation()
            asked["prompt"] = self.prompt or _as_text(self.messages[-1])
        fields: dict[str, Any] = {"tools": self.tools} if self.tools else {}
        if self.json_schema is not None and not self.calls:
            named = {"name": "answer", "schema": self.json_schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        return asked | ({"request": fields | self.request} if fields or self.request else {})

    def _conversation(self) -> list[dict[str, Any]]:
        image = {"type": "image_url", "image_url": {"url": self.image}}
        content = [image, {"type": "text", "text": self.prompt}] if self.image else self.prompt
        return self.messages + ([{"role": "user", "content": content}] if self.prompt else [])

    def _has(self, key: str) -> bool:
        return getattr(self, key) not in (None, [])

    @model_validator(mode="after")
    def _is_one_question(self) -> Self:
        if not self.prompt and (self.image or self.fact or not self.messages):
            is_given = "prompt" in self.model_fields_set
            raise SettingError(
                "cannot be empty." if is_given else "this key is required. Add it.", "prompt"
            )
        if self.fact and (self.messages or self.image):
            raise SettingError("a fact goes with a prompt alone. Make it two checks.", "fact")
        if self.input_tokens and not self.fact:
            raise SettingError(
                "this is the length of a text with a fact. Add fact.", "input_tokens"
            )
        if "tools" in self.request:
            raise SettingError("write tools beside request, not in it.", "request", "tools")
        names = [tool["function"]["name"] for tool in self.tools]
        if self.calls and self.calls not in names:
            advice = suggest(self.calls, names) if names else "Add it to tools."
            raise SettingError(f'there is no tool "{self.calls}". {advice}', "calls")
        return self


def _as_text(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else json.dumps(message)


_Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(values.percent_as_fraction)]


class Quality(Section):
    questions: values.LocalPath | None = None
    """A [file of checks](quality.md#questions), of which the canary must get as many right as the
    release before it."""
    max_drop: _Fraction = 0.02
    """The share of the questions that may be lost, written as `0.02` or `2%`."""
    max_drift: Annotated[float, Field(gt=0)] | None = None
    """Makes [drift](quality.md#drift) a gate, with this limit. By default, drift only warns."""
    tasks: Annotated[list[Text], Many] = []
    """lm-eval's tasks for [`eval`](quality.md#eval) to run, each a name or a task's YAML file."""
    examples: Count | None = None
    """How many examples of each task `eval` runs. By default, all."""
