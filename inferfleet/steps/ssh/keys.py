"""The keys that a login offers. Each file is read once, and its passphrase asked once."""

import base64
import io
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko import ECDSAKey, Ed25519Key, Message, PKey, RSAKey

from inferfleet.steps.ssh.agent import NotSigned, held_keys, sign
from inferfleet.steps.ssh.routes import Route
from inferfleet.steps.ssh.terminal import ask_secret, has_terminal

TRIES = 3
# Given so far. One often opens several keys.
passphrases: list[str] = []

# Takes the data and the algorithm.
Signer = Callable[[bytes, str], Any]
_MAGIC = b"openssh-key-v1\0"


class Offer(PKey):
    """A public key or a certificate, with whatever signs for it."""

    public_blob = None

    def __init__(self, label: str, blob: bytes, signer: Signer, path: str | None = None) -> None:
        self.label, self._blob, self._signer, self.path = label, blob, signer, path

    def asbytes(self) -> bytes:
        return self._blob

    def get_name(self) -> str:
        return Message(self._blob).get_text()

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> Any:
        return self._signer(data, algorithm or self.get_name())


class KeyFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.was_asked = False
        self._text = _read(path)
        cipher, self._header_key = _header(self._text)
        self._is_encrypted = cipher != b"none" if cipher else b"ENCRYPTED" in self._text

    @cached_property
    def private(self) -> PKey | None:
        return None if self._is_encrypted else _private(self._text, None)

    @property
    def is_locked(self) -> bool:
        return self._is_encrypted and self.private is None

    @property
    def public(self) -> bytes | None:
        """From the header if there is one, since an RSA key is slow to load."""
        return self._header_key or (self.private.asbytes() if self.private else None)

    def sign(self, data: bytes, algorithm: str) -> Message:
        if not self.private:
            raise NotSigned
        return self.private.sign_ssh_data(data, algorithm)

    def held_by(self, agent: str | None) -> bytes | None:
        held = held_keys(agent)
        # The file may itself be a public key, which picks one of the agent's.
        if public := self._header_key or _public(self.path) or _public(f"{self.path}.pub"):
            return public if public in held else None
        # A PEM file hides its public half, and has no comment but the path that ssh-add was given.
        return next((key for key, comment in held.items() if comment == self.path), None)

    def unlock(self) -> bool:
        """With a passphrase that is known, or else by asking. An empty answer passes it over."""
        if self.is_locked and not self.was_asked:
            self.was_asked = True
            if not any(map(self._opens_with, passphrases)) and has_terminal():
                self._ask()
        return not self.is_locked

    def _ask(self) -> None:
        prompt = f"Passphrase for {self.path}: "
        for attempt in range(TRIES):
            if not (answer := ask_secret(f"That is not it. {prompt}" if attempt else prompt)):
                return
            if self._opens_with(answer):
                passphrases.append(answer)
                return

    def _opens_with(self, passphrase: str) -> bool:
        self.private = _private(self._text, os.fsencode(passphrase))
        return self.private is not None


def offers(route: Route) -> dict[bytes, Offer]:
    """By their public keys. Named ones come first, since a server allows few tries."""
    in_order = list(_from_files(route, route.keys))
    if (agent := route.agent) and not route.identities_only:
        for key in held_keys(agent):
            in_order.append(Offer("the agent's keys", key, partial(sign, agent, key)))
    in_order += _from_files(route, route.default_keys)
    found: dict[bytes, Offer] = {}
    for offer in in_order:
        found.setdefault(offer.asbytes(), offer)
    return found


def locked_keys(route: Route) -> list[KeyFile]:
    files = _files((*route.keys, *route.default_keys))
    return [file for file in files if not file.held_by(route.agent) and file.is_locked]


def explain_lock(file: KeyFile) -> str:
    if has_terminal() or passphrases:
        cause = f"no passphrase was given that opens {file.path}."
    else:
        cause = f"{file.path} has a passphrase, and there is no terminal to ask for it on."
    return f"{cause} Load it into an ssh-agent: ssh-add {shlex.quote(file.path)}"


def _from_files(route: Route, paths: tuple[str, ...]) -> Iterator[Offer]:
    for file in _files(paths):
        signer: Signer
        if route.agent and (public := file.held_by(route.agent)):
            signer = partial(sign, route.agent, public)
        elif not file.is_locked and (public := file.public):
            signer = file.sign
        else:
            continue
        on_disk = map(_public, route.certificates or [f"{file.path}-cert.pub"])
        for certificate in (*on_disk, *held_keys(route.agent)):
            if certificate and _certifies(certificate, public):
                yield Offer(f"a certificate for {file.path}", certificate, signer, file.path)
        yield Offer(file.path, public, signer, file.path)


def _certifies(certificate: bytes, public: bytes) -> bool:
    """A certificate is its type, a nonce, the key without its type, and more."""
    signed, key = Message(certificate), Message(public)
    kind, _, _ = signed.get_binary(), signed.get_binary(), key.get_binary()
    return b"-cert-" in kind and signed.get_remainder().startswith(key.get_remainder())


def _files(paths: tuple[str, ...]) -> list[KeyFile]:
    return [_file(path) for path in paths if os.path.isfile(path)]


_file = cache(KeyFile)


def _read(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""


@cache
def _public(path: str) -> bytes | None:
    with suppress(ValueError):
        kind, key, *_ = _read(path).split()
        if Message(blob := base64.b64decode(key)).get_binary() == kind:
            return blob
    return None


def _header(text: bytes) -> tuple[bytes | None, bytes | None]:
    """The cipher and the public key, which OpenSSH's own format shows without a passphrase."""
    with suppress(ValueError, IndexError):
        body = Message(base64.b64decode(text.split(b"-----")[2]))
        if body.get_bytes(len(_MAGIC)) == _MAGIC:
            cipher, _kdf, _kdf_options = body.get_binary(), body.get_binary(), body.get_binary()
            body.get_int()  # The number of keys.
            return cipher, body.get_binary()
    return None, None


def _private(text: bytes, passphrase: bytes | None) -> PKey | None:
    """Through cryptography, because paramiko reads no PKCS #8, and must be told a key's type."""
    try:
        if b"BEGIN OPENSSH" in text:
            key: object = serialization.load_ssh_private_key(text, passphrase)
        else:
            key = serialization.load_pem_private_key(text, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm, InvalidTag):
        return None
    match key:
        case rsa.RSAPrivateKey():
            return RSAKey(key=key)
        case ec.EllipticCurvePrivateKey() if key.curve.name.endswith(("256r1", "384r1", "521r1")):
            return ECDSAKey(vals=(key, key.public_key()))
        case ed25519.Ed25519PrivateKey():
            form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
            plain = key.private_bytes(*form, serialization.NoEncryption())
            return Ed25519Key(file_obj=io.StringIO(plain.decode()))
    return None
