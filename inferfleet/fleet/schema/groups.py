"""A group of hosts: how they are reached, and their cards."""

import ipaddress
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, model_validator

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.cards import CardList
from inferfleet.fleet.schema.hosts import MAX_FLEET_HOSTS, expand_hosts
from inferfleet.fleet.schema.sources import FileSetting, Url

DriverVersion = Annotated[
    str, values.matching(r"v?\d[\w.+~-]{0,63}", "Write a version, such as 1.22.0-740 or 580.95.05.")
]
Price = Annotated[float, Field(gt=0, le=1e9)]


class Ssh(values.Section):
    user: values.Text | None = None
    """Root, or a user with sudo. By default, as in [ssh_config](ssh.md)."""
    port: values.Port | None = None
    """The SSH port. By default, as in ssh_config."""
    key: values.LocalPath | None = None
    """The private key's file. By default, as in ssh_config, or a key from the SSH agent."""
    known_hosts: values.LocalPath | None = None
    """The file of host keys. By default, the file that `ssh` uses."""
    sudo_password: values.Secret | None = None
    """A [secret](#secrets): the password for hosts where [sudo](hosts.md#sudo) requires it."""


def _proxy_url(text: str) -> str:
    if "@" in text:
        raise ValueError("keep the password out of this file. Write login: {env: NAME} beside url.")
    if not (match := re.fullmatch(r"(?i)(https?://)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", text)):
        raise ValueError(f'"{text}" is not an HTTP proxy, such as http://proxy:3128.')
    return f"{(match[1] or 'http://').lower()}{match[2]}{match[3] or ''}"


class Proxy(values.Section):
    url: Annotated[str, AfterValidator(_proxy_url)]
    """The proxy's URL, such as `http://proxy:3128`. Short form: `proxy: URL`."""
    login: values.Secret | None = None
    """A [secret](#secrets) that holds `USER:PASSWORD`."""
    bypass: Annotated[list[values.Text], values.Many] = []
    """Host names, domains and addresses to reach without the proxy."""


class Repository(values.Section):
    url: Url
    """The mirror's URL. Short form: `repository: URL`."""
    key: FileSetting | None = None
    """The path or URL of the signing key. By default, where the vendor keeps it."""


class Accelerator(values.Section):
    kind: values.Choice = "cpu"
    """`gaudi`, `nvidia` or `cpu` (without `count` or `driver`). Short form: `accelerator: KIND`."""
    model: values.Choice | None = None
    """The GPU model, such as `gaudi2` or `h100`, which tells `validate` the GPU's memory. By
    default, detected on the host."""
    count: values.Count | None = None
    """How many [GPUs](gpus.md) to use. A host with fewer is refused. By default, all."""
    driver: DriverVersion | None = None
    """The [driver](drivers.md) version to install and hold. Without this key, the host's driver is
    checked but not changed."""
    repository: Annotated[Repository, values.short_for("url")] | None = None
    """A [mirror](drivers.md#mirrors) of the vendor's packages. Requires `driver`."""
    reboot: bool = False
    """Allows a reboot of a host whose driver cannot be changed otherwise."""

    @model_validator(mode="after")
    def _manages_a_driver(self) -> Self:
        if self.repository and not self.driver:
            raise SettingError("no driver is to be installed from it. Add driver.", "repository")
        return self


def _reason(text: str) -> str:
    if text.lower() in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError("this is no switch. Give the reason, or remove the key.")
    return text


def _hosts(patterns: list[str], info: ValidationInfo) -> list[str]:
    """Counted as the groups are read, so that a file of huge ranges is refused at once."""
    tally = {} if info.context is None else info.context
    before = tally.get("hosts", 0)
    hosts = expand_hosts(patterns) if before <= MAX_FLEET_HOSTS else []
    tally["hosts"] = before + len(hosts)
    if tally["hosts"] > MAX_FLEET_HOSTS:
        raise ValueError(f"a fleet may hold {MAX_FLEET_HOSTS:,} hosts at most. Split the file.")
    return hosts


def _network(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text if "/" in text else "", strict=False))
    except ValueError:
        raise ValueError(f'"{text[:60]}" is not an IPv4 network such as 10.0.0.0/24.') from None


class Override(values.Section):
    skip_cards: CardList = []
    """[GPUs](gpus.md#which-gpus-a-replica-gets) that no service may use, such as `[7]`."""
    ssh: Ssh = Ssh()
    """Keys that replace those of the group's `ssh`."""
    env: dict[values.Variable, values.EnvValue] = {}
    """Variables that are laid over the `env` of every service on this host."""
    out: Annotated[values.Text, AfterValidator(_reason)] | None = None
    """Why the host is [out of service](../tasks/maintain-a-host.md). Commands do not connect to
    it, unless `--limit` gives its name."""
    cost_per_hour: Price | None = None
    """Replaces the group's `cost_per_hour`."""


_NO_OVERRIDE = Override.model_construct()


class Inventory(values.Section):
    file: values.LocalPath
    """The inventory's path. Short form: `inventory: PATH`."""
    group: values.Text = "all"
    """The inventory's group whose hosts are taken, with those of its children."""


InventorySetting = Annotated[Inventory, values.short_for("file")]
_Hosts = Annotated[list[values.Text], Field(min_length=1), values.Many, AfterValidator(_hosts)]


class Group(values.Section):
    hosts: _Hosts = []
    """Names, addresses, ssh_config aliases, ranges such as `"node[01-04]"`, or `"@local"`. A host
    belongs to one group. Required, unless there is an `inventory`."""
    inventory: InventorySetting | None = None
    """An [Ansible inventory](ssh.md#ansible-inventories) that gives the hosts and their logins, in
    place of `hosts`."""
    ssh: Ssh = Ssh()
    """How to log in to the hosts."""
    accelerator: Annotated[Accelerator, values.short_for("kind")] = Accelerator()
    """The hosts' GPUs."""
    network: Annotated[str, AfterValidator(_network)] | None = None
    """The subnet, such as `10.0.0.0/24`, in which [the hosts of a
    replica](several-hosts.md#the-network) talk. By default, that of the names that SSH uses."""
    proxy: Annotated[Proxy, values.short_for("url")] | None = None
    """The [HTTP proxy](hosts.md#a-proxy-for-downloads) through which the hosts download."""
    cost_per_hour: Price | None = None
    """What one host costs for an hour, as a number in any currency. Results then give [the cost of
    a million tokens](results.md#cost)."""
    overrides: dict[values.Text, Override] = {}
    """Settings for single hosts, by the host's name."""

    # By host, what an inventory adds to `ssh`.
    _logins: dict[str, Ssh] = PrivateAttr(default_factory=dict)

    def add_login(self, host: str, login: Ssh) -> None:
        self._logins[host] = login

    def override(self, host: str) -> Override:
        return self.overrides.get(host, _NO_OVERRIDE)

    def price_of(self, host: str) -> float | None:
        return self.override(host).cost_per_hour or self.cost_per_hour

    def for_host(self, host: str) -> Self:
        """With that host's own `ssh`."""
        if host not in self.overrides and host not in self._logins:
            return self
        layers = filter(None, [self._logins.get(host), self.ssh, self.override(host).ssh])
        keys = {key: getattr(layer, key) for layer in layers for key in layer.model_fields_set}
        return self.model_copy(update={"ssh": self.ssh.model_copy(update=keys)})

    @model_validator(mode="after")
    def _has_hosts(self) -> Self:
        if not self.hosts:
            raise SettingError("this key is required. Add it, or an inventory.", "hosts")
        return self

    @model_validator(mode="after")
    def _overrides_its_hosts(self) -> Self:
        for host, override in self.overrides.items():
            if host not in self.hosts:
                message = f"{host} is not in this group. {suggest(host, self.hosts[:50])}"
                raise SettingError(message, "overrides", host)
            if override.skip_cards and self.accelerator.kind == "cpu":
                message = "the group has no cards. Set its accelerator, or remove this key."
                raise SettingError(message, "overrides", host, "skip_cards")
        return self
