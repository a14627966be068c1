"""Imports each server's launch in a folder of Markdown, and compares it with what bash starts.

Run it from the project's folder: python -m benchmarks.imports FOLDER.
bash runs each block restricted, with nothing on its PATH but programs that print their arguments.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt

from inferfleet.errors import Failure
from inferfleet.fleet.schema.values import Secret, hub_source
from inferfleet.plan.importers.flags import HISTORIES
from tests.support.importing import import_text

STARTS = re.compile(
    r"(?m)^[^#\n]*(vllm serve|sglang serve|-m sglang.launch_server|text-generation-launcher "
    r"|/text-generation-inference:|-m fastdeploy.entrypoints.openai.api_server)"
)
SPANS_HOSTS = re.compile(
    r"--(nnodes|node-rank|data-parallel-address|kv-transfer-config|disaggregation-mode|ips"
    r"|splitwise-role)|ray start"
)
PROGRAMS = ("vllm", "sglang", "python", "python3", "text-generation-launcher", "docker")
PRINTER = "import json, os, sys; print('\\n@' + json.dumps([sys.argv, dict(os.environ)]))"
# What a user would answer, where `import` asks.
ANSWERS = {"PWD": "/work", "HOME": "/home/ops", "COMPUTE_CAPABILITY": "9.0"}
# Keys of ours stand for these, or they are not for the engine.
NOT_COMPARED = {"PWD", "SHLVL", "_", "PATH", "LC_CTYPE", "HOME", "--api-key", "-m"}
MODEL_FLAGS = ("--model", "--model-path", "--model-id")


def pages(folder: Path) -> Iterator[tuple[Path, str]]:
    """vLLM's recipes also have Markdown under `guide` in YAML files."""
    yield from ((path, path.read_text()) for path in sorted(folder.rglob("*.md*")))
    for path in sorted(folder.glob("models/**/*.yaml")):
        yield path, yaml.safe_load(path.read_text()).get("guide") or ""


def blocks(folder: Path) -> Iterator[tuple[str, str]]:
    for path, text in pages(folder):
        for token in MarkdownIt().parse(text):
            is_shell = token.info.strip() in ("", "bash", "sh", "shell", "console")
            if token.type == "fence" and is_shell and STARTS.search(token.content):
                yield (
                    f"{path.relative_to(folder)}:{(token.map or [0])[0] + 1}",
                    token.content.partition("```")[0],
                )


def started_by_bash(text: str, given: Mapping[str, str], folder: Path) -> list[Any]:
    """The arguments and variables of the first server."""
    for name in PROGRAMS:
        (folder / name).write_text(f"#!{sys.executable}\n{PRINTER}")
        (folder / name).chmod(0o755)
    text = re.sub(r"<([\w ./-]+)>", lambda at: given.get(re.sub(r"\W", "_", at[1]), at[0]), text)
    text = re.sub(r"(?im)(token=)<.*>", r"\1x", text)
    for name in given:
        text = re.sub(rf"\b{name}=\$\(.*\)$", "", text, flags=re.MULTILINE)
    text = text.replace("$(pwd)", "/work").replace("$PWD", "/work")
    # As its author meant it: a space after a backslash cannot be seen.
    text = re.sub(r"(?m)\\ +(#.*)?$", r"\\", text)
    # A restricted shell takes no redirection.
    text = re.sub(r"(?m)^\$ |\s[12&]?> ?\S+", "", text)
    values = "".join(f"{name}={value}\n" for name, value in given.items() if name != "PWD")
    argv = [str(shutil.which("bash")), "-rc", f"{values}{text}\nwait"]
    done = subprocess.run(
        argv,
        env={"PATH": str(folder)},
        cwd=folder,
        capture_output=True,
        text=True,
        input="",
        timeout=20,
    )
    starts = (json.loads(line[1:]) for line in done.stdout.splitlines() if line.startswith("@"))
    return next((one for one in starts if STARTS.search(" ".join(one[0]) + " ")), [[], {}])


def settings_of(engine: str, argv: Sequence[str]) -> dict[str, Any]:
    """Each flag, and each entry of a flag's JSON, in one spelling."""
    history, flags, flag = HISTORIES[engine], dict[str, list[str]](), "--model"
    for word in argv:
        if re.match(r"--?[A-Za-z]", word):
            typed, equals, value = re.sub(r"^-O(\d)", r"-O=\1", word).partition("=")
            name, dot, key = typed.partition(".")
            name = name.replace("_", "-")
            longer = [one for one in history.spans if one.startswith(name) and "." not in one]
            name = longer[0] if len(longer) == 1 else name
            name = next((names[0] for names in history.synonyms if name in names), name)
            flag = "--model" if name in MODEL_FLAGS else name + dot + key
            flags[flag] = [value] * bool(equals)
        elif word != "serve":
            flags.setdefault(flag, []).append(word)
    return dict(pair for flag, words in flags.items() for pair in _entries(flag, " ".join(words)))


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    with suppress(ValueError, TypeError):
        value = json.loads({"True": "true", "False": "false"}.get(value, value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _entries(f"{name}.{key.replace('-', '_')}", item)
    else:
        yield name, value


def _answer(name: str) -> str:
    if re.search("(?i)port|len|tokens", name):
        return "8192"
    return "2" if re.search("(?i)^tp|size|num|count", name) else "/m"


def difference(text: str, given: dict[str, str], folder: Path) -> str:
    """Empty if there is none. Answers to what `import` asks for are added to `given`."""
    while True:
        try:
            imported = import_text(folder, text, given)
            break
        except Failure as failure:
            asked = set(re.findall(r"--set (\w+)=", str(failure))) - set(given)
            if not asked:
                return str(failure).replace(f"{folder}/", "")
            given |= {n: ANSWERS.get(n, _answer(n)) for n in asked}
    service, launch = imported.spec.service, imported.launches[0]
    argv, env = started_by_bash(text, given, folder)
    if argv and argv[0].endswith("docker"):
        image = next(
            at for at, word in enumerate(argv) if word == imported.service["runtime"]["image"]
        )
        pairs = (argv[at + 1] for at in range(image) if argv[at] in ("-e", "--env"))
        env, argv = dict(pair.split("=", 1) for pair in pairs if "=" in pair), argv[image:]
        argv = [word for word in argv if word not in ("python", "python3", "vllm", "sglang")]
    if not argv:
        return "bash starts no server"
    theirs = settings_of(service.engine, argv[1:]) | env
    ours = settings_of(
        service.engine, launch.argv[3 if service.api_key and service.engine == "sglang" else 1 :]
    )
    ours |= {"--model": service.model.location, **launch.env}
    unlike = {
        name: (value, ours.get(name))
        for name, value in theirs.items()
        if name not in NOT_COMPARED
        and not isinstance(service.env.get(name), Secret)
        and not _is_alike(name, value, ours.get(name), service)
    }
    return str(unlike) if unlike else ""


def _is_alike(name: str, theirs: Any, ours: Any, service: Any) -> bool:
    if name == "CUDA_VISIBLE_DEVICES":
        # The engine takes as many of these as it needs.
        return bool(theirs.replace(" ", "").startswith(ours))
    is_path = isinstance(theirs, str) and isinstance(ours, str) and ours.startswith("/")
    is_published = name in ("--port", "--host") and service.runtime.image
    if is_path and hub_source(theirs) and ours.endswith("-ID"):
        # inferfleet delivers it, and gives the engine its folder.
        return bool(ours.endswith(f"/{theirs.partition('/')[2]}-ID"))
    is_same = {"localhost": "127.0.0.1"}.get(str(theirs), theirs) == ours
    return bool(
        is_same or is_published or (is_path and ours.rstrip("/").endswith(theirs.strip("./")))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    counts = Counter[str]()
    for place, text in blocks(parser.parse_args().folder):
        if re.search(r"--help|(?m:^Usage:)", text):
            continue
        if SPANS_HOSTS.search(text):
            counts["for several hosts"] += 1
            continue
        with tempfile.TemporaryDirectory() as folder:
            fault = difference(text, given := dict[str, str](), Path(folder))
        counts["not alike" if fault else "alike after --set" if given else "alike"] += 1
        if fault or given:
            print(f"{place}: {fault or f'--set {given}'}"[:400])
    print(dict(counts))


if __name__ == "__main__":
    main()
