"""Starts and stops a service's replicas as systemd units."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host.account import make_private_folder
from inferfleet.agent.host.system import delete, flush, run, write_file
from inferfleet.agent.process import log_filter
from inferfleet.agent.storage.caches import cache_folder, cache_variables
from inferfleet.probe.commands import SYSTEM_PATH
from inferfleet.probe.devices.drop_ins import ENGINES, card_files, drop_in_of, scripts_of
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import UNIT_FOLDER, Layout, ServiceFolder

# Where systemd keeps what probe/devices/confining.py sets.
_PROPERTIES = Path("/run/systemd/system.control")
_EXEC_START = re.compile(r"^ExecStart *= *([-+!:]*)((?:.*\\\n)*.+)", re.MULTILINE)
# When an engine exits, systemd kills the filter at once, and its last words with it. ExecStop comes
# before that, but only after a success: so ExecStart's failure is ignored, and made up for here.
_AWAIT_LAST_WORDS = (
    'ExecStop=/bin/sh -c \'[ -z "$$MAINPID" ] || exit 0; sleep 0.5; '
    'echo "Main process exited, code=$$EXIT_CODE, status=$$EXIT_STATUS"; [ "$$EXIT_STATUS" = 0 ]\''
)
_CACHE_HEADER = "# Written by inferfleet, to keep what the engine compiles.\n[Service]\n"
_CACHE_SHIM = """\
#!/bin/sh
# Written by inferfleet. Runs {engine} with the service's compile cache.
if [ "$1" = run ]; then shift; set -- run {options} "$@"; fi
PATH=${{PATH#{shims}:}} exec {engine} "$@"
"""


def start(service: ServiceFolder) -> None:
    make_private_folder(service.layout, service.layout.home)
    unit = read_text(service.current / "unit.service")
    # Copies, not links: systemd reads its units before every disk is mounted.
    texts = {service.unit_file: unit, _drop_in(service): _through_filter(service, unit)}
    _put_units(texts | _prepare_cards(service) | _prepare_cache(service))
    units = {service.unit(replica) for replica in service.replicas()}
    # A batch must not start at boot, when the service that it paused takes the cards back.
    _enable_only(service, set() if service.manifest().get("batch") else units)
    # The readiness wait reports a failed start, and with the log.
    with suppress(Failure):
        run("systemctl", "start", *units)


def put_card_files(layout: Layout, name: str) -> None:
    """For the next start of a service that is left running."""
    _put_units(_prepare_cards(layout.service(name)))


def stop(service: ServiceFolder) -> None:
    # A pattern matches only the units that systemd has loaded, and may match none.
    run("systemctl", "stop", service.unit("*"))
    run("systemctl", "reset-failed", service.unit("*"))


def start_replica(service: ServiceFolder, replica: int) -> None:
    run("systemctl", "start", "--no-block", service.unit(replica))


def stop_replica(service: ServiceFolder, replica: int) -> None:
    run("systemctl", "stop", service.unit(replica))


def kill_replica(service: ServiceFolder, replica: int) -> None:
    """systemd starts it again. It reports a failure if a worker has died with its parent."""
    run("systemctl", "kill", "--signal=SIGKILL", service.unit(replica), check=False)


def disable(service: ServiceFolder) -> None:
    _enable_only(service, set())


def uninstall(service: ServiceFolder) -> None:
    delete(service.unit_file)
    drop_ins = (_drop_in(service), _cache_drop_in(service), drop_in_of(service))
    for path in (*drop_ins, *_device_policies(service)):
        delete(path)
        with suppress(OSError):
            path.parent.rmdir()
    run("systemctl", "daemon-reload")


def _prepare_cards(service: ServiceFolder) -> dict[Path, str]:
    """Write the scripts, and return what systemd must read."""
    scripts = card_files(service)
    drop_in = scripts.pop(drop_in_of(service))
    for path in set(scripts_of(service).glob("*")) - set(scripts):
        delete(path)
    for path, text in scripts.items():
        write_file(path, text.encode(), mode=0o755)
    # An earlier release's would hold this one to cards that are no longer its own.
    stale = [] if " unit %n" in drop_in else _device_policies(service)
    return {drop_in_of(service): drop_in, **dict.fromkeys(stale, "")}


def _prepare_cache(service: ServiceFolder) -> dict[Path, str]:
    """A container inherits nothing, so there a shim adds the folder and its variables."""
    shims, settings = service.path / "shims", ""
    delete(shims)
    if folder := cache_folder(service):
        words = [f"{name}={value}" for name, value in cache_variables(service).items()]
        if "image" in service.manifest()["runtime"]:
            mount = [] if service.manifest().get("cache") else [f"--volume={folder}:{folder}"]
            options = shlex.join([*mount, *(f"--env={word}" for word in words)])
            for engine in ENGINES:
                text = _CACHE_SHIM.format(options=options, shims=shims, engine=engine)
                write_file(shims / engine, text.encode(), mode=0o755)
            words = [f"PATH={shims}:{scripts_of(service)}:{SYSTEM_PATH}"]
        settings = f"{_CACHE_HEADER}Environment={' '.join(words)}\n"
    return {_cache_drop_in(service): settings}


def _cache_drop_in(service: ServiceFolder) -> Path:
    """Read after that of the cards, whose PATH it replaces."""
    return drop_in_of(service).with_name("inferfleet-compile-cache.conf")


def _device_policies(service: ServiceFolder) -> list[Path]:
    return list(_PROPERTIES.glob(f"{service.unit('*')}.d/50-Device*.conf"))


def _put_units(texts: dict[Path, str]) -> None:
    """An empty text stands for no file."""
    changed = {path: text for path, text in texts.items() if read_text(path) != text}
    for path, text in changed.items():
        if text:
            write_file(path, text.encode())
        else:
            delete(path)
    if changed:
        run("systemctl", "daemon-reload")


def _drop_in(service: ServiceFolder) -> Path:
    return UNIT_FOLDER / f"{service.unit('')}.d" / "inferfleet-masking.conf"


def _through_filter(service: ServiceFolder, unit: str) -> str:
    words, starts = log_filter.install(service), _EXEC_START.findall(unit)
    if not (words and starts):
        return ""
    prefixes, command = starts[-1]
    filtered = f"-{prefixes.replace('-', '')}{shlex.join(words)} {command}"
    return (
        "# Written by inferfleet, to keep the service's secrets out of the journal.\n"
        f"[Service]\nExecStart=\nExecStart={filtered}\n{_AWAIT_LAST_WORDS}\n"
    )


def _enable_only(service: ServiceFolder, units: set[str]) -> None:
    """Each call to systemctl reloads systemd, which an ordinary switch should not wait for."""
    wants = UNIT_FOLDER / "multi-user.target.wants"
    enabled = {link.name for link in wants.glob(service.unit("*"))}
    if enabled - units:
        run("systemctl", "disable", *(enabled - units))
    if units - enabled:
        run("systemctl", "enable", *(units - enabled))
    flush(wants)
