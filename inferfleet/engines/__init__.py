"""How each engine is started. A new engine is one file and one line here."""

from inferfleet.engines import command, llamacpp
from inferfleet.engines.base import Engine, Launch, Placement

__all__ = ["ENGINES", "Engine", "Launch", "Placement"]

ENGINES: dict[str, Engine] = {
    "command": command.ENGINE,
    "llamacpp": llamacpp.ENGINE,
}
