"""Quotes and expansions. The parser says where an expansion is, and this says what it gives."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from tree_sitter import Node

from inferfleet.plan.importers.commands import unknown, unknowns
from inferfleet.probe.host.servers import is_secret_name

MAX_VALUE = 100_000
Value = str | list[str]

_HOLES = {"simple_expansion", "expansion", "arithmetic_expansion", "ansi_c_string", "comment"}
_RUNS = {"command_substitution", "process_substitution"}
_PARAMETER = re.compile(
    rb"\$\{?([#!](?=\w))?(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|,,|\^\^)?"
)
_TOKEN = re.compile(r"\\.|[ \t\n]+|.", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - int(a / b) * b,
}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


@dataclass
class Variables:
    values: dict[str, Value]
    # Those that the script sets somewhere. Any other may come from whoever starts it.
    own: set[str]
    exported: set[str] = field(default_factory=set)
    arguments: list[str] = field(default_factory=list)

    def get(self, name: str) -> Value | None:
        if name in ("@", "*"):
            return self.arguments
        if name.isdigit() and name != "0":
            return self.arguments[int(name) - 1] if 0 < int(name) <= len(self.arguments) else None
        return str(len(self.arguments)) if name == "#" else self.values.get(name)

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None:
            return "" if name in self.own else unknown(name)
        return value if isinstance(value, str) else "".join(value[:1])

    def environment(self) -> dict[str, str]:
        return {name: self.text(name) for name in self.values if name in self.exported}


@dataclass
class Words:
    source: bytes
    variables: Variables
    # Secrets that the script does without, and that its user may well give it.
    assumed: set[str] = field(default_factory=set)

    def split(self, nodes: Sequence[Node], splits_values: bool = True) -> list[str]:
        """The words of neighbouring nodes."""
        if not nodes:
            return []
        span = (nodes[0].start_byte, nodes[-1].end_byte)
        return self._expand(nodes, *span, splits_text=True, splits_values=splits_values)

    def whole(self, node: Node | None) -> str:
        """As one word, which is how an assignment takes its value."""
        return " ".join(self._expand([node], node.start_byte, node.end_byte)) if node else ""

    def arithmetic(self, text: str) -> str:
        def value(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            if isinstance(node, ast.Compare):
                (how,), (right,) = node.ops, node.comparators
                return int(_OPERATORS[type(how)](value(node.left), value(right)))
            return int(ast.literal_eval(node))

        def fill(name: re.Match[str]) -> str:
            return self.variables.text(name[1] or name[2]) or "0"

        text = re.sub(r"\$\{?(\w+)\}?|\b([A-Za-z_]\w*)", fill, text)
        try:
            return str(value(ast.parse(text.strip()[:1000], mode="eval").body))
        except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError):
            return unknown(*unknowns(text)[:1])

    def _expand(
        self,
        nodes: Sequence[Node],
        start: int,
        end: int,
        splits_text: bool = False,
        splits_values: bool = False,
        quote: str = "",
    ) -> list[str]:
        words: list[list[str]] = [[]]
        for part in self._parts(nodes, start, end):
            if isinstance(part, Node):
                value = self._value(part, splits_values and not quote, quote)
                if value == [] and words[-1] == [""]:
                    # "$@" is no word at all when there are no arguments.
                    words[-1].clear()
                for index, item in enumerate(value):
                    words += [[]] * bool(index)
                    words[-1] += [item] * bool(item or quote)
            elif quote == "'" and part != "'":
                # In these quotes a backslash escapes nothing, not even their end.
                quote = "" if part == "\\'" else quote
                words[-1].append(part if quote else "\\")
            elif part in ("'", '"') and quote in ("", part):
                quote = "" if quote else part
                words[-1] += [""] * bool(quote)
            elif part[0] == "\\" and part[1:]:
                is_escape = not quote or part[1] in '$`"\\'
                words[-1] += [part[1] if is_escape else part] * (part[1] != "\n")
            elif not quote and splits_text and part[0] in " \t\n":
                words.append([])
            elif not quote and part == "~" and not words[-1]:
                words[-1].append(self.variables.text("HOME"))
            else:
                is_glob = part == "*" and splits_values and not quote and "/" in words[-1]
                words[-1].append(unknown() if is_glob else part)
        joined = ["".join(word) for word in words if word]
        if sum(map(len, joined)) > MAX_VALUE:
            raise OverflowError
        return joined

    def _parts(self, nodes: Sequence[Node], start: int, end: int) -> Iterator[str | Node]:
        for hole in (hole for hole in _holes(nodes) if hole.end_byte > start):
            # Inside quotes the parser counts a space before an expansion as a part of it.
            begins = hole.end_byte - len((hole.text or b"").lstrip())
            yield from _TOKEN.findall(self.source[start:begins].decode())
            yield hole
            start = hole.end_byte
        yield from _TOKEN.findall(self.source[start:end].decode())

    def _value(self, node: Node, splits: bool, quote: str) -> list[str]:
        text = text_of(node).lstrip()
        if node.type == "comment":
            return []
        if node.type == "ansi_c_string":
            raw = text[2:-1].encode("latin-1", "backslashreplace")
            return [raw.decode("unicode_escape", "replace")]
        if node.type == "arithmetic_expansion":
            return [self.arithmetic(text[3:-2])]
        if node.type in _RUNS:
            return self._output(node, splits)
        return self._parameter(node, splits, quote)

    def _output(self, node: Node, splits: bool) -> list[str]:
        """Of the two commands that are known without running them."""
        match self.split(node.named_children):
            case ["pwd"]:
                return [self.variables.text("PWD")]
            case ["seq", *ends] if names := unknowns("".join(ends)):
                return [unknown(names[0])]
            case ["seq", *ends] if splits and re.fullmatch(r"(\d{1,4} )?\d{1,4}", " ".join(ends)):
                return list(map(str, range(int(ends[0]) if ends[1:] else 1, int(ends[-1]) + 1)))
        return [unknown()]

    def _parameter(self, node: Node, splits: bool, quote: str) -> list[str]:
        if not (found := _PARAMETER.search(self.source, node.start_byte, node.end_byte)):
            return [unknown()]
        counts, name, index, how = (part.decode() for part in found.groups(b""))
        value, text = self.variables.get(name), self.variables.text(name)
        is_array = index in ("@", "*") or name in ("@", "*")
        items = [text]
        if is_array and (value is not None or name in self.variables.own):
            items = [value] if isinstance(value, str) else value or []
        elif index and isinstance(value, list):
            at = self.arithmetic(index)
            items = value[int(at) :][:1] or [""] if at.isdigit() else [unknown(*unknowns(at)[:1])]
        text = " ".join(items)

        def operand(splits: bool = False) -> list[str]:
            span = (found.end(), node.end_byte - 1)
            return self._expand(node.children, *span, splits, splits, "" if splits else quote)

        is_unset = value in (None, []) or (not text and how.startswith(":"))
        if how and value is None and how[-1] != "?" and is_secret_name(name, name):
            self.assumed.add(name)
        if not how:
            if found.end() < node.end_byte - 1:
                return [unknown()]
            if counts == "!":
                return list(map(str, range(len(items)))) if is_array and value else [unknown()]
            if counts:
                return [unknown() if unknowns(text) else str(len(items if is_array else text))]
        elif how[-1] in "-=" and is_unset:
            if how[-1] == "=":
                self.variables.values[name] = " ".join(operand())
            return operand(splits) or [""]
        elif how[-1] == "?" and is_unset:
            return [unknown(name)]
        elif how[-1] == "+":
            return [] if is_unset else operand(splits)
        elif how[-1] in "#%,^":
            items = [_edited(item, how, " ".join(operand())) for item in items]
        if splits:
            return re.split(r"[ \t\n]+", " ".join(items))
        return [text] if "*" in (index, name) else items


def _holes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from [node] if node.type in _HOLES | _RUNS else _holes(node.children)


def _edited(text: str, how: str, pattern: str) -> str:
    if names := unknowns(text + pattern):
        return unknown(names[0])
    if how in (",,", "^^"):
        return text.lower() if how == ",," else text.upper()
    cuts = range(len(text) + 1)
    for cut in cuts if how in ("#", "%%") else reversed(cuts):
        gone, kept = (text[:cut], text[cut:])[:: 1 if how[0] == "#" else -1]
        if fnmatchcase(gone, pattern):
            return kept
    return text
