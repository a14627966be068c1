"""A site where sudo asks for a password, and all downloads pass a proxy."""

import pytest

from tests.lab import observe
from tests.support import lab
from tests.support.hub import serving_hub
from tests.support.proxy import serving_proxy
from tests.support.ssh import ask_on_terminal

pytestmark = pytest.mark.lab

PASSWORD = "sesame 'it\\s' $HOME"
LOGIN = "site:hush/hush@1"


def make_sudo_ask(host):
    host.path("/root/login").write_text(f"ops:{PASSWORD}\n")
    host.run("chpasswd </root/login && sed -i s/NOPASSWD:// /etc/sudoers.d/*")


def test_the_password_can_be_typed(hosts, spend):
    controller = spend(hosts[:1])
    controller.write()
    make_sudo_ask(hosts[0])

    def typed(password, status):
        line = f"{password}\n".encode()
        return ask_on_terminal(controller, line, status, ["-K"], b"sudo password").output

    assert "There is no terminal" in controller.inferfleet("serve", "-yK", status=1).output
    assert "sudo does not take the password" in typed("wrong", 1)
    assert "install supervisor" in controller.inferfleet("serve", "--dry").output
    as_root = typed(PASSWORD, 0)
    assert "will start and verify" in as_root
    assert "install supervisor" not in as_root


def test_a_bare_host_is_served_and_neither_password_shows(machine):
    host, controller = machine("nvidia", "debian")
    make_sudo_ask(host)
    accelerator = controller.group["accelerator"]
    accelerator["driver"] = "580.95.05"
    accelerator["repository"]["url"] = accelerator["repository"]["url"].replace(
        lab.GATEWAY, "mirror.invalid"
    )
    files = {"model.safetensors": b"weights"}
    with (
        serving_proxy(lab.GATEWAY, LOGIN) as proxy,
        serving_hub("owner/model", files, lab.GATEWAY) as hub,
    ):
        controller.env.update(HF_ENDPOINT=hub.url, HF_HOME=str(controller.folder / "hub"))
        controller.env.update(SUDO="wrong", LOGIN=LOGIN)
        controller.group["ssh"]["sudo_password"] = {"env": "SUDO"}
        controller.group["proxy"] = {"url": proxy.url, "login": {"env": "LOGIN"}}
        controller.write(model=hub.repository)

        assert "sudo does not take the password" in controller.serve(status=1).output
        assert host.run("journalctl --sync; journalctl | grep -c 'authentication failure'") == "1"

        controller.env["SUDO"] = PASSWORD
        watch = "while sleep 0.05; do ps -ww -eo args; done >/run/seen"
        host.run(f"systemd-run --unit=watch sh -c '{watch}'")
        served = controller.serve("-vvv", "--debug")

    assert served.row(host.address)[3] == "serving"
    assert observe.unit(host, "SubState") == "running"
    fetched = {path.rpartition(".")[2] for visitor, path in proxy.visits if visitor == host.address}
    assert {"deb", "safetensors"} <= fetched
    assert not any("proxy" in name.lower() for name in observe.starts(host)[0]["env"])
    shown = host.run("journalctl; cat /run/seen") + served.output
    assert "apt-get" in host.run("cat /run/seen")
    assert ("sesame" in shown, "hush" in shown) == (False, False)
    assert host.run("grep -rlE 'sesame|hush/|hush%' /opt /tmp /var/log /etc", check=False) == ""
