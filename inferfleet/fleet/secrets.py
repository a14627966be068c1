"""Reads the values of secrets, on the controller."""

import os
import re

from inferfleet.errors import SettingError
from inferfleet.fleet.spec import Service
from inferfleet.fleet.values import Secret

MAX_BYTES = 64 * 1024


def read_secrets(service: Service, key_variable: str) -> dict[str, str]:
    """The service's secret variables, with its API key as `key_variable`."""
    values = {
        name: _read(secret, "env", name)
        for name, secret in service.env.items()
        if isinstance(secret, Secret)
    }
    if service.api_key:
        values[key_variable] = key = _read(service.api_key, "api_key").strip()
        # It travels in an HTTP header, and engines read a comma as a list of keys.
        if not re.fullmatch(r"[!-~]+", key) or "," in key:
            raise SettingError("a key must be ASCII, without spaces or commas.", "api_key")
    return values


def _read(secret: Secret, *keys: str) -> str:
    if secret.file:
        try:
            with secret.file.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SettingError(f"cannot read {secret.file}: {error.strerror}.", *keys) from None
        value = raw.decode("utf-8-sig", errors="replace").rstrip("\r\n")
    elif raw := os.fsencode(os.environ.get(secret.env or "", "")):
        value = raw.decode(errors="replace")
    else:
        raise SettingError(f"the variable {secret.env} is not set, or is empty. Export it.", *keys)
    if not value or len(raw) > MAX_BYTES or "\0" in value or "\ufffd" in value:
        source = secret.file or secret.env
        raise SettingError(f"{source} must hold 1 byte to 64 KiB of UTF-8 text.", *keys)
    return value
