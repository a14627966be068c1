"""The system account that engines run as under systemd."""

from __future__ import annotations

import os
import pwd
import shutil
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host.system import delete, kill, run, wait_for
from inferfleet.probe.commands import processes
from inferfleet.probe.host.system import device_group, device_nodes
from inferfleet.probe.layout import ACCOUNT, Layout

_SCRATCH = ("/dev/shm", "/tmp", "/var/tmp")


def engine_owner(layout: Layout) -> str | None:
    """The account that must own what the engine uses, made if need be; None when that is us."""
    if layout.supervisor != "systemd":
        return None
    if _entry() is None:
        options = ["--system", "--user-group", "--no-create-home", "--shell=/usr/sbin/nologin"]
        run("useradd", *options, f"--home-dir={layout.home}", ACCOUNT)
    return ACCOUNT


def join_device_groups(layout: Layout) -> None:
    """Distributions give the cards' devices to a group, such as render."""
    groups = sorted({str(group) for group in map(device_group, device_nodes()) if group})
    if groups and engine_owner(layout):
        run("usermod", "--append", f"--groups={','.join(groups)}", ACCOUNT)


def make_private_folder(layout: Layout, folder: Path) -> None:
    """A folder for the engine alone to read and write."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    give_to_engine(layout, folder)


def give_to_engine(layout: Layout, path: Path) -> None:
    if owner := engine_owner(layout):
        shutil.chown(path, owner, pwd.getpwnam(owner).pw_gid)


def copy_for_engine(layout: Layout, folder: Path, copy: Path) -> None:
    """A copy that the engine owns, and can write to."""
    shutil.copytree(folder, copy)
    for path in sorted([copy, *copy.rglob("*")], reverse=True):
        path.chmod(path.stat().st_mode | 0o200)
        give_to_engine(layout, path)


def hide_from_others(layout: Layout, folder: Path) -> None:
    """Let the engine read `folder`, but not change it, and keep other users out."""
    folder.chmod(0o750)
    if owner := engine_owner(layout):
        shutil.chown(folder, group=pwd.getpwnam(owner).pw_gid)


def remove_account(layout: Layout) -> None:
    entry = _entry()
    # An account of this name with another home is the site's own.
    if layout.supervisor != "systemd" or entry is None or entry.pw_dir != str(layout.home):
        return
    kill(_processes_of(entry.pw_uid))
    wait_for(lambda: not _processes_of(entry.pw_uid), 10)
    # An engine that was killed leaves shared memory, which the next owner of this uid would get.
    for path in (path for folder in _SCRATCH for path in Path(folder).glob("*")):
        with suppress(FileNotFoundError):
            if path.lstat().st_uid == entry.pw_uid:
                delete(path)
    run("userdel", ACCOUNT)


def _entry() -> pwd.struct_passwd | None:
    with suppress(KeyError):
        return pwd.getpwnam(ACCOUNT)
    return None


def _processes_of(uid: int) -> list[int]:
    """Leaves out containers, where the same number is some other user."""
    owned = []
    for pid in processes():
        with suppress(OSError):
            beside_us = os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
            if beside_us and os.stat(f"/proc/{pid}").st_uid == uid:
                owned.append(pid)
    return owned
