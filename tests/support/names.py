"""Lists the public names in a copy of the package: python -m tests.support.names FOLDER."""

import ast
import re
import sys
from pathlib import Path


def names(package):
    """A line for each module, and beneath it one for each name, with a function's parameters."""
    for path in sorted(package.rglob("*.py")):
        # These run as they are imported, or only beside an engine.
        if path.stem in ("__main__", "ask_hosts", "follow_logs") or path.stem.startswith("with_"):
            continue
        parts = path.relative_to(package.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__")
        yield from (f"  {name}" for name in dict.fromkeys(_defined(ast.parse(path.read_text()))))


def _defined(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield prefix + node.name + _fields(node)
            yield from _defined(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if node.name == "__init__":
                yield from (prefix + name for name in _attributes(node))
            if node.name == "__init__" or not node.name.startswith("_"):
                yield prefix + node.name + _parameters(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found = (n.id for one in targets for n in ast.walk(one) if isinstance(n, ast.Name))
            yield from (prefix + name for name in found if not name.startswith("_"))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if alias.asname == alias.name)


def _parameters(function):
    if any(
        "property" in ast.unparse(one) or ".setter" in ast.unparse(one)
        for one in function.decorator_list
    ):
        return ""
    given = function.args
    by_position = [
        one.arg for one in given.posonlyargs + given.args if one.arg not in ("self", "cls")
    ]
    by_name = ["*", *(one.arg for one in given.kwonlyargs)] if given.kwonlyargs else []
    return f"({' '.join(by_position + by_name + (['**'] if given.kwarg else []))})"


def _fields(cls):
    """Those of a dataclass or a named tuple, where their order counts."""
    if "dataclass" not in "".join(map(ast.unparse, cls.decorator_list)) and [
        *map(ast.unparse, cls.bases)
    ] != ["NamedTuple"]:
        return ""
    fields = (node for node in cls.body if isinstance(node, ast.AnnAssign))
    taken = (
        one.target.id for one in fields if not re.search("ClassVar|init=False", ast.unparse(one))
    )
    star = "* " if "kw_only" in "".join(map(ast.unparse, cls.decorator_list)) else ""
    return f"({star}{' '.join(taken)})"


def _attributes(initializer):
    for node in ast.walk(initializer):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and ast.unparse(node.value) == "self" and not node.attr.startswith("_"):
            yield node.attr


if __name__ == "__main__":
    print(*names(Path(sys.argv[1])), sep="\n")
