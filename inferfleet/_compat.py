"""Keeps the names of earlier releases working. No code in the package uses them.

When you move or rename something that has been released, add it to a table below.
tests/unit/promises/test_released_names.py tells you what is missing.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "inferfleet":
            return None
        if name in MOVED:
            return ModuleSpec(fullname, _MovedLoader(fullname, __file__))
        if name in RENAMED and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _RenamedLoader(fullname, spec.origin)
            return spec
        return None


class _MovedLoader(SourceFileLoader):
    """The old path and the new one give the same module."""

    def exec_module(self, module: ModuleType) -> None:
        name = MOVED[self.name.partition(".")[2]]
        moved = sys.modules[self.name] = import_module(f"inferfleet.{name}")
        # `import *` does not ask __getattr__.
        for old in filter(str.isidentifier, RENAMED.get(name, ())):
            setattr(moved, old, getattr(moved, old))


class _RenamedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        renamed = RENAMED[self.name.partition(".")[2]]
        vars(module)["__getattr__"] = partial(_old_name, module, renamed)
        # Arguments first, so that a method's old name takes them too.
        for key, new in sorted(renamed.items(), key=lambda item: "(" not in item[0]):
            place, _, argument = key.removesuffix(")").partition("(")
            class_name, _, name = place.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            if argument == "*":
                setattr(owner, name, _with_old_order(getattr(owner, name), new))
            elif argument:
                setattr(owner, name, _with_old_argument(getattr(owner, name), argument, new))
            elif class_name:
                _add_old_member(owner, name, new)


def _old_name(module: ModuleType, renamed: Mapping[str, Any], old: str) -> Any:
    if old not in renamed:
        raise AttributeError(f"module {module.__name__!r} has no attribute {old!r}")
    return _find(new, module) if isinstance(new := renamed[old], str) else new


def _find(name: str, here: ModuleType | None = None) -> Any:
    elsewhere, _, name = name.rpartition(":")
    return getattr(import_module(f"inferfleet.{elsewhere}") if elsewhere else here, name)


def _with_old_argument(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if old in keywords:
            keywords[new] = keywords.pop(old)
        return function(*arguments, **keywords)

    return call


def _with_old_order(method: Callable[..., Any], order: str) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method(self, **dict(zip(order.split(), arguments, strict=False)), **keywords)

    return call


def _add_old_member(cls: Any, old: str, new: Any) -> None:
    if not isinstance(new, str):
        setattr(cls, old, new)
        return
    if isinstance(method := getattr(cls, new, None), FunctionType):
        setattr(cls, old, method)
    else:
        setattr(cls, old, property(lambda it: getattr(it, new), lambda it, x: setattr(it, new, x)))
    earlier = vars(cls).get("__init_subclass__")

    def take_override(subclass: type) -> None:
        if earlier:
            earlier.__func__(subclass)
        if old in vars(subclass):
            setattr(subclass, new, vars(subclass)[old])

    cls.__init_subclass__ = classmethod(take_override)


def _once(self: Any, key: Any, work: Callable[[], Any]) -> Any:
    return self.call_once(lambda: work(), key=(key,))


_RUN_FIELDS = (
    "file options hosts id started plans service_results failures gates lost verdicts outcomes "
    "outsiders interrupted_by goal worth_recording results notes report problems status history "
    "tunings drivers warnings tasks _shared clock access "
)


def _call_service(self: Any, verb: str, **arguments: Any) -> Any:
    return self.plan.agent.call(verb, name=self.name, **arguments)


def _probe_checkpoint(self: Any, task: str, doing: str, runs: Any, /, **arguments: Any) -> Any:
    return self.jobs(runs).run(task, doing, **arguments)


def _run_job(plan: Any, name: str, doing: str, **job: Any) -> Any:
    jobs = _find("steps.context.jobs:Jobs")
    waits = jobs(plan, name, job["restarts"], job["timeout"], job["failures"])
    return waits.run(job["task"], doing, **job["arguments"])


def _probe_server(self: Any, task: str, doing: str, **arguments: Any) -> Any:
    return self.jobs.run(task, doing, **arguments)


def _take(self: Any, begin: Any) -> None:
    _find("steps.deploy.unit_update:update_unit")([self], begin)


def _put_back(self: Any, plan: Any) -> None:
    self.revert_unit([plan])


def _revert_host(self: Any) -> None:
    _find("steps.deploy.revert_fleet:revert_together")([self])


def _send_files(plan: Any, verb: str, title: str, files: Any, **arguments: Any) -> None:
    with _find("steps.install.transfer:sending_files")(plan, title, files) as (entries, payload):
        plan.agent.call(verb, payload, entries=entries, **arguments)


def _stored_items(deployment: Any) -> dict[str, str]:
    """The release's own item in each store: its runtime, and not the Python beneath that."""
    from inferfleet.probe.records import items_of

    return dict(items_of(deployment.spec.manifest() | {"companions": {}}))


def _lacks(self: Any, store: str) -> str | None:
    item = self.stored_items.get(store)
    return None if item in self.host.stores[store] else item


def _check_host(name: str, service: Any, host: Any) -> None:
    """Raise SettingError rather than stop a working server that could not start again."""
    from inferfleet.plan.validate.checks import port_problems

    for error in port_problems(name, service, host):
        raise error
    _check_runtime_path(service, host)


def _check_runtime_path(service: Any, host: Any) -> None:
    from inferfleet.plan.validate.checks import check_runtime

    runtime = service.runtime.model_copy(update={"image": None})
    check_runtime(service.model_copy(update={"runtime": runtime}), host)


async def _first_model(endpoint: Any, patience: float) -> Any:
    return (await _find("cli.load.target:list_models")(endpoint, patience))[0]


def _tokens_per_second(figures: Any) -> Any:
    return _find("probe.stats.summary:throughput")(figures)


# A module's old path, and its new one.
MOVED: dict[str, str] = {
    "agent.account": "agent.host.account",
    "agent.batches": "agent.background.batches",
    "agent.benches": "agent.background.benches",
    "agent.checkpoints": "agent.service.checkpoints",
    "agent.code": "agent.rpc.code",
    "agent.collecting": "agent.service.evidence",
    "agent.downloads": "agent.host.downloads",
    "agent.draining": "agent.service.draining",
    "agent.files": "agent.host.files",
    "agent.gateways": "agent.service.gateways",
    "agent.history": "agent.host.history",
    "agent.images": "agent.storage.images",
    "agent.jobs": "agent.background.jobs",
    "agent.kernel": "agent.host.kernel",
    "agent.launcher": "agent.background.launcher",
    "agent.loans": "agent.service.tune_lease",
    "agent.lock": "agent.host.lock",
    "agent.log_filter": "agent.process.log_filter",
    "agent.packages": "agent.host.packages",
    "agent.pauses": "agent.process.pauses",
    "agent.peers": "agent.storage.peers",
    "agent.proxy": "agent.host.proxy",
    "agent.pruning": "agent.storage.pruning",
    "agent.releases": "agent.storage.releases",
    "agent.runtimes": "agent.storage.runtimes",
    "agent.services": "agent.service.lifecycle",
    "agent.store": "agent.storage.store",
    "agent.supervision": "agent.process.supervision",
    "agent.supervisord": "agent.process.supervisord",
    "agent.system": "agent.host.system",
    "agent.systemd": "agent.process.systemd",
    "agent.takeover": "agent.service.takeover",
    "agent.verbs": "agent.rpc.registry",
    "agent.wire": "agent.rpc.wire",
    "agent.work": "agent.process.workdir",
    "cli.acceptance_archive": "cli.acceptance.archive",
    "cli.acceptance_commands": "cli.acceptance.commands",
    "cli.acceptance_copy": "cli.acceptance.fleet_copy",
    "cli.acceptance_secrets": "cli.acceptance.secrets",
    "cli.bundling": "cli.lock.bundling",
    "cli.json_schema": "cli.init.json_schema",
    "cli.lab_folder": "cli.init.lab_folder",
    "cli.loading": "cli.load.run",
    "cli.locking": "cli.lock",
    "cli.offline": "cli.validation",
    "cli.pins": "cli.lock.pins",
    "cli.recipes": "cli.init.example_fleets",
    "cli.starting": "cli.init",
    "cli.target": "cli.load.target",
    "engines.fastdeploy_gaudi": "engines.fastdeploy.gaudi",
    "engines.fastdeploy_speculation": "engines.fastdeploy.speculation",
    "engines.tgi_gaudi": "engines.tgi.gaudi",
    "fleet.benchmarks": "fleet.schema.benchmarks",
    "fleet.document": "fleet.parsing.document",
    "fleet.gateway": "fleet.schema.gateway",
    "fleet.groups": "fleet.schema.groups",
    "fleet.hosts": "fleet.schema.hosts",
    "fleet.prompts": "fleet.inputs.prompts",
    "fleet.rollout": "fleet.schema.rollout",
    "fleet.rows": "fleet.inputs.rows",
    "fleet.runtime": "fleet.schema.runtime",
    "fleet.samples": "fleet.inputs.samples",
    "fleet.service": "fleet.schema.service",
    "fleet.slips": "fleet.parsing.typos",
    "fleet.sources": "fleet.schema.sources",
    "fleet.spec": "fleet.schema.spec",
    "fleet.text": "fleet.parsing.text",
    "fleet.values": "fleet.schema.values",
    "fleet.workloads": "fleet.schema.workloads",
    "plan.batches": "plan.workloads.batches",
    "plan.benches": "plan.workloads.benches",
    "plan.cards": "plan.host.placement",
    "plan.checks": "plan.validate.checks",
    "plan.deployments": "plan.release.deployments",
    "plan.drift": "plan.release.drift",
    "plan.drivers": "plan.host.drivers",
    "plan.fit": "plan.validate.fit",
    "plan.haproxy": "plan.gateway.haproxy",
    "plan.launch_text": "plan.release.launch_text",
    "plan.locks": "plan.software.locks",
    "plan.measurements": "plan.validate.fp8",
    "plan.models": "plan.software.models",
    "plan.preview": "plan.release.preview",
    "plan.problems": "plan.validate.host_problems",
    "plan.questions": "plan.host.questions",
    "plan.releases": "plan.release.spec",
    "plan.rollback": "plan.rollout.rollback",
    "plan.routing": "plan.gateway.routing",
    "plan.runtimes": "plan.software.runtimes",
    "plan.shapes": "plan.software.shapes",
    "plan.speed": "plan.rollout.speed",
    "plan.survey": "plan.host.survey",
    "plan.targets": "plan.release.prometheus",
    "plan.tuning": "plan.workloads.tuning",
    "plan.waves": "plan.rollout.waves",
    "plan.wheels": "plan.software.wheels",
    "probe.answers": "probe.quality.scoring",
    "probe.asking": "probe.quality.questions",
    "probe.benching": "probe.jobs.bench",
    "probe.cards": "probe.devices.cards",
    "probe.checkpoints": "probe.service.checkpoints",
    "probe.client": "probe.llm.client",
    "probe.containers": "probe.host.containers",
    "probe.deadlines": "probe.llm.deadlines",
    "probe.embeddings": "probe.llm.embeddings",
    "probe.endpoint": "probe.service.endpoint",
    "probe.engine_logs": "probe.service.engine_logs",
    "probe.evidence": "probe.service.evidence",
    "probe.gateways": "probe.service.gateways",
    "probe.history": "probe.service.history",
    "probe.http": "probe.llm.http",
    "probe.leftovers": "probe.service.unused",
    "probe.load": "probe.loadgen.load",
    "probe.logs": "probe.service.logs",
    "probe.lookout": "probe.loadgen.other_traffic",
    "probe.measuring": "probe.loadgen.runner",
    "probe.metrics": "probe.loadgen.metrics",
    "probe.noise": "probe.stats.confidence",
    "probe.packages": "probe.host.packages",
    "probe.polling": "probe.loadgen.polling",
    "probe.ports": "probe.host.ports",
    "probe.prompts": "probe.loadgen.prompts",
    "probe.pulse": "probe.jobs.live_status",
    "probe.queries": "probe.commands",
    "probe.ready": "probe.llm.ready",
    "probe.responses": "probe.llm.responses",
    "probe.room": "probe.host.disk",
    "probe.scenarios": "probe.loadgen.scenarios",
    "probe.stages": "probe.loadgen.stages",
    "probe.stream": "probe.llm.stream",
    "probe.subject": "probe.jobs.target",
    "probe.summary": "probe.stats.summary",
    "probe.supervisors": "probe.service.supervisors",
    "probe.system": "probe.host.system",
    "probe.tailing": "probe.service.tailing",
    "probe.tally": "probe.stats.tally",
    "probe.tasks": "probe.jobs.tasks",
    "probe.telemetry": "probe.stats.telemetry",
    "probe.traffic": "probe.host.traffic",
    "probe.warming": "probe.loadgen.warmup",
    "probe.watching": "probe.loadgen.sampler",
    "probe.workers": "probe.loadgen.workers",
    "results.changes": "results.analysis.changes",
    "results.charts": "results.report.charts",
    "results.comparison": "results.analysis.comparison",
    "results.curl": "results.terminal.curl",
    "results.figures": "results.analysis.figures",
    "results.folder": "results.storage.folder",
    "results.grouping": "results.terminal.grouping",
    "results.outputs": "results.storage.batch_outputs",
    "results.problems": "results.terminal.problems",
    "results.reading": "results.storage.reader",
    "results.receiving": "results.storage.receiver",
    "results.sections": "results.report.content",
    "results.setups": "results.analysis.setups",
    "results.standing": "results.service_result",
    "results.status": "results.terminal.status",
    "results.table": "results.terminal.table",
    "results.tuning": "results.analysis.tuning",
    "results.verdicts": "results.analysis.verdicts",
    "steps.agent": "steps.context.agent_client",
    "steps.baselines": "steps.quality.baselines",
    "steps.bastions": "steps.ssh.connections",
    "steps.batch_share": "steps.workloads.batch_host",
    "steps.batching": "steps.workloads.batch",
    "steps.benching": "steps.workloads.bench",
    "steps.bring_up": "steps.deploy.start",
    "steps.changes": "steps.context.operations",
    "steps.checking": "steps.preflight",
    "steps.collecting": "steps.service.collect",
    "steps.conducting": "steps.deploy.coordinator",
    "steps.credential": "steps.install.peer_tls",
    "steps.door": "steps.gateway.controller",
    "steps.driver_change": "steps.driver.swap",
    "steps.driver_packages": "steps.driver.packages",
    "steps.drivers": "steps.driver.upgrade",
    "steps.finding_models": "steps.resolve.models",
    "steps.gates": "steps.context.gate_failure",
    "steps.gateways": "steps.gateway.discovery",
    "steps.guard": "steps.hooks.shutdown",
    "steps.host_keys": "steps.ssh.host_keys",
    "steps.inventory": "steps.hooks.inventory",
    "steps.jobs": "steps.context.jobs",
    "steps.lifecycle": "steps.service.lifecycle",
    "steps.link": "steps.rpc.connection",
    "steps.locking": "steps.resolve.lockfile",
    "steps.logs": "steps.service.logs",
    "steps.packages": "steps.install.os_packages",
    "steps.packing": "steps.rpc.zipapp",
    "steps.parcels": "steps.install.artifacts",
    "steps.pinning": "steps.resolve.pins",
    "steps.planning": "steps.resolve.servers",
    "steps.preparing": "steps.deploy.stage",
    "steps.proving": "steps.quality.gates",
    "steps.pruning": "steps.install.pruning",
    "steps.reboot": "steps.driver.reboot",
    "steps.recording": "steps.hooks.recording",
    "steps.relay": "steps.install.distribution",
    "steps.restarting": "steps.deploy.restart",
    "steps.results": "steps.service.evidence",
    "steps.retreat": "steps.deploy.revert_fleet",
    "steps.rollout": "steps.deploy.serve",
    "steps.run": "steps.context.run",
    "steps.server": "steps.context.server",
    "steps.shortcuts": "steps.hooks.pyinfra_patches",
    "steps.slot": "steps.service.control",
    "steps.sources": "steps.resolve.sources",
    "steps.staging": "steps.install.staging",
    "steps.status": "steps.service.status",
    "steps.sudo": "steps.ssh.sudo",
    "steps.summary": "steps.hooks.summary",
    "steps.surveying": "steps.context.survey",
    "steps.transfer": "steps.install.transfer",
    "steps.trials": "steps.workloads.tune_host",
    "steps.tuning": "steps.workloads.tune",
    "steps.turns": "steps.deploy.host_update",
    "steps.undoing": "steps.deploy.revert_host",
    "steps.worker": "steps.rpc.worker",
}

# By a module's path of today: `name`, `Class.member` or `function(argument)` as it was, and the
# name that it has now. `module:name` is in another module. What is not a string lives on here.
# `Class.method(*)` lists the arguments in their old order.
RENAMED: dict[str, dict[str, Any]] = {
    "cli.load.target": {"first_model": _first_model},
    "probe.layout": {
        "read_text": "probe.files:read_text",
        "read_json": "probe.files:read_json",
        "link_name": "probe.files:link_name",
        "finished_items": "probe.files:finished_items",
        "draft_of": "probe.files:draft_of",
        "exports": "probe.files:exports",
        "read_exports": "probe.files:read_exports",
        "digest_of": "probe.files:digest_of",
        "items_of": "probe.records:items_of",
        "listens": "probe.records:listens",
    },
    "probe.service.logs": {"mask": "probe.masking:mask", "spellings": "probe.masking:spellings"},
    "probe.survey": {
        "MAX_TEXT_BYTES": "probe.host.models:MAX_TEXT_BYTES",
        "file_digest": "probe.service.damage:file_digest",
    },
    "agent.host.system": {"processes": "probe.commands:processes"},
    "steps.context.jobs": {"run_job": _run_job},
    "agent.background.jobs": {"work": "agent.background.worker:work"},
    "agent.rpc.registry": {"ASIDE": "CONCURRENT"},
    "agent.rpc.wire": {"serve(verbs)": "handlers", "serve(aside)": "concurrent"},
    "agent.storage.store": {"Draft": "PartialDownload"},
    "engines.base": {"Launch.__init__(doubts)": "warnings", "Launch.doubts": "warnings"},
    "engines.fastdeploy.speculation": {"speculation_doubts": "speculation_warnings"},
    "engines.flags": {"FlagSet.doubts": "warnings"},
    "engines.settings": {"revision_doubts": "revision_warnings"},
    "errors": {"Doubt": "SettingWarning"},
    "fleet.load": {"FleetFile.warnings(doubts)": "warnings"},
    "fleet.parsing.document": {
        "decode": "fleet.parsing.text:decode",
        "Document.__init__(doubts)": "likely_typos",
        "Document.doubts": "likely_typos",
    },
    "fleet.parsing.typos": {"doubt_about": "warning_about"},
    "fleet.schema.workloads": {"Check": "fleet.schema.quality:Check"},
    "fleet.schema.spec": {
        "Accelerator": "fleet.schema.groups:Accelerator",
        "DriverVersion": "fleet.schema.groups:DriverVersion",
        "Repository": "fleet.schema.groups:Repository",
        "Ssh": "fleet.schema.groups:Ssh",
        "Rollout": "fleet.schema.rollout:Rollout",
        "Share": "fleet.schema.rollout:Share",
        "PythonVersion": "fleet.schema.runtime:PythonVersion",
        "Runtime": "fleet.schema.runtime:Runtime",
        "MAX_PROMPTS": "fleet.schema.workloads:MAX_PROMPTS",
        "Batch": "fleet.schema.workloads:Batch",
        "Check": "fleet.schema.quality:Check",
        "Limits": "fleet.schema.workloads:Limits",
        "Workload": "fleet.schema.workloads:Workload",
    },
    "plan.gateway.routing": {"Front": "Listener", "Member": "Backend"},
    "plan.host.survey": {
        "SeenReplica": "ObservedReplica",
        "SeenGateway": "ObservedGateway",
        "SeenService": "ObservedService",
    },
    "plan.release.deployments": {
        "Deployment.__init__(blueprint)": "spec",
        "Deployment.blueprint": "spec",
        "Deployment.stored_items": property(_stored_items),
        "Deployment.lacks": _lacks,
    },
    "plan.release.drift": {"MAX_NAMED": "probe.service.damage:MAX_NAMED"},
    "plan.release.spec": {"Blueprint": "ReleaseSpec"},
    "plan.rollout.rollback": {"Way": "RollbackPlan", "way_back": "plan_rollback"},
    "plan.validate.checks": {
        "check_sharing(blueprints)": "specs",
        "check_blueprint": "check_spec",
        "check_spec(blueprint)": "spec",
        "check_ports(blueprint)": "spec",
        "check_host": _check_host,
        "check_runtime_path": _check_runtime_path,
    },
    "plan.workloads.batches": {"BatchBlueprint": "BatchSpec", "find_room(blueprint)": "spec"},
    "plan.workloads.benches": {"rig_settings": "runner_settings"},
    "plan.workloads.tuning": {"TrialBlueprint": "TrialSpec"},
    "probe.jobs.bench": {"bench(subject)": "target", "harness(subject)": "target"},
    "probe.jobs.target": {"Subject": "Target", "Target.rig": "runner"},
    "probe.jobs.tasks": {
        "ready(subject)": "target",
        "ask(subject)": "target",
        "sample(subject)": "target",
        "verify(subject)": "target",
        "warm_up(subject)": "target",
        "benchmark(subject)": "target",
        "run_task(subject)": "target",
    },
    "probe.llm.client": {"RESERVED_FIELDS": "probe.service.endpoint:RESERVED_FIELDS"},
    "probe.llm.ready": {"BAD_REQUEST": "probe.llm.client:BAD_REQUEST"},
    "probe.loadgen.runner": {"Rig": "LoadRunner"},
    "probe.loadgen.scenarios": {
        "Benchmark.__init__(rig)": "runner",
        "Benchmark.rig": "runner",
        "MAX_RETREATS": "MAX_BACKOFFS",
    },
    "probe.loadgen.warmup": {"warm_up(rig)": "runner"},
    "probe.loadgen.workers": {"PULSE_SECONDS": "HEARTBEAT_SECONDS", "Pulse": "Heartbeat"},
    "probe.loadgen.other_traffic": {"Lookout": "TrafficMonitor"},
    "probe.loadgen.sampler": {"Seen": "Observations"},
    "results.analysis.verdicts": {
        "Verdict.__init__(doubts)": "warnings",
        "Verdict.doubts": "warnings",
    },
    "results.service_result": {"Standing": "ServiceResult"},
    "results.storage.folder": {
        "find_results(standing)": "result",
        "earlier_folder(standing)": "result",
        "service_folder(standing)": "result",
        "write_summary(standing)": "result",
        "summary_of(standing)": "result",
    },
    "results.terminal.curl": {"curl_line(standing)": "result"},
    "results.terminal.table": {
        "tokens_per_second": _tokens_per_second,
        "print_standings": "print_results",
        "print_results(standings)": "service_results",
        "proof_lines(standing)": "result",
    },
    "steps.context.agent_client": {"Agent.call(verb)": "request"},
    "steps.context.run": {
        "Run.once": _once,
        "Run.__init__(*)": _RUN_FIELDS,
        "T": "steps.context.tasks:T",
        "Item": "steps.context.tasks:Item",
        "Refusal": "PreflightError",
        "Run.__init__(standings)": "service_results",
        "Run.standings": "service_results",
        "HostPlan.standing": "result",
    },
    "steps.context.server": {"Server.probe": _probe_server, "Server.standing": "result"},
    "steps.deploy.coordinator": {
        "conduct": "coordinate",
        "coordinate(turn_of)": "update_of",
        "Conductor": "Coordinator",
        "Coordinator.__init__(turns)": "updates",
        "Coordinator.turns": "updates",
        "Coordinator.revise(turn)": "update",
    },
    "steps.deploy.host_update": {
        "Move": "ServiceAction",
        "ServiceAction.slot": "control",
        "ServiceAction.bring_back": "start",
        "Turn": "HostUpdate",
        "HostUpdate.__init__(moves)": "actions",
        "HostUpdate.moves": "actions",
        "HostUpdate.take": _take,
        "in_waves(slots)": "controls",
        "at_door": "on_gateway",
        "on_gateway(door)": "gateway",
        "require_steady(slot)": "control",
    },
    "steps.deploy.restart": {
        "roll_back": "steps.deploy.rollback:roll_back",
        "Revival": "Restart",
        "Restart.slot": "control",
        "Restart.bring_back": "start",
    },
    "steps.deploy.revert_fleet": {
        "Retreat": "FleetRevert",
        "FleetRevert.put_back": _put_back,
        "FleetRevert.carry_out(doors)": "gateways",
    },
    "steps.deploy.revert_host": {
        "Undoing": "HostRevert",
        "HostRevert.__init__(slots)": "controls",
        "HostRevert.carry_out": _revert_host,
    },
    "steps.deploy.start": {
        "ProvingStep": "Gate",
        "Task": "Deploy",
        "Deploy.slot": "control",
        "Deploy.bring_back": "start",
        "Retirement": "Decommission",
        "Decommission.slot": "control",
        "Decommission.bring_back": "start",
        "start_order": "start_request",
    },
    "steps.driver.packages": {"Order": "PackageChanges"},
    "steps.gateway.controller": {"Door": "GatewayController", "GatewayController.admit": "enable"},
    "steps.gateway.discovery": {"doors": "gateways", "door_of": "gateway_of"},
    "steps.hooks.summary": {"show_standings": "show_results"},
    "steps.install.artifacts": {
        "conda_parcel": "conda_artifact",
        "wheels_parcel": "wheels_artifact",
        "image_parcel": "image_artifact",
        "model_parcel": "model_artifact",
        "supervisord_parcel": "supervisord_artifact",
        "uv_parcel": "uv_artifact",
    },
    "steps.install.distribution": {"deliver(parcel)": "artifact"},
    "steps.install.transfer": {
        "send_files": _send_files,
        "Parcel": "Artifact",
        "upload(parcel)": "artifact",
    },
    "steps.quality.baselines": {"measure_baseline(slot)": "control"},
    "steps.resolve.servers": {"blueprint_of": "spec_of", "server_of(blueprint)": "spec"},
    "steps.rpc.connection": {
        "LinkLost": "ConnectionLost",
        "Link": "Connection",
        "Connection.call(verb)": "request",
    },
    "steps.rpc.worker": {"work(verb)": "request"},
    "steps.service.control": {
        "slot_of": "control_of",
        "open_slots": "unfinished",
        "Slot": "ServiceControl",
        "ServiceControl.standing": "result",
        "ServiceControl.door": "gateway",
        "ServiceControl.call": _call_service,
        "ServiceControl.probe": _probe_checkpoint,
        "ServiceControl.admit": "enable",
    },
    "steps.service.evidence": {"bring_home": "fetch_files", "bring_evidence": "fetch_evidence"},
    "steps.ssh": {"DEFAULT_KNOWN_HOSTS": "steps.ssh.routes:DEFAULT_KNOWN_HOSTS"},
    "steps.workloads.batch_host": {"Share": "BatchShard"},
    "steps.workloads.tune_host": {"Loan": "TuneLease", "TuneLease.slot": "control"},
}
