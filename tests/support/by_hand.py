"""Gives lab hosts a llama.cpp and a model of their own, as a user without inferfleet has."""

from tests.support.controller import MODEL

PROGRAM, WEIGHTS = "/srv/llama/bin/llama-server", "/srv/llama/model.gguf"


def install_llamacpp(controller, hosts):
    """A deploy fetches and converts them, and is then removed."""
    workload = {"input_tokens": 4, "output_tokens": 2, "concurrency": 1, "requests": 1}
    ours = {"command": None, "files": None, "checks": [], "rollout": None, "workload": workload}
    controller.write(engine="llamacpp", model=MODEL, args={"threads": 1}, **ours)
    controller.serve()
    for host in hosts:
        host.run("cp -a /opt/inferfleet/runtimes/llamacpp-* /srv/llama")
        host.run(f"cp /opt/inferfleet/models/*/model.gguf {WEIGHTS}")
    controller.pyinfra("remove", "-y")
