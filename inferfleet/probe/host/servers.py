"""Finds the servers that a host's users have started, for `import`. Their secrets stay here."""

from __future__ import annotations

import glob
import json
import os
import pwd
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.commands import ask, processes, stat_fields
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import Layout

HIDDEN = "***"

_PROGRAMS = {
    ("vllm", "serve"): "vllm",
    ("-m", "vllm.entrypoints.openai.api_server"): "vllm",
    ("-m", "vllm.entrypoints.cli.main", "serve"): "vllm",
    ("sglang", "serve"): "sglang",
    ("-m", "sglang.launch_server"): "sglang",
    ("-m", "fastdeploy.entrypoints.openai.api_server"): "fastdeploy",
    ("fastdeploy", "serve"): "fastdeploy",
    ("text-generation-launcher",): "tgi",
    ("llama-server",): "llamacpp",
}
_SURE = r"API_?KEYS?|ACCESS_KEY|SECRET|PASSWORD|PASSWD"
_SECRET_NAME = re.compile(rf"(?i)(^|_)({_SURE}|HF_TOKEN)(_|$)")
# With these, a path or a small number is a setting: SSL_KEY, MAX_TOKEN.
_LIKELY_NAME = re.compile(r"(?i)((^|_)(KEY|TOKEN|PASS|CREDENTIALS?)|._PWD)(_ID)?$")
_SECRET_FLAG = re.compile(
    r"(?i)-+((\S*[-_])?(api[-_]keys?|(hf|auth|access)[-_]?token|password|secret)|token|hft)$"
)
_SECRET_TEXT = re.compile(
    rf"(?i)://[^/\s]*:[^/\s]*@|\b(hf_|sk-)[\w-]{{16}}|bearer(\s|%20)\S"
    rf"|({_SURE}|\btoken)\W? *[:=]|\*\*\*"
)
_CONTAINER = re.compile(r"(docker|libpod)[-/]([0-9a-f]{64})")


def engine_of(argv: Sequence[str]) -> tuple[str, int] | None:
    """The engine that a command starts, and how many of its words name the program."""
    start = 0
    if re.fullmatch(r"python[\d.]*", os.path.basename(argv[0])):
        start = next(
            (at for at, one in enumerate(argv) if at and not re.match("-[uBOIs]+$", one)), 0
        )
    words = (os.path.basename(argv[start]), *argv[start + 1 :])
    found = (one for one in _PROGRAMS.items() if words[: len(one[0])] == one[0])
    return next(((engine, start + len(program)) for program, engine in found), None)


def is_secret_flag(flag: str) -> bool:
    return bool(_SECRET_FLAG.match(flag))


def has_secret(variable: str, value: str) -> bool:
    return is_secret_name(variable, value) or bool(_SECRET_TEXT.search(value))


def is_secret_name(variable: str, value: str) -> bool:
    is_likely = _LIKELY_NAME.search(variable) and not re.match(r"\.?/|\d{1,5}$", value)
    return bool(value and (is_likely or _SECRET_NAME.search(variable)))


def running_servers(layout: Layout) -> list[dict[str, Any]]:
    """Not inferfleet's own, nor a server's workers."""
    commands = {pid: _words(pid, "cmdline") for pid in processes()}
    engines = {pid: engine_of(argv) for pid, argv in commands.items() if argv}
    found = []
    for pid, engine in sorted(engines.items()):
        # It may end meanwhile.
        with suppress(FileNotFoundError, ProcessLookupError, IndexError):
            if engine and not any(map(engines.get, _ancestors(pid))):
                try:
                    server = _described(pid, commands[pid], engine[0])
                except PermissionError:
                    server = {"folder": "/", "is_unreadable": True}
                if not Path(server["folder"]).is_relative_to(layout.root):
                    found.append(server)
    return found


def _described(pid: int, argv: list[str], engine: str) -> dict[str, Any]:
    folder, owner = os.readlink(f"/proc/{pid}/cwd"), os.stat(f"/proc/{pid}").st_uid
    env = dict(pair.partition("=")[::2] for pair in _words(pid, "environ"))
    cgroup = read_text(Path(f"/proc/{pid}/cgroup"))
    container = _container(cgroup)
    for pair in container.pop("image_env", []) if container else ():
        name, _, value = pair.partition("=")
        if env.get(name) == value and name != "PORT":
            del env[name]
    return {
        "argv": list(_without_secrets(argv)),
        "env": {name: HIDDEN if has_secret(name, text) else text for name, text in env.items()},
        "folder": folder,
        "program": shutil.which(argv[0], path=env.get("PATH")) if "/" not in argv[0] else argv[0],
        "version": _version(pid, engine),
        "container": container,
        "unit": None if container else _unit(pid, cgroup),
        "user": None if owner == os.geteuid() else _name_of(owner),
        "is_pinned": os.sched_getaffinity(pid) < os.sched_getaffinity(0),
    }


def _words(pid: int, file: str) -> list[str]:
    try:
        return Path(f"/proc/{pid}/{file}").read_bytes().decode(errors="replace").split("\0")[:-1]
    except OSError:
        return []


def _ancestors(pid: int) -> Iterator[int]:
    while (pid := int(stat_fields(pid)[1])) > 1:
        yield pid


def _without_secrets(argv: Sequence[str]) -> Iterator[str]:
    flag = ""
    for word in argv:
        name, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        flag = name or flag
        is_secret = value and (is_secret_flag(flag) or has_secret("", value))
        yield f"{name}{equals}{HIDDEN}" if is_secret else word


def _name_of(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return str(user)


def _version(pid: int, engine: str) -> str | None:
    """From the package's folder, beside the libraries that the process has loaded."""
    maps = read_text(Path(f"/proc/{pid}/maps"))
    for site in dict.fromkeys(re.findall(r" (/\S*?/(?:site|dist)-packages)/", maps)):
        for folder in glob.glob(f"/proc/{pid}/root{glob.escape(site)}/{engine}*.dist-info"):
            named = rf"/{engine}(?:_gpu|_intel_hpu)?-([^-/]+)\.dist-info$"
            if found := re.search(named, folder):
                return found[1]
    return None


def _unit(pid: int, cgroup: str) -> dict[str, Any] | None:
    """Only one that is the server's own. One that was started over SSH is in sshd's."""
    if not (found := re.search(r"(?m)/system\.slice/(?:[^/\n]+/)*?([^/\n]+\.service)$", cgroup)):
        return None
    shown = ask(["systemctl", "show", "-p", "MainPID", "-p", "UnitFileState", found[1]])["output"]
    facts = dict(line.partition("=")[::2] for line in shown.splitlines())
    main = int(facts.get("MainPID", 0))
    is_script = read_text(Path(f"/proc/{main}/comm")).strip().endswith("sh")
    if main == pid or (is_script and main in _ancestors(pid)):
        return {"name": found[1], "is_enabled": facts.get("UnitFileState") == "enabled"}
    return None


def _container(cgroup: str) -> dict[str, Any] | None:
    # On a host that is a container itself, every process has that one's id.
    ours = read_text(Path("/proc/self/cgroup"))
    for kind, identity in (one for one in _CONTAINER.findall(cgroup) if one[1] not in ours):
        tool = "docker" if kind == "docker" else "podman"
        with suppress(ValueError, LookupError):
            facts = json.loads(ask([tool, "inspect", identity])["output"])[0]
            image = json.loads(ask([tool, "image", "inspect", facts["Image"]])["output"])[0]
            host = facts["HostConfig"]
            return {
                "tool": tool,
                "name": facts["Name"].lstrip("/"),
                "image": facts["Config"]["Image"],
                "image_env": image["Config"].get("Env") or [],
                "mounts": [[m["Source"], m["Destination"], m["RW"]] for m in facts["Mounts"]],
                "ports": host.get("PortBindings") or {},
                "cards": [
                    n for one in host.get("DeviceRequests") or () for n in one["DeviceIDs"] or ()
                ],
                "shares_network": host.get("NetworkMode") == "host",
                "is_removed": bool(host.get("AutoRemove")),
            }
        return {"tool": tool}
    return None
