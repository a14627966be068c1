"""Walks a script's statements. Where the text does not decide a branch, it walks each."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from inferfleet.errors import Failure
from inferfleet.plan.importers.commands import Command, Notes, path_from, unknown, unknowns
from inferfleet.plan.importers.shell.conditions import Status, holds, negated
from inferfleet.plan.importers.shell.words import MAX_VALUE, Value, Variables, Words, text_of
from inferfleet.probe.host.servers import HIDDEN, is_secret_name

MAX_STEPS = 20_000
MAX_EQUAL_TURNS = 64
_PARSER = Parser(Language(tree_sitter_bash.language()))
_PLACEHOLDER = re.compile(rb"<([A-Za-z][\w ./-]*)(?<! )>")
# Backticks around a comment are the usual way to have one between continued lines.
_QUOTED_COMMENT = re.compile(r"`#[^`\n]*`")


class _Jump(Exception):
    """By exit, return, break or continue, which is its argument."""


def commands_of(
    text: str, start: Command, given: Mapping[str, str], notes: Notes, has_lines: bool = False
) -> list[Command]:
    """`start` is the shell's own start, and `given` are the values of `--set`."""
    # Equal, as in a script that is run and not sourced.
    itself = dict.fromkeys(("0", "BASH_SOURCE"), given.get("SCRIPT", unknown("SCRIPT")))
    variables = Variables(
        {**itself, "PWD": start.folder, **given, **start.env}, set(), {*start.env}
    )
    variables.arguments = list(start.argv)
    script = _Script(Words(b"", variables), start, given, notes, has_lines)
    try:
        with suppress(_Jump):
            script.read(text)
    except (OverflowError, RecursionError):
        limits = f"{MAX_STEPS:,} steps, or {MAX_VALUE:,} characters in a value"
        cause = f"this nests too deeply, or goes beyond {limits}."
        raise Failure(f"{script.place}: {cause} Import the server's command alone.") from None
    for name in sorted(script.words.assumed):
        notes.add(start.place, f"${name} is taken to be unset. If it is set, add --set {name}=x.")
    return script.commands


@dataclass
class _Script:
    words: Words
    start: Command
    given: Mapping[str, str]
    notes: Notes
    has_lines: bool
    commands: list[Command] = field(default_factory=list)
    functions: dict[str, tuple[Node, bytes]] = field(default_factory=dict)
    # What each open branch depends on, and what `local` has hidden in each open function.
    doubts: list[str] = field(default_factory=list)
    hidden: list[dict[str, Value | None]] = field(default_factory=list)
    exports_all: bool = False
    line: int = 1
    steps: int = 0

    @property
    def variables(self) -> Variables:
        return self.words.variables

    @property
    def place(self) -> str:
        return f"{self.start.place}:{self.line}" if self.has_lines else self.start.place

    def read(self, text: str) -> Status:
        source = self._without_placeholders(f"{_QUOTED_COMMENT.sub('', text)}\n".encode())
        root = _PARSER.parse(source).root_node
        if root.has_error:
            self._go_to(_first_error(root))
            advice = "Look for an open quote or block, here or further down."
            raise Failure(f"{self.place}: this is not valid in a shell. {advice}")
        self.variables.own |= set(_assigned(root)) - {"PATH", "HOME"}
        return self._within(source, root)

    def _without_placeholders(self, source: bytes) -> bytes:
        """A manual's <name> is a value to give. A shell would take it for two redirections."""
        root = _PARSER.parse(source).root_node

        def value(found: re.Match[bytes]) -> bytes:
            node = root.descendant_for_byte_range(found.start(), found.start() + 1)
            if node and re.search("string|comment|heredoc_(body|content)", node.type):
                return found[0]
            name = re.sub(r"\W", "_", found[1].decode())
            return shlex.quote(self.given.get(name, unknown(name))).encode()

        return _PLACEHOLDER.sub(value, source)

    def run(self, node: Node | None) -> Status:
        if node is None or node.type == "comment":
            return True
        self._go_to(node)
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise OverflowError
        walk: Callable[[Node], Status] = getattr(self, f"_{node.type}", self._block)
        return walk(node)

    def _go_to(self, node: Node) -> None:
        if self.has_lines:
            self.line = node.start_point.row + 1

    def _within(self, source: bytes, node: Node) -> Status:
        outer, self.words.source = self.words.source, source
        try:
            return self.run(node)
        finally:
            self.words.source = outer

    def _block(self, node: Node) -> Status:
        return self._each(node.named_children)

    def _each(self, nodes: Sequence[Node]) -> Status:
        return [True, *(self.run(node) for node in nodes if node.type != "comment")][-1]

    def _either(
        self, status: Status, then: Callable[[], object], other: Callable[[], object]
    ) -> Status:
        """Afterwards, a variable in which the two branches differ is unknown."""
        if isinstance(status, bool):
            (then if status else other)()
            return True
        before, outcomes, jump = self.variables, [], _Jump("exit")
        self.doubts.append(status)
        for branch in (then, other):
            self.words.variables = deepcopy(before)
            try:
                branch()
                outcomes.append(self.variables)
            except _Jump as taken:
                jump = jump if taken.args == ("exit",) else taken
                outcomes += [self.variables] * (taken.args != ("exit",))
        self.doubts.pop()
        if not outcomes:
            raise jump
        first, last = outcomes[0], outcomes[-1]
        for name in {**first.values, **last.values}:
            if first.get(name) != last.get(name):
                first.values[name] = unknown(unknowns(status)[0] or name)
        first.exported |= last.exported
        self.words.variables = first
        return status

    def _if_statement(self, node: Node) -> Status:
        clauses = [one for one in node.named_children if one.type.endswith("_clause")]
        return self._clauses([node, *clauses])

    def _clauses(self, clauses: Sequence[Node]) -> Status:
        if not clauses:
            return True
        parts = [one for one in clauses[0].children if not one.type.endswith("_clause")]
        cut = next((at for at, one in enumerate(parts) if one.type == "then"), 0)
        test, body = ([n for n in some if n.is_named] for some in (parts[:cut], parts[cut:]))
        rest = partial(self._clauses, clauses[1:])
        return self._either(self._each(test), partial(self._each, body), rest)

    def _case_statement(self, node: Node) -> Status:
        value = self.words.whole(node.child_by_field_name("value"))
        return self._cases(value, [one for one in node.children if one.type == "case_item"])

    def _cases(self, value: str, items: Sequence[Node]) -> Status:
        if not items:
            return True
        choices = items[0].children_by_field_name("value")
        patterns, names = list(map(self.words.whole, choices)), unknowns(value)
        status: Status = any(fnmatchcase(value, pattern) for pattern in patterns)
        if names and "*" not in patterns:
            status = unknown(names[0])
        body = [one for one in items[0].named_children if one not in choices]
        rest = partial(self._cases, value, items[1:])
        return self._either(status, partial(self._each, body), rest)

    def _list(self, node: Node) -> Status:
        left, join, right = (one for one in node.children if one.type != "comment")
        status, goes_on = self.run(left), join.type == "&&"
        if isinstance(status, bool):
            return self.run(right) if status == goes_on else status
        # After an ordinary command, && only guards against its failure, unless a || follows.
        is_choice = node.next_sibling and node.next_sibling.type == "||"
        if goes_on and not (is_choice or _is_test(left)):
            return self.run(right)
        return self._either(status, partial(self.run, right), lambda: None)

    def _negated_command(self, node: Node) -> Status:
        return negated(self._block(node))

    def _test_command(self, node: Node) -> Status:
        is_bash = node.children[0].type == "[["
        return holds(self.words.split(node.children[1:-1], not is_bash), is_bash)

    def _for_statement(self, node: Node) -> Status:
        name = self.words.whole(node.child_by_field_name("variable"))
        nodes = node.children_by_field_name("value")
        items = self.words.split(nodes) if nodes else list(self.variables.arguments)

        def turns() -> Iterator[Status]:
            for item in items:
                if names := unknowns(item):
                    self.variables.values[name] = item
                    yield unknown(names[0])
                ends = re.fullmatch(r"\{(\d{1,4})\.\.(\d{1,4})\}", item)
                for one in map(str, range(int(ends[1]), int(ends[2]) + 1)) if ends else [item]:
                    self.variables.values[name] = one
                    yield True

        # Turns that differ in nothing, as those of a wait, need not be repeated.
        is_used = re.search(rf"\b{name}\b|\(\(", text_of(node.children[-1]))
        return self._loop(node, turns() if is_used else islice(turns(), MAX_EQUAL_TURNS))

    def _c_style_for_statement(self, node: Node) -> Status:
        head = r"for ?\(\( *(\w+) *=([^;]+); *\1 *<(=?)([^;]+); *(?:\1\+\+|\+\+\1) *\)\)"
        if not (found := re.match(head, text_of(node))):
            return self._loop(node, iter([unknown()]))
        first, last = map(self.words.arithmetic, (found[2], found[4]))

        def turns() -> Iterator[Status]:
            if names := unknowns(first + last):
                self._assign(found[1], unknown(names[0]))
                yield unknown(names[0])
            for number in () if names else range(int(first), int(last) + bool(found[3])):
                self._assign(found[1], str(number))
                yield True

        return self._loop(node, turns())

    def _while_statement(self, node: Node) -> Status:
        test = [one for one in node.children_by_field_name("condition") if one.is_named]
        if text_of(test[0]).startswith("getopts"):
            self.notes.add(self.place, "no options are given. To set what one sets, use --set.")
            return True

        def turns() -> Iterator[Status]:
            while True:
                status, before = self._each(test), deepcopy(self.variables)
                yield negated(status) if node.children[0].type == "until" else status
                # A loop that only restarts its server needs one turn.
                if before == self.variables or text_of(test[0]) in ("true", ":"):
                    return

        return self._loop(node, turns())

    def _loop(self, node: Node, turns: Iterator[Status]) -> Status:
        for status in turns:
            try:
                self._either(status, partial(self.run, node.child_by_field_name("body")), bool)
            except _Jump as jump:
                if jump.args == ("break",):
                    break
                if jump.args != ("continue",):
                    raise
            if status is not True:
                break
        return True

    def _subshell(self, node: Node) -> Status:
        outer = deepcopy(self.variables)
        with suppress(_Jump):
            self._block(node)
        self.words.variables = outer
        return unknown()

    _pipeline = _subshell

    def _compound_statement(self, node: Node) -> Status:
        if node.children[0].type != "((":
            return self._block(node)
        text = text_of(node)[2:-2].strip().replace("++", "+=1").replace("--", "-=1")
        if change := re.fullmatch(r"(\w+) *([-+*/]?)=(?!=)(.+)", text):
            name, how, text = change.groups()
            value = self.variables.values[name] = self.words.arithmetic(
                f"{name}{how}({text})" if how else text
            )
        else:
            value = self.words.arithmetic(text)
            for name in re.findall(r"(\w+) *[-+*/]?(?<![<>!])=(?!=)|\+=1(\w+)", text):
                self._assign("".join(name), unknown())
        return value if unknowns(value) else value != "0"

    def _redirected_statement(self, node: Node) -> Status:
        return self.run(node.child_by_field_name("body"))

    def _function_definition(self, node: Node) -> Status:
        name, body = (node.child_by_field_name(part) for part in ("name", "body"))
        self.functions[self.words.whole(name)] = (body or node, self.words.source)
        return True

    def _variable_assignment(self, node: Node) -> Status:
        name, value = _name_in(node), node.child_by_field_name("value")
        new: Value = (
            self.words.whole(value)
            if not value or value.type != "array"
            else self.words.split(value.children[1:-1])
        )
        old, appends = self.variables.get(name), node.children[1].type == "+="
        if node.children[0].type == "subscript":
            new = unknown()
        elif appends and isinstance(new, list):
            new = [*([old] if isinstance(old, str) else old or []), *new]
        elif appends and isinstance(new, str):
            new = ("" if old is None else self.variables.text(name)) + new
        # --set takes the place of a value, and not of what is added to it.
        self._assign(
            name, new, is_addition=appends or bool(re.search(rf"\$\{{?{name}\b", text_of(node)))
        )
        return True

    def _assign(self, name: str, value: Value, is_addition: bool = False) -> None:
        if isinstance(value, str) and any(one.isdigit() or not one for one in unknowns(value)):
            value = unknown(name)
        if sum(map(len, value)) > MAX_VALUE:
            raise OverflowError
        # So that it is known for a secret wherever it goes.
        if isinstance(value, str) and not unknowns(value) and is_secret_name(name, value):
            value = HIDDEN
        self.variables.values[name] = value if is_addition else self.given.get(name, value)
        if self.exports_all:
            self.variables.exported.add(name)

    def _declaration_command(self, node: Node) -> Status:
        keyword, options = node.children[0].type, ""
        for part in node.named_children:
            is_assignment = part.type == "variable_assignment"
            for word in [_name_in(part)] if is_assignment else self.words.split([part]):
                name, equals, value = word.partition("=")
                if name.startswith("-"):
                    options += name
                    continue
                if unknowns(name):
                    self.notes.add(self.place, "these variables are unknown. Add them to env.")
                    continue
                if keyword == "local" and self.hidden:
                    self.hidden[-1].setdefault(name, self.variables.get(name))
                    self.variables.values |= {} if is_assignment else {name: ""}
                if is_assignment:
                    self.run(part)
                elif equals or (keyword == "export" and name not in self.variables.values):
                    self._assign(name, value if equals else self.variables.text(name))
                if keyword == "export" and "n" in options:
                    self.variables.exported.discard(name)
                elif keyword == "export" or "x" in options:
                    self.variables.exported.add(name)
        return True

    def _unset_command(self, node: Node) -> Status:
        for name in self.words.split(node.named_children):
            self.variables.values.pop(name, None)
            self.variables.exported.discard(name)
        return True

    def _command(self, node: Node) -> Status:
        name = node.child_by_field_name("name")
        argv = self.words.split([*filter(None, [name]), *node.children_by_field_name("argument")])
        argv += [word for nodes in _after_redirects(node) for word in self.words.split(nodes)]
        prefix = [one for one in node.children if one.type == "variable_assignment"]
        outer = {name: self.variables.get(name) for name in map(_name_in, prefix)}
        added, line = set(outer) - self.variables.exported, self.line
        self._each(prefix)
        self.line = line
        self.variables.exported |= added
        try:
            return self._call(argv)
        finally:
            self._put_back(outer)
            self.variables.exported -= added

    def _put_back(self, values: Mapping[str, Value | None]) -> None:
        merged = {**self.variables.values, **values}
        self.variables.values = {name: one for name, one in merged.items() if one is not None}

    def _call(self, argv: list[str]) -> Status:
        variables = self.variables
        match argv:
            case [name, *arguments] if name in self.functions:
                return self._call_function(name, arguments)
            case ["exit", status] if status != "0" and not self.doubts:
                advice = "If it lacks an argument or a variable, add --set, as in --set 1=VALUE."
                self.notes.add(self.place, f"the script fails here. {advice}")
                raise _Jump("exit")
            case ["exit" | "return" | "break" | "continue" as jump, *_]:
                raise _Jump(jump)
            case [] | ["true" | ":" | "false", *_]:
                return argv[:1] != ["false"]
            case ["test", *words]:
                return holds(words, has_patterns=False)
            case ["set", "--", *words]:
                variables.arguments = words
            case ["set", *words]:
                for word in filter(re.compile(r"[-+][a-z]*a[a-z]*$").match, words):
                    self.exports_all = word[0] == "-"
            case ["shift", *count]:
                del variables.arguments[: int(count[0]) if "".join(count).isdecimal() else 1]
            case ["cd", folder] if "" in unknowns(folder):
                variables.values["PWD"] = self.given.get("PWD", unknown("PWD"))
            case ["cd", folder]:
                variables.values["PWD"] = path_from(variables.text("PWD"), folder)
            case ["read", *names]:
                for name in filter(str.isidentifier, names):
                    self._assign(name, unknown())
                return unknown()
            case ["eval", *words] if not unknowns("".join(words)):
                return self._evaluate(" ".join(words))
            case _:
                doubt = max(self.doubts, key=len, default=self.start.depends_on)
                ran = Command(
                    tuple(argv), self.place, variables.environment(), variables.text("PWD")
                )
                self.commands.append(replace(ran, depends_on=doubt))
                if argv[0] == "exec" and argv[1:]:
                    raise _Jump("exit")
                return unknown()
        return True

    def _call_function(self, name: str, arguments: list[str]) -> Status:
        (body, source), outer = self.functions[name], self.variables.arguments
        self.variables.arguments = arguments
        self.hidden.append({})
        try:
            return self._within(source, body)
        except _Jump as jump:
            if jump.args != ("return",):
                raise
            return unknown()
        finally:
            self._put_back(self.hidden.pop())
            self.variables.arguments = outer

    def _evaluate(self, text: str) -> Status:
        start, has_lines = self.start, self.has_lines
        self.start, self.has_lines = replace(start, place=self.place), False
        status = self.read(text)
        self.start, self.has_lines = start, has_lines
        return status


def _name_in(assignment: Node) -> str:
    return text_of(assignment.children[0]).partition("[")[0]


def _assigned(node: Node) -> Iterator[str]:
    """The variables that get a value which does not build on an earlier one."""
    if node.type == "variable_assignment":
        is_array = text_of(node).endswith(")")
        if is_array or not re.search(rf"\$\{{?{_name_in(node)}\b|^\w+\+=", text_of(node)):
            yield _name_in(node)
    elif node.type == "unset_command":
        yield from map(text_of, node.named_children)
    for child in node.named_children:
        yield from _assigned(child)


def _after_redirects(command: Node) -> Iterator[list[Node]]:
    """The parser takes the words after `> log` for more files, of the whole list or pipeline."""
    node = command
    while node.parent and node.parent.end_byte == command.end_byte:
        node = node.parent
    if node.parent and node.parent.type == "redirected_statement":
        for redirect in node.parent.children_by_field_name("redirect"):
            yield redirect.children_by_field_name("destination")[1:]


def _is_test(node: Node) -> bool:
    if node.type in ("list", "redirected_statement"):
        return any(map(_is_test, node.named_children))
    return node.type != "command" or text_of(node).startswith(("test ", "command ", "grep "))


def _first_error(node: Node) -> Node:
    broken = next((one for one in node.children if one.has_error), None)
    return _first_error(broken) if broken and not node.is_error else node
