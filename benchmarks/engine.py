"""Serves real vLLM on this machine's CPU, through the real playbook."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tests.support import vllm_build
from tests.support.controller import PROJECT, Controller


@contextmanager
def serving(**settings: Any) -> Iterator[Controller]:
    """inventories/vllm-cpu.yaml, as the service llm. `settings` are laid over it."""
    service = yaml.safe_load((PROJECT / "inventories/vllm-cpu.yaml").read_text())["services"][
        "smol"
    ]
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(Path(folder), ["@local"])
        runtime = {"path": str(vllm_build.environment(vllm_build.SERVING))}
        args = service.get("args", {}) | settings.pop("args", {})
        ours = {"group": "pool", "runtime": runtime, "port": controller.port, "args": args}
        controller.write_services(llm=service | ours | settings)
        try:
            controller.serve()
            yield controller
        finally:
            controller.pyinfra("remove", "-y")
