"""The job in stock pyinfra operations. Its settings are given with --data."""

from pathlib import Path

from pyinfra import config, host
from pyinfra.operations import files, server, systemd
from pyinfra.operations.util import any_changed

config.SUDO = True
service, templates = host.data.service, Path(__file__).with_name("templates")
values = {"service": service, "port": host.data.port, "note": host.data.note}

server.user(user=service, system=True, create_home=False, ensure_home=False)
for folder in host.loop(["etc", "work"]):
    files.directory(path=f"/opt/{service}/{folder}", user=service, mode="755")
written = []
for name in host.loop(["launch.sh", "engine.env", "engine.json"]):
    source, path = str(templates / f"{name}.j2"), f"/opt/{service}/etc/{name}"
    written.append(files.template(src=source, dest=path, mode="755", **values))
source, path = str(templates / "unit.service.j2"), f"/etc/systemd/system/{service}.service"
unit = files.template(src=source, dest=path, mode="644", **values)

systemd.daemon_reload(_if=unit.did_change)
server.shell(commands=[f"systemctl try-restart {service}"], _if=any_changed(*written, unit))
systemd.service(service=f"{service}.service", running=True, enabled=True)
server.shell(commands=[host.data.health_wait], _sudo=False)
files.get(src=f"/opt/{service}/work/starts.log", dest=f"fetched/{host.name}", _sudo=False)
