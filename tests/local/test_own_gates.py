"""A lab folder's own gates: what they can do, and that no command skips them unasked."""

import json

from tests.support.controller import PROJECT

GATE = """
def mine(llm):
    body = {"model": llm.model, "prompt": "Hi", "max_tokens": 1}
    replies = llm.request("/v1/completions", body)
    seen = {
        "said": [reply.json()["choices"][0]["text"] for reply in replies],
        "keyless": llm.request("/v1/models", headers={"authorization": None})[0].status,
        "method": llm.request("/v1/models", method="DELETE")[0].status,
        "host": llm.host,
        "urls": llm.urls,
        "secrets": llm.run("cat ../../secrets.env"),
        "argv": llm.run(["echo", "$HOME; ls"]),
    }
    pathlib.Path("seen.json").write_text(json.dumps(seen))
    llm.run("test ! -e " + shlex.quote(os.path.abspath("refuse")) + " || { echo no; exit 7; }")

"""


def test_a_gate_sends_any_request_runs_commands_and_is_never_skipped(local):
    stock = (PROJECT / "deploys/serve.py").read_text()
    (own := local.folder / "deploys/serve.py").parent.mkdir()
    own.write_text(f"{stock}\n# Only a comment.")
    local.env["LLM_KEY"] = "sesame-1234"
    local.write(api_key={"env": "LLM_KEY"})
    local.inferfleet("serve", "-y")
    edited = stock.replace("plan = ", f"import json, os, pathlib, shlex\n{GATE}plan = ")
    own.write_text(edited.replace("steps.benchmark]", "mine]"))

    for command in ("serve", "undrain"):
        refusal = local.inferfleet(command, "-y", status=1).output
        assert "add --playbook deploys/serve.py. To skip it, add --builtin." in refusal
    local.inferfleet("serve", "-y", "--builtin")
    assert not (local.folder / "seen.json").exists()
    local.inferfleet("serve", "-y", "--playbook", "deploys/serve.py")

    assert json.loads((local.folder / "seen.json").read_text()) == {
        "said": ["Paris"],
        "keyless": 401,
        "method": 501,
        "host": "@local",
        "urls": [f"http://127.0.0.1:{local.port}"],
        "secrets": "export API_KEY=***\n",
        "argv": "$HOME; ls\n",
    }
    local.inferfleet("drain", "-y", "--limit", "@local", "--reason", "[a] = 1")
    (local.folder / "refuse").touch()
    failed = local.inferfleet("undrain", "-y", "--playbook", "deploys/serve.py", status=1).output
    assert "its command exited with 7: no" in failed
    assert 'stopped at gate "mine"' in failed
    assert "out of service: [a] = 1" in local.inferfleet("status").stdout
