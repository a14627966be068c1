"""Runs lm-eval on the controller, against a replica that it reaches through SSH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from inferfleet.errors import Failure
from inferfleet.fleet.secrets import read_key
from inferfleet.probe.masking import mask
from inferfleet.probe.records import Proof
from inferfleet.probe.service.endpoint import USUAL_BASE, own_address, under
from inferfleet.results.storage.folder import service_folder, write_text, writing
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.ssh.tunnel import tunnel


def program() -> str:
    """Beside inferfleet, or in an environment of its own."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (found := shutil.which("lm_eval", path=path)):
        raise Failure("lm-eval is not installed. Run: pip install 'lm-eval[api]'")
    return found


def tasks_of(run: Run, name: str) -> list[str]:
    """A file's path starts at the fleet file, or for --tasks at the working folder."""
    service, given = run.file.fleet.services[name], run.data.get("tasks", "")
    if service.task != "generate":
        return []
    folder = Path() if given else service.folder
    tasks = [task.strip() for task in given.split(",")] if given else service.quality.tasks
    files = {task: folder / task for task in tasks if task.endswith((".yaml", ".yml"))}
    for path in (path for path in files.values() if not path.is_file()):
        raise Failure(f"{path}: there is no such file of an lm-eval task.")
    return [str(files[task].absolute()) if task in files else task for task in tasks]


def run_tasks(plan: HostPlan, name: str, proof: Proof) -> dict[str, dict[str, float]]:
    """Each task's scores. lm-eval's own files stay in the run's folder."""
    run, service, manifest = plan.run, plan.services[name], plan.seen.service(name).manifest
    folder = service_folder(run.id, plan.result(name)) / "lm-eval"
    is_chat = proof["dialect"]["chat"] or "chat" in proof.get("routes", ())
    route = under(manifest.get("base_path", USUAL_BASE), f"/v1/{'chat/' * is_chat}completions")
    with run.file.at("services", name):
        key = service.api_key and read_key(service.api_key, "api_key")
    examples = run.data.get("examples") or service.quality.examples
    with tunnel(plan.host, own_address(manifest["bind"]), manifest["ports"][0]) as place:
        model = {
            "model": service.request.get("model") or proof["dialect"]["model"],
            "base_url": f"{'https' if manifest.get('tls') else 'http'}://{place}{route}",
            "num_concurrent": service.load["concurrency"],
            **{"tokenizer_backend": "none", "tokenized_requests": False},
            "verify_certificate": False,
        }
        argv = [
            *(program(), "--model", "local-chat-completions" if is_chat else "local-completions"),
            *("--model_args", json.dumps(model), "--tasks", ",".join(tasks_of(run, name))),
            *("--output_path", str(folder), "--log_samples"),
            *(["--apply_chat_template"] if is_chat else []),
            *(["--limit", str(examples)] if examples else []),
        ]
        # Never the user's own key of OpenAI.
        env = os.environ | {"OPENAI_API_KEY": key or "none"}
        plan.host.log(f"{name}: running lm-eval")
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        done = subprocess.run(argv, env=env, errors="replace", **streams)  # type: ignore[call-overload]
    output = mask(done.stdout, [key] if key else [])
    with writing():
        write_text(folder / "output.log", output)
    if done.returncode or not (files := sorted(folder.glob("**/results_*.json"))):
        last = output.strip().rpartition("\n")[2][:300]
        raise Failure(f"lm-eval failed: {last} See {folder / 'output.log'}.")
    results = json.loads(files[-1].read_bytes())["results"]
    return {
        # Its scores are named METRIC,FILTER.
        task: {
            k.removesuffix(",none"): v for k, v in own.items() if "," in k and isinstance(v, float)
        }
        for task, own in results.items()
    }
