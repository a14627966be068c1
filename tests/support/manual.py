"""Reads the manual's examples, and follows its tutorial as a newcomer would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.controller import BIN, PROJECT, Outcome

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]

_SHIPPED = ("inferfleet", "deploys", "inventories", "templates")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def repository(folder):
    """The project as it is now, committed or not. Returns what pip takes."""
    for name in _SHIPPED:
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "inventory.py"):
        shutil.copy(PROJECT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


def wheel(folder):
    argv = [BIN / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, PROJECT]
    subprocess.run(argv, check=True, capture_output=True)
    return str(next(folder.glob("*.whl")))


class Newcomer:
    """Has an empty folder, a home of their own with this machine's caches, and no inferfleet."""

    def __init__(self, folder, source, hosts):
        self.folder, self.home = folder / "empty", folder / "home"
        self.folder.mkdir()
        (self.home / ".ssh").mkdir(parents=True)
        for name in (".cache", ".config"):
            (Path.home() / name).mkdir(exist_ok=True)
            (self.home / name).symlink_to(Path.home() / name)
        python = Path(os.environ.get("TUTORIAL_PYTHON") or sys.executable).resolve()
        (self.home / "bin").mkdir()
        (self.home / "bin/python3").symlink_to(python)
        unset = ("FLEET", "FORCE_COLOR", "PYTHONPATH", "VIRTUAL_ENV", "XDG_DATA_HOME")
        self.env = {name: value for name, value in os.environ.items() if name not in unset} | {
            "PATH": f"{self.home}/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "SOURCE": source,
            "HOSTS": hosts,
        }

    def follow(self, steps):
        """In one shell, to the first command that fails. Returns each step's output."""
        script = "echo '=== next'\n".join(steps)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            timeout=1500,
            **streams,
        )
        assert done.returncode == 0, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return [Outcome(0, output, "") for output in done.stdout.split("=== next\n")]


def tutorial():
    return blocks(PROJECT / "docs/tutorial.md", "sh")
