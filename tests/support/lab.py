"""Real hosts on this machine: Debian with systemd as PID 1, sshd and sudo, and no internet.

Run as a program, this builds the lab, prints "up", and takes it down when its standard input
closes. So the lab goes when the tests do, even if they are killed. A number on its input renews
that host. Each of pytest's workers has a lab of its own. With the argument "image", this only
builds the hosts' image.
"""

import fcntl
import glob
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

HOME = Path("/var/tmp/inferfleet-lab")
KEY = HOME / "key"
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
NAME = f"iflab{WORKER}-"
NETWORK = f"10.213.{77 + WORKER}"
# This machine, as the hosts reach it.
GATEWAY = f"{NETWORK}.1"
HOSTS = 5
# The hosts cannot download anything, so whatever a test runs on them is listed here.
PACKAGES = (
    "cron,curl,dbus,dnf,dnf-plugins-core,docker.io,haproxy,keepalived,nftables,openssh-server,"
    "podman,procps,python3,rpm,runc,sudo,systemd,systemd-sysv"
)
# A benchmark may need more, and then gets an image of its own.
PACKAGES = ",".join(filter(None, [PACKAGES, os.environ.get("LAB_PACKAGES")]))
SETTINGS = {
    "etc/machine-id": "",
    # So that sshd logs each command, for tests to count.
    "etc/ssh/sshd_config.d/lab.conf": "LogLevel VERBOSE\n",
    # A host's disk is an overlay already, and its network settings are read-only.
    "etc/containers/storage.conf": (
        '[storage]\ndriver="vfs"\nrunroot="/run/containers/storage"\n'
        'graphroot="/var/lib/containers/storage"\n'
    ),
    "etc/docker/daemon.json": (
        '{"storage-driver": "vfs", "bridge": "none", "iptables": false, "ip-forward": false}'
    ),
    "etc/dnf/vars/releasever": "9",
    "etc/apt/sources.list": "",
}
USERS = {"ops": "ALL=(ALL) NOPASSWD: ALL", "guest": None}
# They would work in the background, and change files that tests watch.
MASKED = (
    "apt-daily-upgrade.timer apt-daily.timer podman-auto-update.service podman-auto-update.timer "
    "podman-restart.service podman.service podman.socket"
)
# systemd runs every generator at each reload, and dnf imports every plugin at each start.
UNUSED = ("lib/systemd/system-generators/*", "usr/lib/python3/dist-packages/dnf-plugins/[!v]*.py")
DISABLED = ("containerd", "cron", "docker", "docker.socket", "haproxy")
TOOLS = ("ip", "mmdebstrap", "ssh", "ssh-keygen", "systemd-nspawn")
REBOOT_STATUS = 133

_CGROUPS = Path("/sys/fs/cgroup")
_keepers = []


def obstacle():
    """Why the lab cannot run here, if it cannot."""
    if sys.platform != "linux":
        return "the lab needs Linux"
    if os.geteuid() != 0:
        return "the lab needs root"
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"the lab needs {', '.join(missing)}; .ci/run names the Debian packages"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "the lab needs to make namespaces, which this container may not"
    return None


def run(*argv, check=True):
    done = subprocess.run([*map(str, argv)], stdin=subprocess.DEVNULL, capture_output=True)
    if check and done.returncode:
        raise RuntimeError(f"{argv} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout.decode(errors="replace")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {condition}")
        time.sleep(0.05)
    return value


@dataclass(frozen=True)
class LabHost:
    number: int

    @property
    def name(self):
        return f"{NAME}{self.number}"

    @property
    def address(self):
        return f"{NETWORK}.{10 + self.number}"

    @property
    def disk(self):
        return HOME / "hosts" / self.name

    @property
    def cgroups(self):
        hybrid = (_CGROUPS / "unified").is_dir()
        trees = [_CGROUPS / "systemd", _CGROUPS / "unified"] if hybrid else [_CGROUPS]
        return [tree / self.name for tree in trees]

    def path(self, path):
        """One of the host's files, as this machine sees it."""
        return self.disk / "root" / path.lstrip("/")

    def run(self, command, check=True):
        """Run a shell command as root."""
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "ConnectTimeout=2"]
        # The default key exchange takes a tenth of a second.
        options += ["KexAlgorithms=ecdh-sha2-nistp256", "HostKeyAlgorithms=ecdsa-sha2-nistp256"]
        ssh = ["ssh", "-F", "none", "-i", KEY, *(f"-o{option}" for option in options)]
        return run(*ssh, f"root@{self.address}", command, check=check).strip()

    def reboot(self):
        boot = "cat /proc/sys/kernel/random/boot_id"
        before = self.run(boot)
        self.run("systemctl reboot", check=False)
        wait_until(lambda: self.run(boot, check=False) not in ("", before))

    def crash(self):
        """Reboot at once, stopping no unit. It does not wait until the host is back."""
        os.kill(self._pids("init.scope")[0], signal.SIGRTMIN + 15)

    def processes(self):
        """Its init comes first."""
        units = ("init.scope", "*.scope", "*.service")
        return [*dict.fromkeys(pid for unit in units for pid in self._pids(unit))]

    def cut_link(self, seconds):
        """Nothing passes for so long, and the logins of ops do not survive."""
        run("ip", "link", "set", self.name, "down")
        for pid in self._pids("*"):
            with suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"sshd: ops"):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(seconds)
        run("ip", "link", "set", self.name, "up")

    @contextmanager
    def cut_off(self):
        """It falls silent: its link stays up, so it is told nothing."""
        run("ip", "link", "set", self.name, "nomaster")
        try:
            yield
        finally:
            run("ip", "link", "set", self.name, "master", NAME)

    def await_boot(self):
        state = "systemctl is-system-running"
        wait_until(lambda: self.run(state, check=False) in ("running", "degraded"))

    def _pids(self, cgroup):
        pids = []
        # Path.rglob fails when a cgroup goes while it looks, as in a reboot.
        for path in glob.glob(f"{self.cgroups[-1]}/**/{cgroup}/cgroup.procs", recursive=True):
            with suppress(OSError):
                pids += map(int, Path(path).read_text().split())
        return pids

    @contextmanager
    def without_sshd(self):
        """It refuses new logins, and goes on serving."""
        flag = self.path("/etc/ssh/sshd_not_to_be_run")
        flag.touch()
        wait = f"while [ -e /etc/ssh/{flag.name} ]; do sleep 0.1; done"
        self.run(f"systemd-run sh -c 'systemctl stop ssh; {wait}; systemctl start ssh'")
        try:
            wait_until(lambda: not self.listens())
            yield
        finally:
            flag.unlink()
            wait_until(self.listens)

    def renew(self):
        """Put a bare host in its place."""
        keeper = _keepers[-1]
        keeper.stdin.write(b"%d\n" % self.number)
        keeper.stdin.flush()
        assert keeper.stdout.readline() == b"up\n"

    def create(self, image):
        upper, work, root = (self.disk / part for part in ("upper", "work", "root"))
        for folder in (upper, work, root):
            folder.mkdir(parents=True)
        layers = f"lowerdir={image},upperdir={upper},workdir={work}"
        run("mount", "-t", "overlay", "overlay", "-o", layers, root)
        self.path("/etc/hostname").write_text(self.name)
        self.path("/etc/hosts").write_text(f"127.0.0.1 localhost {self.name}\n")
        for home in ("/root", *(f"/home/{user}" for user in USERS)):
            self.path(f"{home}/.ssh").mkdir(exist_ok=True)
            shutil.copy(f"{KEY}.pub", self.path(f"{home}/.ssh/authorized_keys"))
        self.connect()

    def connect(self):
        run("ip", "netns", "add", self.name)
        peer = ["peer", "name", "eth0", "address", _mac(self.number), "netns", self.name]
        run("ip", "link", "add", self.name, "master", NAME, "up", "type", "veth", *peer)
        run("ip", "-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            run("ip", "-n", self.name, "link", "set", device, "up")

    def keep_running(self):
        join = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self.cgroups)
        boot = (
            # cgroup v2 alone, whatever this machine has: the hosts get no hold of its controllers.
            "export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1; "
            f"exec systemd-nspawn --boot --directory={self.disk}/root --machine={self.name} "
            "--register=no --keep-unit --console=passive --resolv-conf=off "
            # For nftables, in the host's own network namespace.
            "--capability=CAP_NET_ADMIN "
            # For containers.
            "--system-call-filter='@keyring bpf' "
            f"--network-namespace-path=/run/netns/{self.name}"
        )
        status = REBOOT_STATUS
        while status == REBOOT_STATUS:
            self._clear_cgroups()
            for cgroup in self.cgroups:
                cgroup.mkdir()
            with (self.disk / "console.log").open("a") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                status = subprocess.call(["sh", "-c", join + boot], **streams)

    def listens(self):
        with suppress(OSError), socket.create_connection((self.address, 22), timeout=1):
            return True
        return False

    def destroy(self):
        self._clear_cgroups()
        run("ip", "link", "delete", self.name, check=False)
        run("ip", "netns", "delete", self.name, check=False)
        run("umount", "--lazy", self.disk / "root", check=False)
        run("rm", "-rf", "--one-file-system", self.disk)
        # What nspawn would have tidied, had it not been killed.
        shutil.rmtree(f"/run/systemd/nspawn/propagate/{self.name}", ignore_errors=True)

    def _clear_cgroups(self):
        def gone():
            for cgroup in self.cgroups:
                for folder, _, _ in os.walk(cgroup, topdown=False):
                    with suppress(OSError):
                        for pid in Path(folder, "cgroup.procs").read_text().split():
                            os.kill(int(pid), signal.SIGKILL)
                        os.rmdir(folder)
            return not any(cgroup.exists() for cgroup in self.cgroups)

        wait_until(gone)


def _mac(number):
    """Fixed, so that no neighbour's cache is wrong about a renewed host."""
    return f"02:00:00:00:{WORKER:02x}:{number:02x}"


def bytes_sent():
    """By this machine's own end of the bridge, which traffic between hosts does not pass."""
    return int(Path(f"/sys/class/net/{NAME}/statistics/tx_bytes").read_text())


def hosts(count=HOSTS):
    return [LabHost(number) for number in range(1, count + 1)]


@contextmanager
def running(count=HOSTS):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    argv = [sys.executable, "-P", __file__, str(count)]
    with subprocess.Popen(argv, start_new_session=True, **pipes) as keeper:
        assert keeper.stdout.readline() == b"up\n", "the lab did not start: see its error output"
        _keepers.append(keeper)
        yield hosts(count)
        _keepers.pop()


@contextmanager
def island():
    """Yields the start of a command line that reaches the lab's hosts, and nothing else."""
    place = LabHost(200)
    place.destroy()
    place.connect()
    try:
        yield ["ip", "netns", "exec", place.name]
    finally:
        place.destroy()


@contextmanager
def locked(name):
    with (HOME / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def base_image():
    """Built once, and named by what goes into it."""
    parts = (PACKAGES, USERS, SETTINGS, MASKED, UNUSED)
    recipe = hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
    image, draft = HOME / f"image-{recipe}", HOME / "image.part"
    if not image.exists():
        run("rm", "-rf", "--one-file-system", draft)
        options = ["--variant=minbase", f"--include={PACKAGES}", "--dpkgopt=force-unsafe-io"]
        run("mmdebstrap", *options, "bookworm", draft)
        # The hosts' own dpkg flushes its files as usual.
        (draft / "etc/dpkg/dpkg.cfg.d/99mmdebstrap").unlink()
        for user, rights in USERS.items():
            run("chroot", draft, "useradd", "--create-home", "-s", "/bin/bash", "-p", "*", user)
            if rights:
                (draft / "etc/sudoers.d" / user).write_text(f"{user} {rights}\n")
        for name, text in SETTINGS.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text)
        run("chroot", draft, "systemctl", "disable", *DISABLED)
        run("chroot", draft, "systemctl", "mask", *MASKED.split())
        for path in [path for pattern in UNUSED for path in draft.glob(pattern)]:
            path.unlink()
        draft.rename(image)
    return image


def up(count):
    with locked("image"):
        image = base_image()
        if not KEY.exists():
            run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", KEY)
    # It outlives the lab, so that a packet for a host that has gone cannot leave this machine.
    run("ip", "route", "replace", "unreachable", f"{NETWORK}.0/24", "metric", "9999")
    run("ip", "link", "add", NAME, "address", _mac(0), "up", "type", "bridge")
    run("ip", "address", "add", f"{GATEWAY}/24", "dev", NAME)
    boot(hosts(count), image)
    return image


def boot(some, image):
    for host in some:
        host.create(image)
        threading.Thread(target=host.keep_running, daemon=True).start()
    for host in some:
        wait_until(host.listens)
        # Until the boot ends, only root may log in.
        host.run("systemctl is-system-running --wait", check=False)


def down():
    for disk in list((HOME / "hosts").glob(f"{NAME}*")):
        LabHost(int(disk.name.removeprefix(NAME))).destroy()
    run("ip", "link", "delete", NAME, check=False)


def main():
    os.umask(0o022)
    HOME.mkdir(exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if sys.argv[1] == "image":
        with locked("image"):
            base_image()
        return
    with locked(NAME):
        try:
            down()
            image = up(int(sys.argv[1]))
            print("up", flush=True)
            for number in map(int, sys.stdin):
                LabHost(number).destroy()
                boot([LabHost(number)], image)
                print("up", flush=True)
        finally:
            down()


if __name__ == "__main__":
    main()
