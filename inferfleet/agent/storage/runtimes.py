"""Builds a virtual environment with uv, from wheels that are in the store, and tries it."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferfleet.agent.host.account import engine_owner
from inferfleet.agent.host.proxy import WITHOUT_PROXY
from inferfleet.agent.host.system import delete, run, write_file, write_json
from inferfleet.agent.rpc.wire import report
from inferfleet.agent.storage.images import engine_of
from inferfleet.agent.storage.store import list_entries, put_in_place, require_room
from inferfleet.probe.commands import ask, ask_as_engine, full_path
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import draft_of
from inferfleet.probe.host.toolchain import base_python
from inferfleet.probe.layout import CONTAINER_SCRIPT, MARKER, Layout, image_tag
from inferfleet.probe.service.damage import checked_entries, item_damage

TRIAL_SECONDS = 600
SHOWN_LINES = 12

_DESCRIBE = "import site, sys; print('%d.%d' % sys.version_info[:2], sys.executable, "
_DESCRIBE += "*site.getsitepackages(), sep='\\n')"
_COMPILE = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0)"


def build_runtime(
    layout: Layout,
    item: str,
    service: str,
    uv: str,
    python: str,
    rounds: list[list[str]],
    base: str | None,
    image: str | None,
) -> None:
    """Install each round's wheels in turn, for the Python of `image`, of `base` or of the host."""
    folder, wheels = layout.stored("runtimes", item), layout.stored("packages", item)
    if folder.exists() and not item_damage(folder):
        return
    draft, tool = draft_of(folder), layout.stored("tools", uv) / "uv"
    delete(draft)
    write_json(draft / MARKER, {"service": service})
    require_room(folder, sum(_unpacked_size(str(wheels / name)) for r in rounds for name in r))

    def call(*argv: str) -> str:
        inside = _container(layout, image, argv[0], [tool.parent, wheels, draft]) if image else None
        env = {name: value for name, value in WITHOUT_PROXY.items() if not name.startswith("UV_")}
        return run(*(inside or argv[:1]), *argv[1:], env=env)

    own = str(layout.stored("runtimes", base) / "bin/python3") if base else base_python()
    found, program, *sites = call("python3" if image else own, "-c", _DESCRIBE).splitlines()
    if found != python:
        raise Failure(f'its Python is {found}, not {python}. Set runtime.python: "{found}".')
    call_uv = partial(call, str(tool), "--quiet", "--offline", "--no-config", "--no-cache")
    try:
        call_uv("venv", "--relocatable", "--allow-existing", f"--python={program}", str(draft))
        install = ["pip", "install", f"--python={draft}", "--no-index", "--no-deps"]
        for done, names in enumerate(filter(None, rounds)):
            report("installing", done, len(rounds))
            call_uv(*install, "--link-mode=copy", *(str(wheels / name) for name in names))
        # The engine's account could not write bytecode, and would compile at every start.
        report("compiling")
        site = draft / f"lib/python{python}/site-packages"
        call(program, "-I", "-S", "-c", _COMPILE, str(site))
        if image:
            # Unlike system-site-packages, this also finds an image's own virtual environment.
            lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in sites)
            write_file(site / "zz-image.pth", lines.encode())
        # uv leaves this for all to write.
        delete(draft / ".lock")
        report("hashing")
        entries = [entry for entry in list_entries(draft) if entry["name"] != MARKER]
        listed = checked_entries({"entries": entries})
        write_json(draft / MARKER, {"service": service, "entries": listed})
    except BaseException:
        delete(draft)
        raise
    put_in_place(draft, folder)


def try_runtime(layout: Layout, name: str, release: str, script: str) -> str:
    """Run `script` as the engine would be run, and return what it prints."""
    engine_owner(layout)
    service = layout.service(name)
    staged = service.staged(release)
    container = (staged if staged.exists() else service.release(release)) / CONTAINER_SCRIPT
    options: dict[str, Any] = {"patience": TRIAL_SECONDS, "text": script}
    if container.exists():
        env = {**WITHOUT_PROXY, "PATH": full_path()}
        reply = ask([str(container), "run", "/bin/sh", "-s"], env=env, **options)
    else:
        reply = ask_as_engine(layout, ["sh", "-s"], None, {}, **options)
    if reply["status"] != 0:
        lines = reply["output"].strip().splitlines()[-SHOWN_LINES:]
        said = "\n".join(f"  | {line}" for line in lines if not line.startswith("Traceback"))
        raise Failure(f"it fails its import check.\n{said}\nFix its packages, wheels or image.")
    return str(reply["output"])


def _unpacked_size(wheel: str) -> int:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        raise Failure(f"{os.path.basename(wheel)} is not a zip archive. Build it again.") from None


def _container(layout: Layout, image: str, program: str, folders: Sequence[object]) -> list[str]:
    return [
        *(engine_of(layout), "run", "--rm", "--pull=never", "--network=none", "--user=0"),
        *("--pids-limit=-1", "--security-opt=label=disable", "--ulimit=nofile=4096"),
        *("--ulimit=nproc=4096", *(f"--volume={folder}:{folder}" for folder in folders)),
        *(f"--entrypoint={program}", image_tag(image)),
    ]
