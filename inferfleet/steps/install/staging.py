"""Puts runtimes, models and releases on the hosts, while the old release goes on serving."""

import re
from collections.abc import Callable
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.host import needrestart
from inferfleet.agent.process import systemd
from inferfleet.agent.storage import images
from inferfleet.agent.storage import runtimes as host_runtimes
from inferfleet.agent.storage.runtimes import build_runtime
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.lock import RuntimePin
from inferfleet.plan.release.confinement import confinement_problems, strays
from inferfleet.plan.software.locks import target_of
from inferfleet.plan.software.runtimes import check_trial
from inferfleet.plan.validate.host_problems import host_packages
from inferfleet.plan.validate.toolchain import toolchain_packages
from inferfleet.probe.records import items_of
from inferfleet.steps.context.operations import Change, apply
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.gateway.host_checks import programs_of
from inferfleet.steps.install import artifacts, os_packages
from inferfleet.steps.install.distribution import deliver
from inferfleet.steps.install.integrity import find_damage
from inferfleet.steps.install.transfer import send_release
from inferfleet.steps.install.watchdog import watchdog_changes
from inferfleet.steps.resolve.servers import is_serving, servers
from inferfleet.steps.resolve.sources import in_bundle
from inferfleet.steps.rpc.connection import ConnectionLost


def install_runtimes(plan: HostPlan) -> OperationMeta:
    """Install each engine's image and environment where they are lacking."""
    return apply(plan, "Install runtimes", runtime_changes(plan))


def fetch_models(plan: HostPlan) -> OperationMeta:
    """Get each model to the hosts that lack it, converted if need be."""
    return apply(plan, "Fetch models", model_changes(plan))


def write_releases(plan: HostPlan) -> OperationMeta:
    """Write each new release beside the one that runs, and see that its runtime imports."""
    return apply(plan, "Write releases", release_changes(plan))


def runtime_changes(plan: HostPlan) -> list[Change]:
    closes_ports = any(s.deployment.spec.closed_ports == "required" for s in servers(plan))
    names = host_packages(plan.services, plan.seen, closes_ports) if servers(plan) else []
    gateways = () if plan.run.goal in ("run a batch", "tune") else plan.gateways.values()
    programs = dict.fromkeys(name for gateway in gateways for name in programs_of(gateway))
    names += [name for name in programs if name not in plan.seen.system.programs]
    for server in servers(plan):
        wanted = toolchain_packages(server.deployment.spec, plan.seen)
        names += [name for name in wanted if name not in names]
    changes = [Change(f"install {name}", partial(_add_package, plan, name)) for name in names]
    changes += _filling(plan, "images", "install", "image", _get_image)
    changes += _filling(plan, "runtimes", "install", "runtime", _build)
    tool = supervisord_item(plan)
    if tool and tool not in plan.seen.stores["tools"] and servers(plan):
        what = f"{_verb(plan, 'tools', tool, 'install')} {tool}"
        changes.append(Change(what, partial(_install_supervisord, plan)))
    _warn_of_loose_cards(plan)
    return changes + _beside_units(plan)


def model_changes(plan: HostPlan) -> list[Change]:
    return _filling(plan, "models", "fetch", "model", _fetch_model)


def release_changes(plan: HostPlan) -> list[Change]:
    changes = []
    for server in servers(plan):
        if not server.deployment.release_is_in_place:
            what = f"write release {server.deployment.release.id} of {server.name}"
            changes.append(Change(what, partial(write_release, server)))
        # One that is built for another driver is tried once that is in.
        awaits_driver = server.deployment.new_driver and is_serving(plan)
        if server.deployment.has_new_runtime and not awaits_driver:
            what = f"use the runtime of {server.name}"
            changes.append(Change(what, partial(try_runtime, server)))
        # Nor can a container be given the cards until then.
        can_look = not (awaits_driver and server.service.runtime.image)
        if server.service.wrapper and server.deployment.start_reason and can_look:
            what = f"find the wrapper of {server.name}"
            changes.append(Change(what, partial(find_wrapper, server)))
    return changes + watchdog_changes(plan)


def supervisord_item(plan: HostPlan) -> str | None:
    return artifacts.SUPERVISOR if plan.seen.supervisor == "supervisord" else None


def write_release(server: Server) -> None:
    send_release(server.plan, server.name, server.deployment.release)


def try_runtime(server: Server) -> None:
    plan, spec = server.plan, server.deployment.spec
    release, script = server.deployment.release.id, spec.trial(plan.seen.layout)
    try:
        with plan.progress(f"{server.name}: importing"):
            output = plan.agent.remote(host_runtimes.try_runtime)(server.name, release, script)
    except ConnectionLost:
        raise
    except Failure:
        runtimes = (item for item in items_of(spec.manifest()) if item[0] == "runtimes")
        if damage := find_damage(plan, runtimes):
            raise Failure(damage) from None
        raise
    try:
        check_trial(server.service, spec.engine, spec.environment, output)
    except SettingError as error:
        raise Failure(str(error)) from None


def find_wrapper(server: Server) -> None:
    """Where the launch will look: in the image or on the host, with the runtime on PATH."""
    plan, deployment = server.plan, server.deployment
    script = deployment.spec.wrapper_search(plan.seen.layout)
    run_script = plan.agent.remote(host_runtimes.try_runtime)
    output = run_script(server.name, deployment.release.id, script)
    if missing := re.search(r"(?m)^no wrapper: (.*)", output):
        where = "the image" if server.service.runtime.image else "the host"
        message = f"{where} has no program {missing[1]} that the engine's account can run. "
        with plan.run.file.at("services", server.service_name):
            raise SettingError(f"{message}Install it there, or correct its path.", "wrapper", 0)


def _warn_of_loose_cards(plan: HostPlan) -> None:
    """Here, because a batch and a trial are staged too, and have checks of their own."""
    found = (one for server in servers(plan) for one in confinement_problems(server.deployment))
    plan.run.warn(f"{plan.host.print_prefix}{one}" for one in found if not one.is_error)


def _beside_units(plan: HostPlan) -> list[Change]:
    """These restart nothing. A start writes its own drop-in."""
    system, changes = plan.seen.system, []
    if system.is_open_to_needrestart and (servers(plan) or plan.gateways):
        what = "keep needrestart from restarting engines and gateways"
        changes.append(Change(what, plan.agent.remote(needrestart.ward_off_needrestart)))
    for server in servers(plan):
        stays = not (server.deployment.start_reason or strays(plan.seen, server.name))
        if stays and server.name in system.outdated_drop_ins:
            what = f"prepare the cards of {server.name} at each start, without a restart now"
            put_files = partial(plan.agent.remote(systemd.put_card_files), server.name)
            changes.append(Change(what, put_files))
    return changes


def _filling(
    plan: HostPlan, store: str, verb: str, noun: str, get: Callable[[Server, str], None]
) -> list[Change]:
    """A change for each item that the store lacks, however many servers need it."""
    lacking = ((server, *item) for server in servers(plan) for item in server.deployment.lacking)
    items = {item: server for server, where, item in lacking if where == store}
    return [
        Change(f"{_verb(plan, store, item, verb)} {noun} {item}", partial(get, server, item))
        for item, server in items.items()
    ]


def _verb(plan: HostPlan, store: str, item: str, if_absent: str) -> str:
    return "repair" if plan.seen.has(store, item) else if_absent


def _add_package(plan: HostPlan, name: str) -> None:
    os_packages.refresh(plan)
    os_packages.install(plan, {name: None})


def _install_supervisord(plan: HostPlan) -> None:
    deliver(plan, "", plan.run.call_once(artifacts.supervisord_artifact))


def _fetch_model(server: Server, item: str) -> None:
    run, spec = server.plan.run, server.deployment.spec
    companion = spec.companion_called(item)
    model = spec.companions[companion] if companion else spec.model
    name = server.service_name
    artifact = run.call_once(artifacts.model_artifact, run, name, model, companion, key=item)
    deliver(server.plan, server.name, artifact)


def _build(server: Server, item: str) -> None:
    plan, service = server.plan, server.service
    run, environment = plan.run, server.deployment.spec.environment
    pin = environment.pin
    if item == environment.base or not (pin and pin.python):
        wanted = environment.packages or ["python"]
        deliver(plan, server.name, artifacts.conda_artifact(plan, service, item, wanted, pin))
        return
    wheels = run.call_once(artifacts.wheels_artifact, run.file, service, item, pin, key=item)
    deliver(plan, server.name, wheels)
    build_from_wheels(plan, server.name, item, pin, environment.base, environment.image)


def build_from_wheels(
    plan: HostPlan, name: str, item: str, pin: RuntimePin, base: str | None, image: str | None
) -> None:
    """The host has them already."""
    assert pin.python, "wheels are for a Python"
    target = target_of(plan.seen.machine)
    deliver(plan, "", plan.run.call_once(artifacts.uv_artifact, target, key=target.arch))
    rounds = [[wheel.name for wheel in pin.dependencies], *([wheel.name] for wheel in pin.wheels)]
    with plan.progress(item) as report:
        plan.agent.remote(build_runtime, report)(
            item, name, artifacts.UV, pin.python, rounds, base, image
        )


def _get_image(server: Server, item: str) -> None:
    plan, run, image = server.plan, server.plan.run, server.service.runtime.image
    pin = server.deployment.spec.environment.pin
    if not (image and pin and pin.image):
        plan.agent.remote(images.pull_image)(item=item, source=str(image), site=None)
        return
    source = f"{image.registry}/{image.name}@{pin.image.digest}"
    site = None if in_bundle(run.file, pin.image.config) else image.site
    size = sum(layer.size for layer in pin.image.layers)
    with plan.progress(item):
        refusal = plan.agent.remote(images.pull_image)(item, source, site, size)
    if refusal is None:
        return
    plan.host.log(f"did not pull {image}: {refusal}")
    artifact = run.call_once(artifacts.image_artifact, run.file, item, pin.image, key=item)
    deliver(plan, server.name, artifact)
    layers = [layer.name for layer in pin.image.layers]
    with plan.progress(f"{item}: loading"):
        plan.agent.remote(images.load_image)(item=item, config=pin.image.config.name, layers=layers)
