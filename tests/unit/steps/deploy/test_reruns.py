"""What a host remembers between runs, and what is left on it."""

import os


def test_new_checks_need_no_restart_but_a_new_secret_does(fleet):
    host, key = fleet["node1"], {"env": "LLM_KEY"}
    fleet.release("only", api_key=key)
    fleet.serve()
    release = host.link("current")

    fleet.release("only", api_key=key, checks=[{"prompt": "And Italy?", "contains": "Rome"}])
    failed = fleet.serve(status=1)
    assert 'should contain "Rome", but is "Paris word word"' in failed.output
    assert len(host.starts) == 1
    assert fleet.pyinfra("status", "-y", status=1).row("node1")[3] == "unproven"
    assert "has not passed its gates" in fleet.restart(status=1).output

    fleet.env["LLM_KEY"] = "second-key"
    fleet.release("only", api_key=key)
    fleet.serve()
    assert [engine.key for engine in host.starts] == ["first-key", "second-key"]
    assert (host.link("current"), host.link("previous")) == (release, None)


def test_another_controller_fetches_the_results_without_measuring(serving):
    fleet = serving()
    engine = fleet["node1"].engine()
    summary, requests = fleet.summary("node1"), list(engine.requests)
    (fleet.folder / "results").rename(fleet.folder / "elsewhere")

    fleet.serve()
    fleet.serve()

    assert (fleet.summary("node1"), engine.requests) == (summary, requests)
    assert fleet["node1"].starts == [engine]
    assert len(fleet.runs()) == 1


def test_remove_takes_a_renamed_service_but_not_another_fleets(fleet):
    fleet.name = None
    fleet.write(old=fleet.service("ours", port=9001))
    fleet.serve()
    fleet.env["FLEET"] = "other/fleet.yaml"
    (fleet.folder / "other").mkdir()
    fleet.release("theirs", model="../model")
    fleet.serve()

    fleet.env["FLEET"] = "fleet.yaml"
    fleet.write(new=fleet.service("ours", port=9002))
    removed = fleet.pyinfra("remove", "-y")

    assert f"Leaving llm, which is from {fleet.folder}/other/fleet.yaml" in removed.output
    assert os.listdir(fleet["node1"].root / "services") == ["llm"]
    assert (fleet.running(), fleet.running("old")) == (["theirs"], [None])


def test_remove_leaves_what_the_site_keeps_beside_our_models(fleet):
    root, disk = fleet["node1"].root, fleet.folder / "disk"
    (disk / "mine").mkdir(parents=True)
    root.mkdir()
    (root / "models").symlink_to(disk)
    fleet.release("only")
    fleet.serve()
    assert len(list(disk.glob("[!.]*"))) == 2

    fleet.pyinfra("remove", "-y")

    assert os.listdir(disk) == ["mine"]
    assert "will" not in fleet.pyinfra("remove", "--dry").output.partition("Detected")[0]


def test_a_model_on_the_host_is_used_in_place_and_left_there(fleet):
    model = fleet["node1"].folder / "nas model"
    command = ["engine", "--port", "{port}", "--note", "only", "--model", "{model}"]
    fleet.release("only", model=str(model), command=command)
    assert f"{model} is not on the host" in fleet.serve(status=1).output

    model.mkdir()
    (model / "weights").write_text("one")
    fleet.serve()
    (model / "weights").write_text("one, two")
    fleet.serve()
    assert [engine.argv[-1] for engine in fleet["node1"].starts] == [str(model)] * 2

    fleet.pyinfra("remove", "-y")
    assert (model / "weights").read_text() == "one, two"
