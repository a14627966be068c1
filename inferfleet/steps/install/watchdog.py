"""Sets up each host's watchdog. That restarts no engine."""

from functools import partial

from inferfleet.agent.process.watchdog import set_watchdog
from inferfleet.fleet import LOCAL
from inferfleet.plan.monitoring.watchdog import watchdog_fault, watchdog_settings
from inferfleet.probe.records import WatchdogSettings
from inferfleet.steps.context.operations import Change
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.zipapp import code_version


def watchdog_changes(plan: HostPlan) -> list[Change]:
    """A batch or a trial is not listed, and is not watched."""
    names = [server.name for server in servers(plan) if server.name in plan.listed]
    is_current = plan.seen.watchdog.version == code_version()
    return [
        Change(f"set up the watchdog for {name}", partial(_set_up, plan, name))
        for name in names
        if not is_current or fault_of_watchdog(plan, name)
    ]


def fault_of_watchdog(plan: HostPlan, name: str) -> str | None:
    return watchdog_fault(plan.seen, name, _settings(plan, name))


def _settings(plan: HostPlan, name: str) -> WatchdogSettings:
    return watchdog_settings(plan.run.file.fleet, name, plan.accelerator.kind)


def _set_up(plan: HostPlan, name: str) -> None:
    starts_at_boot = plan.agent.remote(set_watchdog)(name, _settings(plan, name), code_version())
    if not starts_at_boot and plan.host.name != LOCAL:
        plan.warn(
            "Its services will not come back after a reboot. Allow this user a crontab, or run "
            "loginctl enable-linger there. Then run inferfleet restart."
        )
