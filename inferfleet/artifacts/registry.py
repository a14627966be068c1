"""Reads images from a registry, so that the controller needs neither Podman nor Docker."""

import base64
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from inferfleet.agent.host.downloads import SILENCE_SECONDS, explained, open_url
from inferfleet.artifacts.files import Headers, fetch
from inferfleet.errors import Failure
from inferfleet.fleet.lock import Blob, ImagePin
from inferfleet.fleet.schema.sources import Image
from inferfleet.plan.ids import sha256
from inferfleet.probe.files import read_json

MAX_MANIFEST_BYTES = 4 << 20

# In place of a user's name, it marks the secret as one to be exchanged for a token.
_IDENTITY = "<token>"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def resolve_image(image: dict[str, Any], arch: str) -> dict[str, Any]:
    named, wanted = Image(**image), _ARCHITECTURES.get(arch, arch)
    base = f"{named.site}/v2/{named.name}"
    try:
        digest, manifest = _read(f"{base}/manifests", named.digest or named.tag or "")
        if "manifests" in manifest:
            digest, manifest = _read(f"{base}/manifests", _choose(manifest, wanted))
        settings = _read(f"{base}/blobs", manifest["config"]["digest"])[1]
        built_for, cuda = settings["architecture"], _cuda_of(settings)
        config, *layers = (_blob(base, part) for part in [manifest["config"], *manifest["layers"]])
    except (ValueError, KeyError, TypeError):
        raise Failure(f"{named.site} does not describe {named} as an image. Check it.") from None
    except Failure as failure:
        advice = "for a private image, run podman login or docker login."
        raise Failure(f"{failure} Check the name and the tag; {advice}") from None
    if built_for != wanted:
        raise Failure(f"{named} is for {built_for}, and the hosts are {arch}. Name another image.")
    return ImagePin(digest=digest, config=config, layers=layers, cuda=cuda).model_dump()


def fetch_layers(blobs: list[dict[str, Any]]) -> list[str]:
    return fetch(blobs, _authorization)


def _choose(index: Mapping[str, Any], architecture: str) -> str:
    """Its build for that machine or, for the error's sake, its first."""
    wanted = {"os": "linux", "architecture": architecture}.items()
    able = [one for one in index["manifests"] if wanted <= one.get("platform", {}).items()]
    return str((able or index["manifests"])[0]["digest"])


def _cuda_of(settings: Mapping[str, Any]) -> str | None:
    """NVIDIA's base images set this variable, and those that are built on them inherit it."""
    variables = "\n".join((settings.get("config") or {}).get("Env") or [])
    found = re.search(r"^CUDA_VERSION=(\d{1,3}\.\d{1,3})\b", variables, re.MULTILINE)
    return found[1] if found else None


def _blob(base: str, part: Mapping[str, Any]) -> Blob:
    digest = part["digest"].removeprefix("sha256:")
    return Blob(name=digest, size=part["size"], sha256=digest, url=f"{base}/blobs/{part['digest']}")


def _read(folder: str, reference: str) -> tuple[str, Any]:
    url = f"{folder}/{reference}"
    accept = {"Accept": ", ".join(_MANIFESTS)}
    with explained(url), open_url(url, lambda: {**accept, **_authorization(url)}) as reply:
        body = reply.read(MAX_MANIFEST_BYTES)
    digest = f"sha256:{sha256(body)}"
    if reference.startswith("sha256:") and reference != digest:
        raise Failure(f"{url} fails its hash.")
    return digest, json.loads(body)


def _authorization(url: str) -> Headers:
    """Asked for anew for each request, as a token lasts only minutes."""
    site, _, path = url.partition("/v2/")
    with explained(site):
        try:
            # With no token: shown an expired one, NVIDIA's registry names a realm that refuses us.
            open_url(f"{site}/v2/", {}).close()
            return {}
        except urllib.error.HTTPError as error:
            challenge = error.headers.get("WWW-Authenticate", "")
    login, fields = _login(urlsplit(site).netloc), dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    if not challenge.lower().startswith("bearer") or "realm" not in fields:
        return login
    scope = f"repository:{path.rsplit('/', 2)[0]}:pull"
    wanted = {"service": fields.get("service", ""), "scope": scope}
    with explained(fields["realm"]), _ask_for_token(fields["realm"], wanted, login) as reply:
        granted = json.load(reply)
    return {"Authorization": f"Bearer {granted.get('token') or granted.get('access_token')}"}


def _ask_for_token(realm: str, wanted: Mapping[str, str], login: Headers) -> Any:
    """A password is shown. An identity token, as Azure's login stores, is posted by OAuth."""
    basic = base64.b64decode(login.get("Authorization", "").removeprefix("Basic "))
    user, _, secret = basic.decode(errors="replace").partition(":")
    if user != _IDENTITY:
        return open_url(f"{realm}{'&' if '?' in realm else '?'}{urlencode(wanted)}", login)
    grant = {"grant_type": "refresh_token", "refresh_token": secret, "client_id": "inferfleet"}
    form = urlencode({**wanted, **grant}).encode()
    return urllib.request.urlopen(realm, form, timeout=SILENCE_SECONDS)


def _login(registry: str) -> Headers:
    """What `podman login` or `docker login` has stored here."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or "/run"
    files = [
        Path(os.environ.get("REGISTRY_AUTH_FILE") or f"{runtime}/containers/auth.json"),
        Path(f"/run/containers/{os.getuid()}/auth.json"),
        Path.home() / ".config/containers/auth.json",
        Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"),
    ]
    names = [registry, f"https://{registry}"]
    if registry == "registry-1.docker.io":
        names = ["docker.io", "https://index.docker.io/v1/"]
    for file, name in product((file for file in files if os.access(file, os.R_OK)), names):
        settings = read_json(file)
        helper = settings.get("credHelpers", {}).get(name) or settings.get("credsStore")
        entry = settings.get("auths", {}).get(name, {})
        identity = entry.get("identitytoken")
        stored = _encoded(_IDENTITY, identity) if identity else entry.get("auth")
        if secret := stored or (helper and _ask_helper(helper, name)):
            return {"Authorization": f"Basic {secret}"}
    return {}


def _ask_helper(helper: str, registry: str) -> str | None:
    """Desktops and clouds keep a login in a program of their own."""
    with suppress(OSError, ValueError, KeyError):
        argv = [f"docker-credential-{helper}", "get"]
        done = subprocess.run(argv, input=registry.encode(), capture_output=True)
        login = json.loads(done.stdout)
        return _encoded(login["Username"], login["Secret"])
    return None


def _encoded(user: str, secret: str) -> str:
    return base64.b64encode(f"{user}:{secret}".encode()).decode()
