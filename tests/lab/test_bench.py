import json

import pytest

from tests.lab import observe
from tests.support import accelerated
from tests.support.controller import json_lines

pytestmark = pytest.mark.lab

HARNESS = """\
mkdir out; echo "$@ $(id -un)" > out/ran.txt; echo "$OPENAI_API_KEY" | tee out/key.txt
ln -s /etc/shadow out/shadow.txt; ln -s /etc out/etc; mkfifo out/pipe.txt; touch unwanted.txt
sleep 600 &
exit "$3"
"""


@pytest.fixture
def with_cards(hosts):
    for host in hosts:
        accelerated.dress(host, "nvidia", cards=2)
    yield hosts
    for host in hosts:
        accelerated.undress(host)


def test_bench_finds_the_slow_host_and_restarts_nothing(with_cards, fleet_of):
    controller, (fast, _, slow) = fleet_of(with_cards), with_cards
    controller.group["accelerator"] = {"kind": "nvidia"}
    args = {"per-token": 0.05, "slower": 1.6, "only-on": slow.name}
    controller.write(args=args, replicas=2)
    assert "Run serve first" in controller.pyinfra("bench", "-y", status=1).output
    controller.serve()
    (controller.folder / "asked.jsonl").write_text('{"prompt": "a private question"}')
    # Each repeat lasts long enough for two samples of power.
    workload = {"output_tokens": 6, "concurrency": 2, "requests": 20}
    bench = {"repeats": 2, "sweep": False, "prompts": "asked.jsonl", "api": "chat"}
    controller.write(args=args, replicas=2, workload=workload, bench=bench)

    measured = controller.pyinfra("bench", "-y")

    assert f"{slow.address} is a straggler" in measured.stdout
    assert "All hosts: card 1 was throttled." in measured.stdout
    assert [len(observe.starts(host)) for host in with_cards] == [1, 1, 1]
    assert observe.requests(fast)[-1]["messages"][0]["content"].endswith("a private question")
    summary, folder = controller.summary(fast.address), controller.results(fast.address)
    assert (summary["completed"], summary["total_output_tokens"]) == (80, 480)
    assert (summary["other_traffic"], summary["telemetry"]["peak_temperature_c"]) == (False, 61)
    joules = summary["telemetry"]["joules_per_token"]
    assert joules == pytest.approx(2 * 300 / summary["output_throughput"])
    assert len(json_lines(folder / "replica-1/requests.jsonl")) == 40
    assert "Power of a host" in (controller.runs()[-1] / "report.html").read_text()
    assert controller.shell("grep -rl private results || true") == ""


def test_a_command_of_the_users_runs_as_the_engine_and_only_its_files_come_home(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.env["LLM_KEY"] = "harness-key"
    (controller.folder / "harness.sh").write_text(HARNESS)

    def write(status):
        command = ["sh", "harness.sh", "{url}", "$(id) {model_id}", status]
        bench = {"command": command, "files": "harness.sh", "collect": "out"}
        controller.write(api_key={"env": "LLM_KEY"}, bench=bench)

    write("0")
    controller.serve()

    controller.inferfleet("bench", "-y")

    folder = controller.results(host.address) / "replica-0"
    assert {path.name: path.read_text() for path in folder.glob("command/**/*.*")} == {
        "ran.txt": f"http://127.0.0.1:{controller.port} $(id) scripted 0 inferfleet\n",
        "key.txt": "***\n",
    }
    assert (folder / "command.log").read_text() == "***\n"
    assert host.run("pgrep -f 'sleep [6]00'", check=False) == ""
    write("7")
    assert "bench.command exited with 7" in controller.inferfleet("bench", "-y", status=1).output


def test_collect_brings_a_failure_home_and_then_only_what_is_new(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write()
    controller.serve()
    controller.write(args={"exit-at-start": 1})
    controller.serve(status=1)
    controller.shell("rm -r results")
    before = observe.files(host)

    collected = controller.pyinfra("collect", "-y")

    first = controller.results(host.address)
    assert 'failed gate "start"' in collected.output
    assert "no card has enough free memory" in (first / "failed/replica-0/engine.log").read_text()
    assert json.loads((first / "summary.json").read_text())["completed"] == 8
    assert observe.files(host) == before
    assert "Nothing is new." in controller.pyinfra("collect", "-y").output
    assert len(controller.runs()) == 1

    host.run(f"systemctl restart {observe.UNIT}")
    assert observe.answers(host, controller.port)
    controller.pyinfra("collect", "-y")

    old, new = first / "replica-0", controller.results(host.address) / "replica-0"
    assert (new / "requests.jsonl").samefile(old / "requests.jsonl")
    assert (new / "engine.log").read_text().count("scripted engine starting") == 2
    assert (old / "engine.log").read_text().count("scripted engine starting") == 1
