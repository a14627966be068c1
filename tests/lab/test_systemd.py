"""Releases under systemd, over SSH, with the scripted engine."""

import json
import time

import pytest

from tests.lab import observe
from tests.support.controller import AWKWARD
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab


def test_a_second_run_changes_nothing_and_one_setting_restarts_once(hosts, fleet_of):
    controller = fleet_of(hosts)
    controller.write()
    bare = [observe.files(host) for host in hosts]
    planned = controller.pyinfra("serve", "--dry")
    assert planned.output.count("(first install)") == 3
    assert [observe.files(host) for host in hosts] == bare
    assert controller.runs() == []

    controller.serve()
    old = observe.link(hosts[0], "current")
    served = [observe.files(host) for host in hosts]
    commands = [observe.ssh_commands(host) for host in hosts]
    again = controller.serve()
    assert [observe.ssh_commands(host) - 1 for host in hosts] == commands
    # The engine notes every start and every request in a file, so this covers those too.
    assert [observe.files(host) for host in hosts] == served
    assert again.row(hosts[0].address)[-1] == f"results/{controller.runs()[0].name}"
    assert len(controller.runs()) == 1

    # As on a host from before there was such a rule.
    rule = hosts[0].path("/etc/needrestart/conf.d/inferfleet.conf")
    rule.unlink()
    assert controller.pyinfra("serve", "--dry").output.count("will keep needrestart") == 1
    controller.serve()
    assert "$nrconf{override_rc}{qr(^inferfleet-)} = 0;" in rule.read_text().splitlines()
    assert len(observe.starts(hosts[0])) == 1
    served = [observe.files(host) for host in hosts]

    controller.write(args={"note": "changed"})
    planned = controller.pyinfra("serve", "--dry")
    assert planned.output.count(f"(replaces {old})") == 3
    assert [observe.files(host) for host in hosts] == served

    controller.serve()
    for host in hosts:
        assert [start["argv"][-1] == "changed" for start in observe.starts(host)] == [False, True]
        assert observe.link(host, "previous") == old
        assert f"release {observe.link(host, 'current')} of llm" in planned.output

    controller.pyinfra("remove", "-y")
    assert not hosts[0].path("/etc/needrestart").exists()


@pytest.mark.parametrize("status", [0, 1])
def test_an_engine_that_cannot_start_fails_the_run_with_its_own_words(hosts, fleet_of, status):
    controller = fleet_of(hosts[:2], user="root")
    controller.write(args={"exit-at-start": status}, rollout=None)

    # The default ready_timeout is an hour, so this ends only by noticing the exit.
    failed = controller.serve(status=1)

    assert failed.output.count(f"the engine exited (exit status {status})") == 1
    assert "error: no card has enough free memory" in failed.output
    for host in hosts[:2]:
        log = controller.results(host.address) / "replica-0/engine.log"
        assert "shutting down part 39" in log.read_text()
        assert observe.unit(host, "ActiveState") == "inactive"
    assert controller.record()["outcome"] == "failed"


def test_a_missing_program_is_named(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    controller.write(command=["no-such-server"])

    assert "no-such-server: not found" in controller.serve(status=1).output


def test_one_host_that_fails_does_not_hide_behind_the_others(hosts, fleet_of):
    controller = fleet_of(hosts[:2])
    script = f'test $(hostname) = {hosts[1].name} && exit 7; exec python3 engine.py --port "$0"'
    controller.write(command=["sh", "-c", script, "{port}"])

    outcome = controller.serve("--parallel", "1", status=1)

    assert [outcome.row(host.address)[3] for host in hosts[:2]] == ["serving", "failed"]
    assert f"{hosts[1].address}: llm: the engine exited (exit status 7)" in outcome.output
    assert controller.summary(hosts[0].address)["completed"] == 8


def test_a_host_that_cannot_be_staged_leaves_every_old_server_running(hosts, fleet_of):
    controller = fleet_of(hosts[:2])
    controller.write()
    controller.serve()
    (controller.folder / "model/weights.bin").write_bytes(b"other weights")
    # Deeper than the checks look, so that it is the staging that fails.
    releases = "/opt/inferfleet/services/llm/releases"
    hosts[1].run(f"mount --bind -o ro {releases} {releases}")
    try:
        failed = controller.serve(status=1)
    finally:
        hosts[1].run(f"umount {releases}")

    assert "Read-only file system" in failed.output
    assert f"{hosts[0].address}: not switched, because {hosts[1].address} failed" in failed.output
    assert [len(observe.starts(host)) for host in hosts[:2]] == [1, 1]


def test_stop_lasts_through_a_reboot_and_serve_undoes_it(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write(replicas=2, args={"worker": True})
    controller.serve()
    assert controller.inferfleet("status").row(host.address)[3] == "serving"

    controller.inferfleet("stop", "-y")
    assert host.run("pgrep -u inferfleet", check=False) == ""
    assert controller.inferfleet("status", status=1).row(host.address)[3] == "stopped"
    host.reboot()
    host.run("systemctl is-system-running --wait", check=False)
    assert observe.unit(host, "ActiveState") == "inactive"

    controller.serve()
    assert controller.summary(host.address)["completed"] == 2 * 8
    controller.write(replicas=1)
    controller.serve()
    units = host.run("systemctl list-units --all --plain --no-legend 'inferfleet*'")
    assert [line.split()[0] for line in units.splitlines()] == [
        observe.UNIT,
        "inferfleet.watchdog.service",
    ]


def test_edits_on_the_host_are_put_right(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write()
    controller.serve()
    edits = {
        "echo '# mine' >>/etc/systemd/system/inferfleet-llm@.service": "were changed",
        f"systemctl disable {observe.UNIT}": "it is disabled",
    }
    for edit, reason in edits.items():
        host.run(edit)
        assert reason in controller.serve().output
    assert observe.unit(host, "UnitFileState") == "enabled"
    assert "# mine" not in host.run(f"systemctl cat {observe.UNIT}")


def test_text_reaches_the_engine_unchanged_and_secrets_reach_nobody_else(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.env.update(LLM_KEY="sesame-1234", TOKEN=(token := f"hush'{AWKWARD}hush"))
    env = {"TEXT": AWKWARD, "TOKEN": {"env": "TOKEN"}}
    args = {"leak": True, "note": AWKWARD}
    script = 'echo "$TOKEN"; python3 -c "import os; print(os.environb)"; exec "$@"'
    (controller.folder / AWKWARD).write_text("attached")
    controller.write(
        command=["sh", "-c", script, "-", *controller.service()["command"]],
        args=args,
        env=env,
        files=["engine.py", AWKWARD],
        api_key={"env": "LLM_KEY"},
        bind="0.0.0.0",
    )

    served = controller.serve("-vvv", "--debug")

    start = observe.starts(host)[0]
    assert (start["argv"][-1], start["env"]["TEXT"]) == (AWKWARD, AWKWARD)
    assert (start["env"]["API_KEY"], start["env"]["TOKEN"]) == ("sesame-1234", token)
    assert host.path(f"{observe.SERVICE}/work/0/{AWKWARD}").is_symlink()
    assert host.run(f"stat -c '%a %U' {observe.SERVICE}/secrets.env") == "600 inferfleet"
    elsewhere = host.run(f"journalctl; ps -eo args; systemctl show {observe.UNIT}") + served.output
    assert "key is ***" in elsewhere
    assert "sesame" not in elsewhere
    assert "hush" not in elsewhere
    holders = host.run("grep -rl sesame /opt /etc /tmp /var/log --exclude=starts.log")
    assert holders == f"{observe.SERVICE}/secrets.env"
    assert "ssh" not in served.curl_line
    assert "Paris" in json.loads(controller.shell(served.curl_line))["choices"][0]["text"]

    # The filter is held up until systemd has seen the engine die.
    pid, shown = start["pid"], f"systemctl show --value --property=MainPID {observe.UNIT}"
    host.run(
        f"filter=$(pgrep -u inferfleet -f masking.py); kill -STOP $filter; "
        f"echo last words >/proc/{pid}/fd/1; kill -9 {pid}; "
        f"while [ $({shown}) = {pid} ]; do :; done; kill -CONT $filter"
    )
    wait_until(lambda: observe.unit(host, "Result") == "exit-code")
    assert "last words\nMain process exited, code=killed" in host.run(
        "journalctl -o cat -t inferfleet-llm"
    )


def test_a_dropped_connection_is_made_again_and_the_benchmark_runs_once(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.write(args={"per-token": 0.15}, checks=None)
    serving = controller.start(controller.playbook_argv("serve", "-y"))
    before_benchmark = 1 + observe.QUESTIONS + observe.WARM_UP
    wait_until(lambda: len(observe.requests(host)) > before_benchmark)

    host.run("pkill -9 -u ops sshd")

    controller.finish(serving)
    time.sleep(0.5)
    assert len(observe.requests(host)) == before_benchmark + 8 + observe.QUESTIONS
    assert controller.summary(host.address)["completed"] == 8


def test_a_user_without_sudo_gets_supervisord_in_their_own_folder(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1], user="guest")
    controller.write()

    served = controller.serve()

    assert "will not come back after a reboot" in served.output
    assert host.run("ps -o user= -p $(pgrep -f '[e]ngine.py')") == "guest"
    assert "Paris" in controller.shell(served.curl_line)
    assert not host.path("/opt/inferfleet").exists()

    controller.pyinfra("remove", "-y")
    assert observe.traces(host) == ""
    assert host.run("find /home/guest /tmp -iname '*inferfleet*' -o -name '*supervis*'") == ""


def test_a_user_without_sudo_cannot_claim_to_have_stopped_a_system_service(hosts, fleet_of):
    controller = fleet_of(hosts[:1])
    controller.write()
    controller.serve()
    controller.group["ssh"]["user"] = "guest"
    controller.write()

    assert "which requires root" in controller.pyinfra("stop", "-y", status=1).output


def test_our_steps_mix_with_stock_operations(hosts, fleet_of, request):
    controller = fleet_of(hosts[:2])
    controller.write()
    playbook = str(request.path.with_name("mixed_playbook.py"))
    try:
        controller.pyinfra(playbook, "-y")
        controller.pyinfra(playbook, "-y")

        for host in hosts[:2]:
            assert host.path("/srv/site/events").read_text() == "staged\nanswered 200\n"
            asked = [request.get("prompt") for request in observe.requests(host)]
            assert asked.count("Name a city.") == 1
        # That playbook measured nothing, so its proof does not satisfy serve.
        assert "without a restart" in controller.serve().output
    finally:
        for host in hosts[:2]:
            host.run("rm -rf /srv/site")
