"""Gaudi replicas that run on other cards than they were given, or that might."""

from collections.abc import Iterator

from inferfleet.accelerators.base import listed
from inferfleet.errors import Problem
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.deployments import Deployment
from inferfleet.probe.devices.cards import table
from inferfleet.probe.devices.usage import NEEDS_SYSTEMD, describe


def strays(host: Survey, name: str) -> str | None:
    """Says which replicas of a running service are on the wrong cards, if any are."""
    return describe(host.service(name).cards, host.system.taken_cards.get(name, []))


def confinement_problems(deployment: Deployment) -> Iterator[Problem]:
    if problem := obstacle(deployment):
        yield problem
    elif deployment.start_reason and _is_unconfined(deployment):
        cause = f"{deployment.spec.name} may take any free cards, and fails its start if so."
        yield Problem("cards", cause, NEEDS_SYSTEMD, is_error=False)


def obstacle(deployment: Deployment) -> Problem | None:
    """Why a service on the wrong cards must not be stopped: it would not get its own."""
    host, spec = deployment.host, deployment.spec
    if not (fault := strays(host, spec.name)) or deployment.new_driver:
        return None
    if _is_unconfined(deployment) and not deployment.start_reason:
        return Problem("cards", f"{fault}.", NEEDS_SYSTEMD)
    freed = all_cards(host.system.taken_cards[spec.name])
    if held := sorted(all_cards(spec.cards).intersection(spec.hardware.busy) - freed):
        cause = f"{fault}, and something else is using {listed(held)}."
        return Problem("cards", cause, "Run stop for this host, and then serve.")
    return None


def _is_unconfined(deployment: Deployment) -> bool:
    """HLS_MODULE_ID names one card. Hiding the others from a process requires root."""
    host, launch = deployment.host, deployment.launches[0]
    if host.supervisor == "systemd" or "HABANA_VISIBLE_MODULES" not in launch.env:
        return False
    on_host = table(host.machine["cards"]["output"], "module_id")
    return 1 < len(deployment.spec.cards[0]) < len(on_host)
