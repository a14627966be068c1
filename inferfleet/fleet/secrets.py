"""Reads the values of secrets, on the controller."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from inferfleet.errors import SettingError
from inferfleet.fleet.parsing.text import encoding_of
from inferfleet.fleet.schema.gateway import SharedGateway, Tls
from inferfleet.fleet.schema.service import Service
from inferfleet.fleet.schema.values import Secret

MAX_BYTES = 64 * 1024


def read_secrets(service: Service, key_variable: str) -> dict[str, str]:
    """The service's secret variables, with its API key as `key_variable`."""
    values = read_secret_variables(service.env)
    if service.api_key:
        values[key_variable] = read_key(service.api_key, "api_key")
    return values


def read_key(secret: Secret, *keys: str) -> str:
    key = read_secret(secret, *keys).strip()
    # It travels in an HTTP header, and engines read a comma as a list of keys.
    if not re.fullmatch(r"[!-~]+", key) or "," in key:
        raise SettingError("a key must be ASCII, without spaces or commas.", *keys)
    return key


def read_team_keys(gateway: SharedGateway) -> dict[str, list[str]]:
    teams: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for name, team in gateway.keys.items():
        teams[name] = [read_key(secret, "keys", name, "key") for secret in team.key]
        for key in teams[name]:
            if owners.setdefault(key, name) != name:
                message = f'"{owners[key]}" has the same key. Give each team its own.'
                raise SettingError(message, "keys", name, "key")
    return teams


def read_secret_variables(env: Mapping[str, object]) -> dict[str, str]:
    secrets = ((name, value) for name, value in env.items() if isinstance(value, Secret))
    return {name: read_secret(secret, "env", name) for name, secret in secrets}


def read_tls(tls: Tls, at: tuple[str, ...] = ("gateway",)) -> str:
    """The certificates and their key, as the one PEM text that HAProxy takes."""
    # Imported here so that a run without TLS does not pay for X.509.
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    at_cert, at_key = (*at, "tls", "certificate"), (*at, "tls", "key")
    text = read_secret(Secret(file=tls.certificate), *at_cert)
    try:
        chain = x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise SettingError(
            f"{tls.certificate} holds no certificate in PEM form.", *at_cert
        ) from None
    key_text = read_secret(tls.key, *at_key) if tls.key else text
    try:
        key = serialization.load_pem_private_key(key_text.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SettingError("name a private key in PEM form, with no password.", *at_key) from None
    if key.public_key() != chain[0].public_key():
        raise SettingError("it is not the key of the first certificate. Name that one.", *at_key)
    if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
        raise SettingError(f"it expired on {end:%Y-%m-%d}. Renew it.", *at_cert)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    return b"".join([*(one.public_bytes(pem) for one in chain), private]).decode()


def is_at_hand(secret: Secret) -> bool:
    return secret.file.exists() if secret.file else bool(os.environ.get(secret.env or ""))


def read_secret(secret: Secret, *keys: str) -> str:
    if secret.file:
        try:
            with secret.file.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SettingError(f"cannot read {secret.file}: {error.strerror}.", *keys) from None
        value = raw.decode(encoding_of(raw), errors="replace").lstrip("\ufeff").rstrip("\r\n")
    elif raw := os.fsencode(os.environ.get(secret.env or "", "")):
        value = raw.decode(errors="replace")
    else:
        raise SettingError(f"the variable {secret.env} is not set, or is empty. Export it.", *keys)
    if not value or len(raw) > MAX_BYTES or "\0" in value or "\ufffd" in value:
        source = secret.file or secret.env
        raise SettingError(f"{source} must hold 1 byte to 64 KiB of UTF-8 text.", *keys)
    return value
