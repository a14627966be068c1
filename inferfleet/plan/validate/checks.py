"""Refuses what cannot work: first from the fleet file alone, then from a host's survey."""

import ipaddress
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.engines import ENGINES
from inferfleet.engines.placeholders import unfilled_in_wrapper
from inferfleet.errors import Failure, SettingError, SettingWarning, check_choice, one_of
from inferfleet.fleet import AnyGateway, FleetFile, Service
from inferfleet.plan.host.placement import uses_cards
from inferfleet.plan.host.survey import ObservedService, Survey
from inferfleet.plan.release.deployments import Deployment
from inferfleet.plan.release.preview import preview, stated_hardware
from inferfleet.plan.release.spec import ReleaseSpec, is_in_work_folder
from inferfleet.plan.software.companions import companion_warnings, companions
from inferfleet.plan.software.runtimes import wanted_packages
from inferfleet.plan.templates import Templates
from inferfleet.plan.validate.cards import check_card_keys, crowding_warnings
from inferfleet.plan.validate.fit import Indivisible, check_fit
from inferfleet.plan.validate.fp8 import KEYS, NotShipped, check_measurements
from inferfleet.plan.validate.gateways import check_gateways
from inferfleet.plan.validate.host_problems import host_packages
from inferfleet.plan.validate.volumes import check_volumes, volume_warnings
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.endpoint import in_use

_OPT_IN = "If the network is trusted or firewalled, set open_internal_ports: true."
# The one key of Launch.internal_ports whose port no setting can move.
_FIXED_PORT = "DeepSpeed"


def check_fleet(file: FleetFile) -> list[str]:
    """Raise Failure for a setting that no host could run, and return the warnings."""
    templates = Templates.of(file.path)
    warnings = [*file.inventory_warnings, *templates.check()]
    for host in file.fleet.unlike_hosts():
        with naming_overrides(file, host):
            warnings += _check_host(file, host, templates)
    warnings += check_gateways(file, templates)
    return list(dict.fromkeys(warnings))


@contextmanager
def naming_overrides(file: FleetFile, host: str) -> Iterator[None]:
    """A setting may be right for all hosts but this one."""
    try:
        yield
    except Failure as failure:
        if host not in file.fleet.groups[file.fleet.group_of(host)].overrides:
            raise
        raise Failure(f"{failure}\nThis is for {host}, which has overrides.") from None


def _check_host(file: FleetFile, host: str, templates: Templates) -> list[str]:
    services, hardware = file.fleet.services_on(host), stated_hardware(file, host)
    for name, service in services.items():
        with file.at("services", name):
            check_service(service, hardware)
    warnings, specs = [], []
    for name, service in services.items():
        with file.at("services", name):
            specs.append(preview(file, name, {}, None, host=host))
            found = [
                *_warnings(service),
                *_shell_leftovers(service),
                *unfilled_in_wrapper(service),
                *companion_warnings(service),
                *volume_warnings(service),
                *specs[-1].usual_launches[0].warnings,
            ]
        warnings += file.warnings(name, found)
        if templates.folder:
            _try_templates(specs[-1])
    with file.at("services"):
        check_sharing(specs)
    return warnings + crowding_warnings(file, specs)


def _try_templates(spec: ReleaseSpec) -> None:
    """So that a fault in a user's template shows before any host is touched."""
    spec.release(Layout())
    spec.trial(Layout())


def check_service(service: Service, hardware: Hardware) -> None:
    check_choice(service.engine, ENGINES, "engine")
    engine, kind = ENGINES[service.engine], hardware.kind
    if not {kind, "cpu"} & set(engine.accelerators):
        message = f"{service.engine} needs {one_of(engine.accelerators)} cards. Set the group's "
        raise SettingError(f"{message}accelerator, which is {kind}.", "engine")
    _check_parallel_keys(service, kind)
    check_card_keys(service, kind)
    for name in ACCELERATORS[kind].card_variables:
        if name in service.env and uses_cards(service, kind):
            message = (
                "each replica is given its cards. Remove this, and set tensor_parallel or cards."
            )
            raise SettingError(message, "env", name)
    if service.task not in engine.tasks:
        able = [name for name, other in ENGINES.items() if service.task in other.tasks]
        raise SettingError(f"{service.engine} cannot do this. Use {one_of(able)}.", "task")
    if service.command and service.engine != "command":
        raise SettingError("only engine command takes this key. Use args.", "command")
    if service.env.get(engine.key_variable) is not None:
        raise SettingError("set the service's api_key instead.", "env", engine.key_variable)
    if service.batch and not (engine.offline and service.task in engine.offline.tasks):
        able = [n for n, e in ENGINES.items() if e.offline and service.task in e.offline.tasks]
        message = f"{service.engine} has no offline API for task {service.task}."
        raise SettingError(f"{message} Use {one_of(able)}.", "batch")
    if service.batch and service.batch.chat and service.task == "embed":
        raise SettingError("an embedding is no chat. Remove it.", "batch", "chat")
    paths = {("args", one.flag): one.source for one in companions(service).values()}
    for keys, source in [(("model",), service.model), *paths.items()]:
        if service.runtime.image and source.where == "host" and ":" in source.location:
            message = "a path with a colon cannot be mounted in a container. Rename it."
            raise SettingError(message, *keys)
    check_volumes(service)
    wanted_packages(service, engine)
    engine.card_groups(service)


def _check_parallel_keys(service: Service, kind: str) -> None:
    for key, ability in (
        ("hosts_per_replica", "spans_hosts"),
        ("pipeline_parallel", "has_pipeline"),
    ):
        able = [name for name, engine in ENGINES.items() if getattr(engine, ability)]
        if (getattr(service, key) or 1) > 1 and service.engine not in able:
            raise SettingError(f"{service.engine} cannot do this. Use {one_of(able)}.", key)
    if uses_cards(service, kind) or service.spans_hosts:
        return
    for key in ("tensor_parallel", "pipeline_parallel"):
        if (getattr(service, key) or 1) > 1:
            what = kind if kind == "cpu" else service.engine
            raise SettingError(f"{what} has no cards to span. Remove it.", key)


def _warnings(service: Service) -> Iterator[SettingWarning]:
    is_told = any("{card_share}" in word for word in service.command)
    if service.card_share and service.engine == "command" and not is_told:
        yield ("card_share",), 'nothing holds the program to this. Pass "{card_share}" in command.'
    is_guarded = service.gateway and not service.open_internal_ports
    if is_guarded or ipaddress.ip_address(service.bind).is_loopback:
        return
    if not service.api_key:
        yield ("bind",), "anyone who can reach the hosts can use the model. Set api_key."
    if open_routes := ENGINES[service.engine].open_routes:
        yield ("bind",), f"a key does not guard {open_routes}. Put a firewall or proxy in front."


def _shell_leftovers(service: Service) -> Iterator[SettingWarning]:
    """What a launch script had its shell expand."""
    for key, settings in (("args", service.args), ("env", service.env)):
        for name, text in settings.items():
            home_or_itself = rf"^~/|^\$HOME/|\$\{{?{re.escape(name)}\b"
            if isinstance(text, str) and re.search(home_or_itself, text):
                yield (key, name), "no shell expands the ~ or $ in this. Write the value out."


def check_sharing(specs: Iterable[ReleaseSpec]) -> None:
    """No two replicas on a host may want one port. The error's keys begin at a service's name."""
    owners: dict[str, tuple[str, str]] = {}
    for spec in specs:
        for replica, launch in enumerate(spec.usual_launches):
            ports = {"its API": spec.service.ports[replica], **launch.internal_ports}
            wants = [(f"port {port}", use) for use, port in ports.items()]
            for thing, use in [*wants, *((claim, "") for claim in launch.claims)]:
                who = f'replica {replica} of "{spec.name}"' + (f" for {use}" if use else "")
                owner, owners_use = owners.setdefault(thing, (who, use))
                if owner != who:
                    is_fixed = use == owners_use == _FIXED_PORT
                    advice = "Run one to a host." if is_fixed else "Change a port."
                    message = f"{thing} is wanted by {owner} and by {who}. {advice}"
                    keys = ("args", use) if use in spec.service.args else ("port",)
                    raise SettingError(message, spec.name, *keys)


def check_gateway_ports(service: Service, gateways: Mapping[str, AnyGateway]) -> None:
    """Those on its own host. Only there does `fill` come to a number of ports."""
    for name, gateway in gateways.items():
        for port in (port for port in gateway.ports.values() if port in service.ports):
            message = f'the gateway of "{name}" has port {port} here. Choose another.'
            raise SettingError(message, "port")


def check_spec(spec: ReleaseSpec, is_preview: bool = False) -> list[SettingWarning]:
    """Hold a launch against its model, its files and the hardware, as far as these are known."""
    service, launch = spec.service, spec.usual_launches[0]
    _check_shipped_wrapper(spec)
    if not (needs := launch.needs):
        return []
    try:
        warnings = [*launch.warnings, *check_fit(service, needs, spec.hardware, spec.model)]
    except Indivisible:
        raise
    except SettingError as error:
        message = f"{error} To try it anyway, set allow_unfit: true."
        raise SettingError(message, *error.keys) from None
    if needs.quant_config:
        cards = needs.shards if spec.hardware.cards or service.tensor_parallel else None
        try:
            unchecked = check_measurements(needs.quant_config, spec.attachments, cards)
        except NotShipped as error:
            # So that a launch can be read where its measurements are not at hand.
            if not is_preview:
                raise
            unchecked = str(error)
        if unchecked:
            warnings.append((KEYS, unchecked))
    return warnings


def _check_shipped_wrapper(spec: ReleaseSpec) -> None:
    """Any other is looked for on the host, once its runtime is there."""
    for program in filter(is_in_work_folder, spec.wrapper_programs):
        if not (file := spec.attachments.get(posixpath.normpath(program))):
            message = f"{program} is not among the service's files. List it, or write its /path."
            raise SettingError(message, "wrapper", 0)
        if not file.executable:
            raise SettingError(f"{program} is not executable. Run chmod +x on it.", "wrapper", 0)


def shrinking_warnings(deployment: Deployment) -> Iterator[SettingWarning]:
    """A workload that is made smaller to shorten a benchmark makes the server smaller too."""
    service, seen = deployment.spec.service, deployment.seen
    had, sizes = (
        (seen.proof or {}).get("workload", {}),
        ("input_tokens", "output_tokens", "concurrency"),
    )
    if not (lower := {key: had[key] for key in sizes if had.get(key, 0) > service.load[key]}):
        return
    before = service.model_copy(update={"workload": service.workload.model_copy(update=lower)})
    with suppress(SettingError):
        if (
            replace(deployment.spec, service=before).usual_launches[0].argv
            != deployment.spec.usual_launches[0].argv
        ):
            advice = "To keep the server's limits, set them in args. --dry shows them."
            yield ("workload",), f"it has become smaller, and so will the server. {advice}"


def takes_over(service: Service, seen: ObservedService) -> bool:
    """Whether a server that the user started is to be stopped for it."""
    was_running = seen.before and seen.before.running
    return bool(service.rollout.replaces and seen.stopped and not was_running)


def port_problems(
    name: str, service: Service, host: Survey, leaving: Collection[str] = ()
) -> Iterator[SettingError]:
    """`leaving` are the services that the rollout stops for good."""
    for port in service.ports:
        problem, is_in_use = host.port_problems[port], port in host.ports_in_use
        holders = [other for other, seen in host.services.items() if seen.holds(service.bind, port)]
        if holders:
            is_freed = any(holder in (name, *leaving) for holder in holders)
            owner, advice = f'service "{holders[0]}"', ""
        else:
            is_freed = takes_over(service, host.service(name))
            owner = host.port_owners.get(port, "")
            advice = " To take over from a server, set rollout.replaces."
        if problem and not (is_in_use and is_freed):
            by = f" by {owner}" if is_in_use and owner else ""
            yield SettingError(f"{problem}{by}. Free it, or change port or bind.{advice}", "port")


def check_runtime(service: Service, host: Survey) -> None:
    runtime = service.runtime
    if runtime.path and host.paths[f"{runtime.path}/bin"] is None:
        message = f"{runtime.path}/bin is not on the host. Name the folder above bin."
        raise SettingError(message, "runtime", "path")
    if runtime.image and host.supervisor != "systemd":
        message = (
            "running a container image requires root and systemd on the host. "
            "Log in as a user with sudo, or install the engine with runtime.packages."
        )
        raise SettingError(message, "runtime", "image")
    if runtime.image and not (host.system.container_engine or host.system.manager):
        message = "the host has neither Podman nor Docker. Install one."
        raise SettingError(message, "runtime", "image")


def check_ports(
    spec: ReleaseSpec, host: Survey, leaving: Collection[str] = ()
) -> Iterator[SettingWarning]:
    """Its internal ports must be free once it has stopped, and the host able to close them."""
    freed = [port for name in (spec.name, *leaving) for port in host.service(name).ports]
    if takes_over(spec.service, host.service(spec.name)):
        freed = host.listening
    for launch in spec.usual_launches:
        for use, port in launch.internal_ports.items():
            if port in host.listening and port not in freed:
                message = f"{in_use(port)}, and it needs that for {use}. Free it, or change port."
                raise SettingError(message, "port")
    is_required = spec.closed_ports == "required"
    gets_nftables = "nftables" in host_packages({}, host, closes_ports=is_required)
    firewall = "all ports" if gets_nftables else host.firewall
    # Only Podman can keep a container in its unit's cgroup, and only under cgroup v2.
    escapes = spec.container_engine != "podman" or not host.system.has_cgroup2
    cause = "closing them requires root, systemd and a working nft (package nftables)"
    if firewall and spec.environment.image and escapes:
        firewall = "named ports"
        cause = "only Podman on cgroup v2 lets nftables tell a container's sockets from others"
    elif firewall:
        cause = "the host's nftables cannot tell a service's sockets from others"
    is_enough = firewall == "all ports" or (firewall and not spec.opens_ports)
    if not spec.closed_ports or is_enough:
        return
    if spec.service.gateway and not firewall:
        message = f"the replicas' ports are for the gateway alone, and {cause}. "
        raise SettingError(f"{message}{_OPT_IN}", "gateway")
    if is_required and not firewall:
        message = f"{spec.service.engine} opens internal ports to the network, and {cause}. "
        raise SettingError(f"{message}{_OPT_IN}", "engine")
    yield ("engine",), f"ports that it picks at random may be open: {cause}. {_OPT_IN}"
