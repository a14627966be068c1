"""What a group's hosts are given beside the login: sudo's password, and the way to the internet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.groups import Group, Proxy
from inferfleet.fleet.schema.values import Secret
from inferfleet.fleet.secrets import read_secret


@dataclass(frozen=True)
class Access:
    sudo_password: str | None = field(default=None, repr=False)
    # The variables by which programs find the proxy. They may hold its password.
    proxy: Mapping[str, str] = field(default_factory=dict, repr=False)


def read_access(group: Group) -> Access:
    secret = group.ssh.sudo_password
    password = _line(secret, "ssh", "sudo_password") if secret else None
    return Access(password, _variables(group.proxy) if group.proxy else {})


def _variables(proxy: Proxy) -> dict[str, str]:
    url = proxy.url
    if proxy.login:
        user, colon, password = _line(proxy.login, "proxy", "login").partition(":")
        if not colon:
            raise SettingError("the secret must hold USER:PASSWORD.", "proxy", "login")
        url = url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@")
    bypass = ",".join(["localhost", "127.0.0.1", *proxy.bypass])
    return {"http_proxy": url, "https_proxy": url, "no_proxy": bypass}


def _line(secret: Secret, *keys: str) -> str:
    if "\n" in (value := read_secret(secret, *keys)):
        raise SettingError("the secret must be one line.", *keys)
    return value
