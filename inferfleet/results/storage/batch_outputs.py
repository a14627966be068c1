"""A batch's outputs: which are there already, and the file that has them all in input order.

Only their places are kept in memory, because embeddings can run to many gigabytes.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from inferfleet.fleet.inputs.prompts import Prompt
from inferfleet.plan.ids import content_id
from inferfleet.probe.files import read_json
from inferfleet.results.control_codes import escaped
from inferfleet.results.storage.folder import RESULTS, RESULTS_FORMAT, write_json, writing

NOT_DONE = "not done"


class Outputs:
    def __init__(self, service: str, prompts: Sequence[Prompt], recipes: Collection[str]) -> None:
        self.service, self.recipes = service, set(recipes)
        self.prompts = dict(_keyed(prompts))
        self.input_id = content_id([(p.line, p.id, key) for key, p in self.prompts.items()])
        # Why a prompt has no output, and on which host that was found.
        self.errors: dict[str, dict[str, Any]] = {}
        # The file that has every output for just this input, if one does.
        self.complete_file: Path | None = None
        self._places: dict[str, tuple[Path, int]] = {}

    @property
    def missing(self) -> list[str]:
        return [key for key in self.prompts if key not in self._places]

    @property
    def missing_count(self) -> int:
        return len(self.prompts) - len(self._places)

    def has(self, key: str) -> bool:
        return key in self._places

    def adopt_earlier(self) -> None:
        """Take what earlier runs made to the same recipe, the newest first."""
        for path in sorted(RESULTS.glob(f"*/{self.service}.outputs.jsonl"), reverse=True):
            record = read_json(path.with_name(f"{self.service}.batch.json"))
            recipes = set(record.get("recipes", self.recipes))
            if self.missing_count and self.recipes & recipes:
                # Copies of a model differ in their times, so each host may have had its own.
                self.recipes |= recipes
                was_empty = not self._places
                with suppress(OSError):
                    self._index(path, 0)
                if was_empty and not self.missing_count and record.get("input") == self.input_id:
                    self.complete_file = path

    def add(self, run: str, host: str, lines: str) -> None:
        """Take lines of a host's outputs.jsonl."""
        spool = self._spool(run)
        rows = filter(None, map(self._row, lines.split("\n")))
        with writing():
            spool.parent.mkdir(parents=True, exist_ok=True)
            with spool.open("ab") as file:
                start = file.tell()
                for row in rows:
                    file.write(json.dumps({**row, "host": host}).encode() + b"\n")
                    if "error" in row:
                        self.errors[row["key"]] = {"error": str(row["error"]), "host": host}
            self._index(spool, start)

    def write(self, run: str, figures: dict[str, Any]) -> Path:
        """A line for every prompt, so that line for line it matches the input."""
        path = RESULTS / run / f"{self.service}.outputs.jsonl"
        unfinished = path.with_suffix(".part")
        counts = {"prompts": len(self.prompts), "missing": self.missing_count}
        record = {"format": RESULTS_FORMAT, "input": self.input_id, "recipes": sorted(self.recipes)}
        with writing():
            write_json(path.with_name(f"{self.service}.batch.json"), record | counts | figures)
            with unfinished.open("w", encoding="utf-8", errors="backslashreplace") as file:
                for row in self._rows():
                    file.write(escaped(json.dumps(row, ensure_ascii=False)) + "\n")
            unfinished.rename(path)
            self._spool(run).unlink(missing_ok=True)
        return path

    def _spool(self, run: str) -> Path:
        return RESULTS / run / f".{self.service}.unsorted"

    def _row(self, line: str | bytes) -> dict[str, Any] | None:
        """None for a line that is cut off, or that belongs to another input or recipe."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            row = json.loads(line)
            if row["key"] in self.prompts and row["recipe"] in self.recipes:
                return dict(row)
        return None

    def _index(self, path: Path, offset: int) -> None:
        with path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if (row := self._row(line)) and "error" not in row:
                    self._places.setdefault(row["key"], (path, offset))
                offset += len(line)

    def _rows(self) -> Iterator[dict[str, Any]]:
        files: dict[Path, BinaryIO] = {}
        with ExitStack() as stack:
            for key, prompt in self.prompts.items():
                output = self.errors.get(key, {"error": NOT_DONE})
                if key in self._places:
                    path, offset = self._places[key]
                    if path not in files:
                        files[path] = stack.enter_context(path.open("rb"))
                    files[path].seek(offset)
                    output = json.loads(files[path].readline())
                asked = {"line": prompt.line, "id": prompt.id, "prompt": prompt.text}
                given = {name: value for name, value in asked.items() if value is not None}
                yield given | {name: value for name, value in output.items() if name not in asked}


def _keyed(prompts: Sequence[Prompt]) -> Iterator[tuple[str, Prompt]]:
    """By content, so that an edit to the input redoes only the lines that changed."""
    repeats: Counter[str] = Counter()
    for prompt in prompts:
        repeats[prompt.text] += 1
        content = f"{repeats[prompt.text]} {prompt.text}".encode()
        yield hashlib.sha256(content).hexdigest()[:24], prompt
