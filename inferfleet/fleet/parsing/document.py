"""YAML text to plain data that remembers its lines and the spelling of its values."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from inferfleet.errors import Failure, KeyPath
from inferfleet.fleet.parsing.text import decode, line_at, tidy
from inferfleet.fleet.parsing.typos import explain, warning_about

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_CHARACTERS = 16_000_000

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_LONE_KEY = (
    "a key inside { } has no value. Write key: value, with a space, and put text that holds "
    "a comma or braces in quotes"
)


class Bare(str):
    """An unquoted value. The setting decides its type, so `1.10` and `no` can stay text."""


@dataclass
class Document:
    path: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    # What is valid YAML, but likely not what was meant.
    likely_typos: dict[KeyPath, str] = field(default_factory=dict)
    # Settings that another file has given, each with that file and its key there.
    included: dict[KeyPath, tuple["Document", str]] = field(default_factory=dict)
    # The file that it extends.
    base: "Document | None" = None

    @property
    def warnings(self) -> list[str]:
        return [self.message(keys, "check this.") for keys in self.likely_typos]

    def message(self, keys: KeyPath, text: str) -> str:
        """Prefix `text` with the file, the line and the name of the setting at `keys`."""
        keys = self._as_written(keys)
        for prefix, (other, key) in self.included.items():
            if keys[: len(prefix)] == prefix:
                return other.message((key, *keys[len(prefix) :]), text)
        if self.base and self.base._depth(keys) > self._own_depth(keys):
            return self.base.message(keys, text)
        line = self.lines.get(keys[: self._own_depth(keys)], 1)
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        text = f"{text} {self.likely_typos[keys]}" if keys in self.likely_typos else text
        return f"{self.path}:{line}: {name[1:] + ': ' if name else ''}{text}"

    def _own_depth(self, keys: KeyPath) -> int:
        """How many of `keys` this file has."""
        return next(
            (length for length in range(len(keys), 0, -1) if keys[:length] in self.lines), 0
        )

    def _depth(self, keys: KeyPath) -> int:
        inherited = self.base._depth(keys) if self.base else 0
        return max(self._own_depth(self._as_written(keys)), inherited)

    def _as_written(self, keys: KeyPath) -> KeyPath:
        """Engines know a flag as --max-model-len, which the file may spell max_model_len."""
        written: KeyPath = ()
        for key in keys:
            if written[-1:] == ("args",) and (*written, key) not in self.lines:
                given = (str(path[-1]) for path in self.lines if path[:-1] == written)
                spellings = {bare_flag(name): name for name in given}
                key = spellings.get(bare_flag(str(key)), str(key).lstrip("-"))
            written = (*written, key)
        return written


def bare_flag(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def read_document(
    path: Path, noun: str = "fleet file", max_bytes: int = MAX_BYTES, max_values: int = MAX_VALUES
) -> Document:
    document = Document(path)
    text = read_file(path, noun, max_bytes)
    try:
        _refuse_deep_nesting(text)
        root = yaml.compose(text, yaml.SafeLoader)
        builder = _Builder(document, text, max_values)
        document.data = None if root is None else builder.build(root, ())
    except yaml.MarkedYAMLError as error:
        raise Failure(f"{path}:{explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = line_at(text, error.position)
        raise Failure(f"{path}:{line}: there is a control character here. Remove it.") from None
    return document


def read_file(path: Path, noun: str, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise Failure(
            f"{path}: no such fleet file. Name yours with FLEET=PATH, or as inferfleet's argument."
        ) from None
    except OSError as error:
        raise Failure(f"{path}: cannot read the {noun}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise Failure(f"{path}: a {noun} may hold {max_bytes // 1024} KiB at most.")
    return tidy(decode(raw, path))


def _refuse_deep_nesting(text: str) -> None:
    """Count on the event stream, because composing nodes recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _fault(event, f"nested more than {MAX_DEPTH} levels deep")


def _fault(where: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


class _Builder:
    def __init__(self, document: Document, text: str, max_values: int) -> None:
        self.document, self.text, self.max_values = document, text, max_values
        self.values = self.characters = 0

    def build(self, node: yaml.Node, keys: KeyPath) -> Any:
        self._count(node, len(keys))
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise _fault(node, "tags are not supported. Put a value that starts with ! in quotes")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*keys, i)) for i, item in enumerate(node.value)]
        pairs = self._pairs(node, len(keys))
        return {
            name: self._child(key, value, (*keys, name)) for name, (key, value) in pairs.items()
        }

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise _fault(node, f"aliases nest more than {MAX_DEPTH} levels deep")
        if self.values > self.max_values:
            raise _fault(node, f"the file expands to more than {self.max_values:,} values")
        if self.characters > MAX_CHARACTERS:
            raise _fault(node, f"the file expands to more than {MAX_CHARACTERS:,} characters")

    def _child(self, label: yaml.Node, node: yaml.Node, keys: KeyPath) -> Any:
        self.document.lines[keys] = label.start_mark.line + 1
        for part in (node, label):
            is_bare = isinstance(part, yaml.ScalarNode) and not part.style
            if is_bare and (warning := warning_about(part.value, keys)):
                self.document.likely_typos[keys] = warning
        return self.build(node, keys)

    def _scalar(self, node: yaml.ScalarNode) -> str | None:
        text = _text_of(node)
        if node.tag == _NULL:
            return None
        is_text = node.style or self.text.startswith("!!str", node.start_mark.index)
        return text if is_text else Bare(text)

    def _pairs(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's keys and values, with those of `<<` underneath its own."""
        if not isinstance(node, yaml.MappingNode):
            raise _fault(node, "<< takes a mapping or a list of mappings")
        sources: list[yaml.Node] = []
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be text. Put a value that starts with { in quotes")
            if key.tag == _MERGE:
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif (name := _text_of(key)) in own:
                first = own[name][0].start_mark.line + 1
                raise _fault(key, f'duplicate key "{name}", first on line {first}. Keep one')
            # The setting has more to say about a placeholder such as {port}.
            elif self._is_lone(key, value) and (len(node.value) > 1 or not name.isidentifier()):
                raise _fault(key, _LONE_KEY)
            else:
                own[name] = (key, value)
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for source in reversed(sources):
            self._count(source, depth)
            merged |= self._pairs(source, depth + 1)
        return merged | own

    def _is_lone(self, key: yaml.Node, value: yaml.Node) -> bool:
        """YAML reads {a: 32,768} as a: 32 and a key 768, and {a:1} as a key a:1."""
        start, end = key.end_mark.index, value.end_mark.index
        is_blank = value.start_mark.index == end >= start
        return is_blank and ":" not in self.text[start:end]


def _text_of(node: yaml.ScalarNode) -> str:
    """JSON writes an emoji as two halves, which PyYAML leaves apart."""
    with suppress(UnicodeError):
        if "\0" not in node.value:
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    raise _fault(node, "a value cannot hold a NUL or half of a surrogate pair")
