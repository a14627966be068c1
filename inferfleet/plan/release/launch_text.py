"""A launch script as a list of settings, fit to show and to compare."""

import difflib
import re
from collections.abc import Iterator

# For secrets that a fleet file or a hand has written out.
_SENSITIVE = "(?:key|token|secret|password|passwd|credentials?)"
_SENSITIVE_SETTING = re.compile(rf"(?is)^((?:export )?\S*{_SENSITIVE}[= ]).*")
_SENSITIVE_FIELD = re.compile(rf'(?i)({_SENSITIVE}": ?")(?:\\.|[^"\\])*')
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s]*(?=@)")


def settings_of(script: str) -> list[str]:
    """A flag or a variable each. A quoted value may span lines, and is masked as one."""
    statements = re.findall(r"""(?:'[^']*'|"[^"]*"|[^\n])+""", re.sub(r"(?m)^#.*", "", script))
    lines = (statement.strip().removesuffix(" \\") for statement in statements)
    return [line for line in lines if not line.startswith(". ")]


def hide_secrets(line: str) -> str:
    for pattern in (_SENSITIVE_SETTING, _SENSITIVE_FIELD, _PASSWORD_IN_URL):
        line = pattern.sub(r"\1***", line)
    return line


def changed_lines(old: list[str], new: list[str]) -> Iterator[str]:
    """Each after a sign, - or +."""
    changed = (line for line in difflib.ndiff(old, new) if line[0] in "-+")
    return (f"{line[0]} {hide_secrets(line[2:])}" for line in changed)
