"""Real apt and dnf, on hosts whose kernel and cards are stand-ins."""

import shutil

import pytest

from tests.lab import observe
from tests.support import bare
from tests.support.lab import wait_until
from tests.support.repositories import KERNEL, NEXT_KERNEL, Package
from tests.support.wheels import engine_wheel

pytestmark = pytest.mark.lab

VERSIONS = {
    "gaudi": ("1.22.0-740", "1.23.0-695"),
    "nvidia": ("570.172.08", "595.91.07"),
}
# The engine holds a card, as a real one would, so the module cannot be unloaded beneath it.
ON_A_CARD = [
    "flock",
    "--no-fork",
    "/etc/standin-cards/0",
    "python3",
    "engine.py",
    "--port",
    "{port}",
]


def packages(host, system):
    """The version of each of the driver's packages, and the names of those that are held."""
    if system == "rhel":
        listed = host.run("rpm -qa --queryformat='%{NAME} %{VERSION}-%{RELEASE}\n'")
        held = [line.split(":")[0][:-2] for line in host.run("dnf -q versionlock").splitlines()]
    else:
        listed = host.run("dpkg -l | awk '/^.i/ {print $2, $3}'")
        held = host.run("apt-mark showhold").split()
    versions = dict(map(str.split, listed.splitlines()))
    return {n: v for n, v in versions.items() if "habana" in n or "nvidia" in n}, set(held)


def loaded(host):
    return host.run("cat /sys/module/habanalabs/version /sys/module/nvidia/version", check=False)


def assert_has(host, system, version):
    installed, held = packages(host, system)
    assert len(installed) >= 4
    assert all(one.startswith(version) for one in installed.values()), installed
    assert held == set(installed)
    assert loaded(host).partition("-")[0] == version.partition("-")[0]


@pytest.mark.parametrize("kind", VERSIONS)
@pytest.mark.parametrize("system", ["ubuntu", "rhel"])
def test_a_driver_is_installed_held_upgraded_and_downgraded(machine, kind, system):
    host, controller = machine(kind, system, switches=4 * (kind == "nvidia"))
    old, new = VERSIONS[kind]

    def install(version, status=0, **settings):
        controller.group["accelerator"] |= {"driver": version, **settings}
        controller.write()
        return controller.pyinfra("drivers", "-y", status=status)

    install(old)
    assert_has(host, system, old)
    names = set(packages(host, system)[0])
    assert not any("container" in name or "odm" in name for name in names)
    if kind == "gaudi":
        assert host.run("sysctl -n vm.nr_hugepages") == str(110 * int(host.run("nproc --all")) + 1)
    else:
        assert host.run("systemctl is-active nvidia-fabricmanager") == "active"
    if system == "ubuntu":
        assert list(host.path(f"/usr/lib/modules/{NEXT_KERNEL}").rglob("*.ko"))
    host.run("dnf -y upgrade" if system == "rhel" else "apt-get -y dist-upgrade")
    assert_has(host, system, old)

    before, commands = observe.files(host), observe.ssh_commands(host)
    assert f"{host.address}: driver {loaded(host)}" in install(old).stdout
    assert (observe.files(host), observe.ssh_commands(host)) == (before, commands + 1)

    boot = observe.boot_id(host)
    install(new)
    assert_has(host, system, new)
    assert observe.boot_id(host) == boot

    host.run("touch /run/standin/held")
    refused = install(old, status=1)
    assert "the old module is in use" in refused.output
    assert_has(host, system, new)
    assert observe.boot_id(host) == boot

    install(old, reboot=True)
    assert observe.boot_id(host) != boot
    assert_has(host, system, old)
    assert set(packages(host, system)[0]) == names


@pytest.mark.parametrize("system", ["ubuntu", "rhel"])
def test_a_package_that_is_half_installed_or_no_longer_offered_is_removed(machine, mirror, system):
    host, controller = machine("gaudi", system)

    def install(version):
        controller.group["accelerator"]["driver"] = version
        controller.write()
        controller.pyinfra("drivers", "-y")

    install(VERSIONS["gaudi"][0])
    stray = [Package("habanalabs-qual", VERSIONS["gaudi"][0])]
    if system == "rhel":
        url = f"{mirror.url}/{mirror.dnf('stray-rpm', stray)}"
        host.run(f"dnf -y --nogpgcheck --repofrompath=stray,{url} install habanalabs-qual")
        url = f"{mirror.url}/{mirror.dnf('older', [Package('habanalabs-qual', '1.20.0-1')])}"
        host.path("/etc/yum.repos.d/older.repo").write_text(f"[older]\nbaseurl={url}\n")
    else:
        (deb,) = (mirror.folder / mirror.apt("stray-deb", stray)).rglob("*.deb")
        shutil.copy(deb, host.path("/root/stray.deb"))
        script = "/var/lib/dpkg/info/habanalabs-qual.postinst"
        host.run(f"dpkg --unpack /root/stray.deb && cp /bin/false {script}")

    install(VERSIONS["gaudi"][1])

    assert_has(host, system, VERSIONS["gaudi"][1])
    assert "qual" not in host.run("rpm -qa" if system == "rhel" else "dpkg -l 'habanalabs*'")


def test_serve_takes_a_bare_host_and_swaps_its_driver_only_in_the_rollout(machine):
    host, controller = machine("nvidia", "debian", broken=["570.172.08"])

    def serve(version, *options, status=0, **settings):
        controller.group["accelerator"]["driver"] = version
        controller.write(command=ON_A_CARD, **settings)
        return controller.serve(*options, status=status)

    bare_files = observe.files(host)
    assert "will install driver 580.95.05" in serve("580.95.05", "--dry").output
    assert observe.files(host) == bare_files
    serve("580.95.05")
    assert_has(host, "debian", "580.95.05")
    assert "nvidia-fabricmanager" not in packages(host, "debian")[0]
    assert observe.starts(host)[0]["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    serve("580.95.05")
    pid = observe.unit(host, "MainPID")
    assert len(observe.starts(host)) == 1

    missing = serve("580.1.2", status=1)
    assert (
        "has no nvidia-kernel-open-dkms 580.1.2. It has 570.172.08-1, 580.95.05-1" in missing.output
    )
    controller.group["accelerator"]["driver"] = "595.91.07"
    controller.write(command=ON_A_CARD)
    assert "it is serving" in controller.pyinfra("drivers", "-y", status=1).output
    # The driver is downloaded, and then the run fails at a later step.
    releases = "/opt/inferfleet/services/llm/releases"
    host.run(f"mount -o bind,ro {releases} {releases}")
    (controller.folder / "model/more.bin").write_bytes(b"more")
    serve("595.91.07", status=1)
    assert host.run("ls /var/cache/apt/archives | grep -c 595.91.07") == "4"
    assert observe.unit(host, "MainPID") == pid
    assert_has(host, "debian", "580.95.05")
    host.run(f"umount {releases}")

    host.run("touch /run/standin/held")
    controller.group["accelerator"]["reboot"] = True
    swapped = serve("595.91.07")
    assert "rebooting" in swapped.output
    assert swapped.row(host.address)[3] == "serving"
    assert_has(host, "debian", "595.91.07")
    assert len(observe.starts(host)) == 2
    # The stand-in for nvidia-smi has not made it since the boot.
    assert host.run("ls /dev/nvidia-uvm") == "/dev/nvidia-uvm"

    undone = serve("570.172.08", status=1)
    assert "Bad return status for module build" in undone.output
    assert "it has driver 595.91.07 as before" in undone.output
    assert_has(host, "debian", "595.91.07")
    assert observe.answers(host, controller.port)


def test_an_upgrade_that_fails_its_gate_is_undone_in_waves(machine, hosts):
    _, controller = machine("nvidia", "debian", count=3)
    old, new = "580.95.05", "595.91.07"
    script = (
        f"grep -q {new} /sys/module/nvidia/version && test -e /srv/allergic && fault=--garble; "
        'exec flock --no-fork /etc/standin-cards/0 python3 engine.py --port "$0" $fault'
    )

    def serve(version, status=0):
        controller.group["accelerator"]["driver"] = version
        controller.write(command=["sh", "-c", script, "{port}"])
        return controller.serve(status=status)

    serve(old)
    hosts[1].path("/srv/allergic").touch()

    undone = serve(new, status=1)

    assert f'stopped at gate "output" on {hosts[1].address}' in undone.stderr
    assert f"{hosts[0].address}, {hosts[1].address}: it has driver {old} as before" in undone.stderr
    assert [len(observe.starts(host)) for host in hosts] == [3, 3, 1]
    for host in hosts:
        assert_has(host, "debian", old)
    drifted = controller.inferfleet("status", status=3)
    assert f"the fleet file has driver {new}" in drifted.stdout

    controller.serve("--limit", hosts[0].address)
    assert_has(hosts[0], "debian", new)
    controller.inferfleet("rollback", "-y")
    assert_has(hosts[0], "debian", old)
    serve(old)
    assert [len(observe.starts(host)) for host in hosts] == [5, 3, 1]


def test_a_failure_after_the_swap_puts_back_the_driver_and_every_service(machine):
    host, controller = machine("nvidia", "debian")
    other = controller.service(port=controller.port + 1)

    def serve(version, status=0, **settings):
        controller.group["accelerator"]["driver"] = version
        controller.write_services(llm=controller.service(**settings), other=other)
        return controller.serve(status=status)

    serve("580.95.05")
    engine_wheel(controller.folder, first="import not_on_this_driver")
    undone = serve("595.91.07", status=1, runtime={"wheels": "*.whl"})
    assert "fails its import check" in undone.output
    assert "cannot restore driver" not in undone.output
    assert_has(host, "debian", "580.95.05")
    wait_until(lambda: all(observe.answers(host, controller.port + n) for n in (0, 1)))

    serve(
        "595.91.07", status=1, checks=[{"prompt": "The capital of France is", "contains": "Rome"}]
    )
    assert_has(host, "debian", "580.95.05")
    assert all(observe.answers(host, controller.port + n) for n in (0, 1))


def test_a_repository_that_the_key_has_not_signed_is_refused(machine, mirror):
    host, controller = machine("gaudi", "ubuntu")
    controller.group["accelerator"]["driver"] = "1.22.0-740"
    controller.group["accelerator"]["repository"]["key"] = str(mirror.folder / "stranger.asc")
    controller.write()

    assert "is not signed" in controller.pyinfra("drivers", "-y", status=1).output
    assert packages(host, "ubuntu")[0] == {}


def test_the_sites_own_driver_is_held_without_a_restart_and_the_in_tree_one_replaced(
    machine, mirror
):
    host, controller = machine("gaudi", "ubuntu")
    url = controller.group["accelerator"].pop("repository")["url"]
    in_tree = host.path(f"/usr/lib/modules/{KERNEL}/kernel/drivers/accel/habanalabs.ko")
    in_tree.parent.mkdir(parents=True)
    in_tree.touch()
    host.run(
        f"modprobe habanalabs; echo 'deb [trusted=yes] {url}/ jammy main' >>/etc/apt/sources.list; "
        f"apt-get update; apt-get install -y linux-headers-{KERNEL} habanalabs-dkms=1.22.0-740 "
        "habanalabs-firmware-tools=1.22.0-740 habanalabs-firmware-odm=1.22.0-740"
    )
    controller.write(command=ON_A_CARD)
    assert "the kernel's own habanalabs module" in controller.serve(status=1).output
    host.run("modprobe --remove habanalabs; modprobe habanalabs")
    controller.serve()
    assert packages(host, "ubuntu")[1] == set()

    repository = {"url": url, "key": str(mirror.key)}
    controller.group["accelerator"] |= {"driver": "1.22.0-740", "repository": repository}
    controller.write(command=ON_A_CARD)
    controller.serve()
    assert len(packages(host, "ubuntu")[1]) == 3
    assert len(observe.starts(host)) == 1

    controller.group["accelerator"]["driver"] = "1.23.0-695"
    controller.write(command=ON_A_CARD)
    controller.serve()
    assert_has(host, "ubuntu", "1.23.0-695")
    assert "habanalabs-firmware-odm" in packages(host, "ubuntu")[0]
    assert not host.path("/etc/apt/sources.list.d/inferfleet-habanalabs.list").exists()


def test_cards_that_do_not_load_fail_the_install_whatever_the_packages_say(machine):
    host, controller = machine("nvidia", "debian")
    controller.group["accelerator"]["driver"] = "580"
    controller.write()
    # The survey has seen no Secure Boot, so this is found only by loading.
    bare.change(host, secure_boot=True)

    assert "Key was rejected by service" in controller.pyinfra("drivers", "-y", status=1).output

    bare.change(host, secure_boot=False)
    controller.group["accelerator"]["repository"]["url"] += "/gone"
    controller.write()
    controller.pyinfra("drivers", "-y")
    assert_has(host, "debian", "580.95.05")

    host.run("modprobe --remove nvidia_uvm")
    controller.pyinfra("drivers", "-y")
    assert "nvidia_uvm" in host.run("ls /sys/module")
    bare.change(host, working=0)
    controller.pyinfra("drivers", "-y", status=1)
