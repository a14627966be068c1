"""A command line that asks the service its first check, in the way that readiness found to work."""

import ipaddress
import json
import re
import shlex
from dataclasses import replace

from inferfleet.fleet import LOCAL, AnyGateway, Secret, Service, SharedGateway, Ssh
from inferfleet.fleet.ansible.addresses import ssh_name
from inferfleet.plan.software.model_ids import model_ids
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.service.endpoint import USUAL_BASE, authority, own_address, under
from inferfleet.results.control_codes import escaped
from inferfleet.results.service_result import ServiceResult


def curl_line(
    result: ServiceResult,
    service: Service,
    ssh: Ssh,
    address: str,
    gateway: AnyGateway | None = None,
) -> str:
    """`address` is what the host's name stands for, which differs for an alias in ssh_config.

    With a gateway, it is the gateway's.
    """
    dialect, gateway = Dialect(**result.proof["dialect"]), gateway or service.gateway
    key, base_path = service.api_key, result.manifest.get("base_path", USUAL_BASE)
    if isinstance(gateway, SharedGateway):
        team = gateway.team_for(result.service)
        key, base_path = team.key[-1] if team else None, USUAL_BASE
        if dialect.api == "tgi":
            # TGI's native route names no model.
            dialect = replace(dialect, model=model_ids(service)[0], chat=True)
    hello = "1, 15043, 29892" if dialect.prompts == "ids as text" else "Hello, my name is"
    asked = next(iter(result.proof.get("answers", [])), {"prompt": hello})
    route, body = dialect.for_check(asked).request(asked["prompt"], 32, bool(asked.get("chat")))
    route = under(base_path, route)
    if dialect.api == "rerank":
        body["documents"] = [asked.get("near", "I am Ada."), asked.get("far", "It is raining.")]

    bind, port = result.manifest["bind"], result.manifest["ports"][0]
    host, is_secure = result.host, bool(result.manifest.get("tls"))
    if gateway:
        host, bind, port = gateway.public_host, gateway.bind, gateway.front_port
        is_secure = bool(gateway.tls)
    listening, remote = ipaddress.ip_address(bind), host != LOCAL
    target = address if remote and listening.is_unspecified else own_address(bind)
    # A replica's certificate is not for the address by which it is asked here.
    options = "-sSk" if is_secure and not gateway else "-sS"
    words = [
        "curl",
        options,
        f"{'https' if is_secure else 'http'}://{authority(target, port)}{route}",
    ]
    data = escaped(json.dumps(body, ensure_ascii=False))
    words += ["-H", "Content-Type: application/json", "-d", data]
    line = shlex.join([*words, "-H", "@-"] if key else words)
    if remote and listening.is_loopback:
        line = f"{_ssh(ssh_name(host), ssh)} {_quote_readably(line)}"
    if key:
        # Through a pipe from a shell builtin, so that the key shows in no process list.
        line = f"printf 'Authorization: Bearer %s' {_secret(key)} | {line}"
    return line


def _ssh(host: str, ssh: Ssh) -> str:
    words = ["ssh"]
    if ssh.key:
        words += ["-i", str(ssh.key)]
    if ssh.port:
        words += ["-p", str(ssh.port)]
    if ssh.known_hosts:
        path = f'"{ssh.known_hosts}"' if " " in str(ssh.known_hosts) else ssh.known_hosts
        words += ["-o", f"UserKnownHostsFile={path}"]
    return shlex.join([*words, f"{ssh.user}@{host}" if ssh.user else host])


def _quote_readably(command: str) -> str:
    """Double quotes spare the reader '"'"', but an interactive shell expands ! inside them."""
    if "!" in command:
        return shlex.quote(command)
    return '"' + re.sub(r'([\\"$`])', r"\\\1", command) + '"'


def _secret(secret: Secret) -> str:
    return f'"${secret.env}"' if secret.env else f'"$(cat {shlex.quote(str(secret.file))})"'
