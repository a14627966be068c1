"""Runs prompts through an engine's in-process API: one pass to warm up, then one that is timed.

Its arguments are the engine's flags. In the working folder it reads prompts.jsonl, appends to
outputs.jsonl, and keeps progress.json, which gets the figures when all is done.
"""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any


def main() -> None:
    settings = json.loads(Path(__file__).with_name("settings.json").read_text())
    with open("prompts.jsonl") as file:
        rows = [json.loads(line) for line in file]
    if not rows:
        note(figures={})
        return
    engine = importlib.import_module(settings["runner"]).Engine(sys.argv[1:], settings)
    note(stage="warming up")
    warm_up(engine, **settings["warm_up"])
    note(figures=timed_pass(engine, rows, settings))


def warm_up(engine: Any, words: list[str], tokens: int, prompts: int) -> None:
    """Not with the real prompts, which the timed pass would then find in the prefix cache."""
    texts = ["".join(random.choices(words, k=tokens)) for _ in range(prompts)]
    answer(engine, texts, fixed_length=True)


def timed_pass(engine: Any, rows: list[dict[str, str]], settings: dict[str, Any]) -> dict[str, Any]:
    figures = dict.fromkeys(("completed", "failed", "total_input_tokens", "total_output_tokens"), 0)
    seconds, step = 0.0, settings["save_every"]
    for start in range(0, len(rows), step):
        note(stage="prompts", done=start)
        part, began = rows[start : start + step], time.perf_counter()
        outputs = answer(engine, [row["prompt"] for row in part], settings["fixed_length"])
        seconds += time.perf_counter() - began
        for row, output in zip(part, outputs):
            output.update(key=row["key"], recipe=settings["recipe"])
            figures["failed" if "error" in output else "completed"] += 1
            figures["total_input_tokens"] += output.get("input_tokens", 0)
            figures["total_output_tokens"] += output.get("output_tokens", 0)
        save(outputs)
    return {**figures, "duration": seconds}


def answer(engine: Any, prompts: list[str], fixed_length: bool) -> list[dict[str, Any]]:
    """An engine turns down a whole call for one bad prompt, so halve the call until it is found."""
    try:
        return list(engine.run(prompts, fixed_length))
    except engine.refusals as error:
        if len(prompts) == 1:
            return [{"error": str(error)[:500]}]
    half = len(prompts) // 2
    return [
        output
        for part in (prompts[:half], prompts[half:])
        for output in answer(engine, part, fixed_length)
    ]


def save(outputs: list[dict[str, Any]]) -> None:
    with open("outputs.jsonl", "a") as file:
        # The first newline ends a line that an earlier run left unfinished.
        file.writelines(["\n", *(json.dumps(output) + "\n" for output in outputs)])
        file.flush()
        os.fsync(file.fileno())


def note(**progress: Any) -> None:
    Path("progress.new").write_text(json.dumps(progress))
    os.replace("progress.new", "progress.json")


if __name__ == "__main__":
    main()
