"""What `test`, `[` and `[[` would say."""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from inferfleet.plan.importers.commands import unknown, unknowns

# Success, failure, or what it depends on, as unknown() writes it.
Status = bool | str


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def holds(words: Sequence[str], has_patterns: bool) -> Status:
    if "(" in words:
        return unknown()
    for joins, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if cut := next((at for at, word in enumerate(words) if at and word in joins), 0):
            sides = [holds(side, has_patterns) for side in (words[:cut], words[cut + 1 :])]
            doubts = (side for side in sides if isinstance(side, str))
            return decisive if decisive in sides else next(doubts, not decisive)
    match words:
        case ["!", *rest] if rest:
            return negated(holds(rest, has_patterns))
        case [test, _] if test not in ("-n", "-z"):
            # It asks about a file.
            return unknown()
        case [left, "=" | "==" | "!=" as test, right] if left == right != unknown():
            return test != "!="
        case _ if names := unknowns("".join(words)):
            return unknown(names[0])
        case [] | [_]:
            return any(words)
        case [test, text]:
            return bool(text) == (test == "-n")
        case [left, "=" | "==" | "!=" as test, right]:
            return (fnmatchcase(left, right) if has_patterns else left == right) == (test != "!=")
        case [left, "=~", right] if re.fullmatch(r"[\w ^$|/-]*", right):
            return bool(re.search(right, left))
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as test, right]:
            if (left + right).isdecimal() and left and right:
                return bool(getattr(operator, test[1:])(int(left), int(right)))
    return unknown()
