import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.controller import Controller, json_lines, unavailable
from tests.support.disks import send


def pytest_itemcollected(item):
    if not item.get_closest_marker("quick"):
        item.add_marker(pytest.mark.process)


class LocalController(Controller):
    """Serves on this machine, under supervisord, from a folder of the test's own."""

    def __init__(self, folder):
        super().__init__(folder, ["@local"])
        self.root = Path(self.env["XDG_DATA_HOME"], "inferfleet")
        self.home = self.root / "services/llm"

    def starts(self, replica=0):
        return json_lines(self.home / f"work/{replica}/starts.log")

    def requests(self, replica=0):
        return json_lines(self.home / f"work/{replica}/requests.log")

    def link(self, name):
        return (self.home / name).readlink().name if (self.home / name).is_symlink() else None

    def processes(self):
        """All that was started from this controller's folder and still runs."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.fsencode(self.root.parent) in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found


@pytest.fixture
def local(tmp_path):
    if sys.platform != "linux":
        unavailable("inferfleet serves on Linux only")
    controller = LocalController(tmp_path)
    yield controller
    send(controller.processes(), signal.SIGKILL)
