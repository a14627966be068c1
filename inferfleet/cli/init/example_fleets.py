"""The example fleet files that come with inferfleet."""

import re
from itertools import takewhile
from pathlib import Path

from inferfleet.errors import Failure, suggest
from inferfleet.resources import RECIPES


def summaries() -> dict[str, str]:
    """By each one's name, the first sentence of its heading."""
    return {path.stem: _first_sentence(path) for path in sorted(RECIPES.glob("*.yaml"))}


def recipe_text(name: str) -> str:
    stem = Path(name.lower()).name.removesuffix(".yaml")
    if stem not in (known := summaries()):
        advice = suggest(stem, known)
        raise Failure(f'There is no recipe "{name}". {advice} inferfleet recipes lists them.')
    return (RECIPES / f"{stem}.yaml").read_text(encoding="utf-8")


def _first_sentence(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    heading = " ".join(line[2:] for line in takewhile(lambda line: line.startswith("#"), lines))
    return re.split(r"(?<=\.) ", heading)[0]
