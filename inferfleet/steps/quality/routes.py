"""The gate `routes`: what the previous release answered, this one must answer too."""

from collections.abc import Mapping
from typing import Any

from inferfleet.probe.jobs import tasks
from inferfleet.probe.llm.client import Dialect
from inferfleet.steps.context.gate_failure import gate
from inferfleet.steps.context.server import Server

# The others never embed while they generate.
_MAY_ALSO_EMBED = ("command", "llamacpp")


def routes_to_try(engine: str, dialect: Mapping[str, Any]) -> list[str]:
    """A server that only embeds or reranks has one route, which every other gate uses."""
    asked = Dialect(**dialect)
    if asked.task != "generate" or asked.prompts == "ids as text":
        return []
    return ["chat", "completions", *(["embeddings"] if engine in _MAY_ALSO_EMBED else [])]


def answered(errors: list[dict[str, str | None]]) -> list[str]:
    """The routes that every replica has answered."""
    return [route for route in errors[0] if not any(one[route] for one in errors)]


def check_routes(server: Server, when: str = "") -> None:
    service, before, dialect = server.service, server.before, server.proof["dialect"]
    if not (routes := routes_to_try(service.engine, dialect)):
        return
    earlier = before.proof.get("routes", []) if before and before.proof else []
    required = [route for route in earlier if route not in service.rollout.drops_routes]
    with gate("routes"):
        routes = list(dict.fromkeys([*routes, *required]))
        errors = server.jobs.remote(tasks.try_routes, "asking")(dialect, routes, required)
        lost = [(n, route) for n, one in enumerate(errors) for route in required if one[route]]
        if before and lost:
            replica, route = lost[0]
            raise server.failure_of(
                replica,
                f"{when}it does not answer on the {route} route, as release {before.release} did: "
                f"{errors[replica][route]}\nIf that is meant, set rollout.drops_routes: [{route}].",
            )
    server.proof["routes"] = answered(errors)
