"""How each engine is started. A new engine is one file and one line here."""

from inferfleet.engines import command, fastdeploy, llamacpp, sglang, tgi, vllm
from inferfleet.engines.base import Engine, Installed, Launch, Needs, Offline, Placement

__all__ = ["ENGINES", "Engine", "Installed", "Launch", "Needs", "Offline", "Placement"]

ENGINES: dict[str, Engine] = {
    "command": command.ENGINE,
    "fastdeploy": fastdeploy.ENGINE,
    "llamacpp": llamacpp.ENGINE,
    "sglang": sglang.ENGINE,
    "tgi": tgi.ENGINE,
    "vllm": vllm.ENGINE,
}
