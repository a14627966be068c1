"""Asks an ssh-agent for its keys, and for signatures.

paramiko's client finds an agent only through the environment, which all hosts share, and cannot
sign with a certificate whose plain key the agent lacks.
"""

import socket
from contextlib import suppress
from functools import cache

from gevent.lock import RLock
from paramiko import Message, SSHException
from pyinfra import logger

# A signature may wait for a touch, or for a click.
LIST_SECONDS, SIGN_SECONDS = 10, 60

_LIST, _SIGN = 11, 13
_RSA_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}
_lock = RLock()


class NotSigned(SSHException):
    pass


def held_keys(agent: str | None) -> dict[bytes, str]:
    """Public keys and certificates, each with its comment. An agent that is gone has none."""
    with _lock:
        return _list(agent) if agent else {}


@cache
def _list(agent: str) -> dict[bytes, str]:
    try:
        reply = _ask(agent, _LIST, b"", LIST_SECONDS)
    except (OSError, SSHException) as error:
        logger.debug("No keys from the agent at %s: %s", agent, error)
        return {}
    pairs = [(reply.get_binary(), reply.get_binary()) for _ in range(reply.get_int())]
    return {key: comment.decode(errors="replace") for key, comment in pairs}


def sign(agent: str, key: bytes, data: bytes, algorithm: str) -> bytes:
    request = Message()
    request.add_string(key)
    request.add_string(data)
    request.add_int(_RSA_FLAGS.get(algorithm.removesuffix("-cert-v01@openssh.com"), 0))
    with suppress(OSError, SSHException):
        return _ask(agent, _SIGN, request.asbytes(), SIGN_SECONDS).get_binary()
    raise NotSigned


def _ask(agent: str, kind: int, body: bytes, seconds: float) -> Message:
    with _lock, socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(seconds)
        sock.connect(agent)
        sock.sendall((1 + len(body)).to_bytes(4) + bytes([kind]) + body)
        with sock.makefile("rb") as stream:
            reply = stream.read(int.from_bytes(stream.read(4)))
    # Each kind of request is granted by the next number.
    if reply[:1] != bytes([kind + 1]):
        raise SSHException("the agent has refused")
    return Message(reply[1:])
