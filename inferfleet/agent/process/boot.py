"""Has a host without root run a script at boot: by the user's own systemd, or else by cron."""

from __future__ import annotations

import getpass
import os
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host.system import delete, make_folder, write_file
from inferfleet.probe.commands import processes
from inferfleet.probe.files import read_text

LINGERING = Path("/var/lib/systemd/linger")
UNIT = "inferfleet.service"
_MARK = b" # Written by inferfleet."


def run_at_boot(script: Path) -> bool:
    """Returns whether either of the two will."""
    # Without lingering, a user's systemd starts only at a login.
    if (LINGERING / getpass.getuser()).exists():
        _put_unit(script)
        _put_cron_line(script, is_wanted=False)
        return True
    return _cron_may_run() and _put_cron_line(script, is_wanted=True)


def not_at_boot(script: Path) -> None:
    _put_cron_line(script, is_wanted=False)
    for path in _unit_paths():
        delete(path)
        with suppress(OSError):
            path.parent.rmdir()


def _unit_paths() -> tuple[Path, Path]:
    """The link that enables it, and the unit. systemctl --user would need a session's bus."""
    folder = Path("~/.config/systemd/user").expanduser()
    return folder / "default.target.wants" / UNIT, folder / UNIT


def _put_unit(script: Path) -> None:
    word = (
        str(script).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    )
    lines = [
        *("# Written by inferfleet.", "[Unit]", "Description=inferfleet: engines and watchdog"),
        *("[Service]", "Type=oneshot", "RemainAfterExit=yes", f'ExecStart=/bin/sh "{word}"'),
        *("[Install]", "WantedBy=default.target", ""),
    ]
    link, unit = _unit_paths()
    write_file(unit, os.fsencode("\n".join(lines)))
    make_folder(link.parent)
    delete(link)
    link.symlink_to(unit)


def _cron_may_run() -> bool:
    """Containers often have crontab and no daemon. /proc may hide other users' processes."""
    try:
        names = {read_text(Path(f"/proc/{pid}/comm")).strip() for pid in processes()}
    except PermissionError:
        return True
    return 1 not in processes() or bool(names & {"cron", "crond"})


def _put_cron_line(script: Path, is_wanted: bool) -> bool:
    """Returns whether the crontab is now as wanted. One that cannot be read is left alone."""
    # To cron, a percent sign ends the command.
    ours = os.fsencode("@reboot sh " + shlex.quote(str(script)).replace("%", "\\%")) + _MARK
    with suppress(OSError):
        listed = _crontab("-l")
        if listed.returncode and b"no crontab" not in listed.stderr:
            return False
        lines = listed.stdout.splitlines()
        if (ours in lines) == is_wanted:
            return True
        wanted = [*lines, ours] if is_wanted else [line for line in lines if line != ours]
        return not _crontab("-", b"".join(line + b"\n" for line in wanted)).returncode
    return False


def _crontab(option: str, text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    env = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(["crontab", option], input=text, capture_output=True, env=env)
