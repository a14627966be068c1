"""The order in which hosts are switched, and what a gateway's clients see of it."""

from tests.support.memory.fleet import Fleet


def turn(host, old="old", new="new"):
    steps = ("is drained", f"stops {old}", f"starts {new}", "is admitted")
    return [f"{host} {step}" for step in steps]


def test_a_canary_goes_alone_and_a_wave_goes_together(serving):
    fleet = serving(4, gateway=True)

    fleet.release("new", rollout={"wave": "50%"})
    done = fleet.serve()

    assert fleet.events[:4] == turn("node1")
    assert sorted(fleet.events[4:6]) == ["node2 is drained", "node3 is drained"]
    assert sorted(fleet.events[4:12]) == sorted(turn("node2") + turn("node3"))
    assert fleet.events[12:] == turn("node4")
    assert "Wave 2 of 3: node2, node3" in done.output
    assert fleet.lost_requests == []
    fleet.assert_whole("new")


def test_a_second_run_only_surveys(serving):
    fleet = serving(2, gateway=True)

    fleet.serve()

    assert {step for _, step in fleet.requests} <= {
        "answer_at_once",
        "survey",
        "put_code",
        "routes",
    }


def test_a_dry_run_names_each_wave_and_changes_nothing(serving):
    fleet = serving(2)

    fleet.release("new")
    planned = fleet.pyinfra("serve", "--dry")

    assert f"(replaces {fleet['node2'].link('current')}), in wave 2 of 2" in planned.output
    assert fleet.events == []


def test_a_host_that_serves_nothing_goes_before_the_canary(serving):
    fleet = serving(2)
    fleet.pyinfra("stop", "-y", "--limit", "node2")
    assert fleet.running() == ["old", None]

    fleet.release("new")
    fleet.serve()

    assert fleet.events == ["node2 starts new", "node1 stops old", "node1 starts new"]


def test_groups_go_side_by_side_and_a_failure_in_one_puts_back_both(folder):
    fleet = Fleet(folder, hosts=3)
    fleet.groups = {"pool": {"hosts": ["node1", "node2"]}, "spare": {"hosts": ["node3"]}}

    def write(note, **faults):
        fleet.write(llm=fleet.service(note), two=fleet.service(note, group="spare", **faults))

    write("old")
    assert "Wave" not in fleet.serve().output
    write("new", exits_at_start=1, only_on="node3")
    failed = fleet.serve(status=1)

    assert "Wave 1 of 2: node1, node3" in failed.output
    assert fleet.starts() == [["old", "new", "old"], ["old"], ["old", "new", "old"]]


def test_a_stream_that_outlasts_the_drain_is_cut_with_a_warning(serving):
    fleet = serving(2, gateway=True)

    fleet.release("new", rollout={"drain_timeout": 1})
    done = fleet.serve("--limit", "node1")

    assert "cutting 1 request that outlasted rollout.drain_timeout, 1 s." in done.output
    assert fleet.lost_requests == ["a stream from node1 was cut"]
    assert (fleet.running(), fleet.admitted()) == (["new", "old"], [True, True])


def test_without_a_gateway_a_stream_under_way_is_waited_for(serving):
    fleet = serving()
    fleet.at("open_checkpoint", lambda: fleet["node1"].engine().stream_for(5))

    fleet.release("new")
    fleet.serve()

    assert fleet.lost_requests == []


def test_a_key_is_rotated_in_waves_and_a_failed_rotation_is_undone(serving):
    def keys():
        return [host.engine().key for host in fleet.hosts]

    fleet, second = serving(4, gateway=True), 'second"#%[\\$key'
    fleet.env["LLM_KEY"] = second
    assert "~ secret API_KEY" in fleet.pyinfra("serve", "--dry").output
    halfway = fleet.serve("--limit", "node1")
    fleet.start_clients()
    fleet.env["LLM_KEY"] = "third-key"
    fleet.release("bad", garbles="always", only_on="node4", rollout={"wave": 3})
    fleet.serve(status=1)

    assert (fleet.clients, fleet.lost_requests) == (["first-key", second], [])
    assert "accepts the old key while a host still has it" in halfway.output
    accepted = map(fleet.gateway.accepts, ("first-key", second, "third-key"))
    assert list(accepted) == [True, True, False]
    assert keys() == [second, *["first-key"] * 3]

    fleet.env["LLM_KEY"], fleet.clients = second, [second]
    fleet.release("old", rollout={"wave": 2})
    rotated = fleet.serve("-vvv")

    assert fleet.lost_requests == []
    assert "Wave 2 of 2: node3, node4" in rotated.output
    assert keys() == [second] * 4
    assert list(map(fleet.gateway.accepts, ("first-key", second))) == [False, True]
    assert second not in rotated.output
    files = (path for path in (fleet.folder / "hosts").rglob("*") if path.is_file())
    assert [path for path in files if b"first-key" in path.read_bytes()] == []
