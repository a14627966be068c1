"""The tutorial and the README, word for word: a new environment, bare hosts, and real llama.cpp."""

import shutil

import pytest

from tests.lab import observe
from tests.support import by_hand, lab, manual

pytestmark = [pytest.mark.lab, pytest.mark.engine]


def a_newcomer(folder, make_source, hosts):
    (folder / "source").mkdir()
    newcomer = manual.Newcomer(folder, make_source(folder / "source"), f"node[01-0{len(hosts)}]")
    aliases = [f"Host node0{n}\nHostName {host.address}\n" for n, host in enumerate(hosts, 1)]
    login = f"Host node*\nUser ops\nIdentityFile {lab.KEY}\n"
    (newcomer.home / ".ssh/config").write_text("".join([*aliases, login]))
    return newcomer


def test_the_readme_leads_from_a_script_to_a_served_model(hosts, spend, tmp_path, real_model):
    by_hand.install_llamacpp(spend(hosts), hosts)
    newcomer = a_newcomer(tmp_path, manual.wheel, hosts)
    shutil.copy(newcomer.env["SOURCE"], newcomer.folder)
    script = f"exec {by_hand.PROGRAM} -m {by_hand.WEIGHTS} --port 8188 -t 1\n"
    (newcomer.folder / "launch.sh").write_text(script)
    steps = manual.blocks(manual.PAGES[0], "sh")[1]

    _, served = newcomer.follow(["python3 -m venv .venv\n. .venv/bin/activate\n", steps])

    assert [served.row(f"node0{number}")[3] for number in (1, 2, 3)] == ["serving"] * 3


@pytest.mark.parametrize("make_source", [manual.wheel, manual.repository])
def test_the_tutorial_works(hosts, spend, tmp_path, real_model, make_source):
    spend(hosts := hosts[:2])
    newcomer = a_newcomer(tmp_path, make_source, hosts)

    _, made, rendered, served, again, changed, broken, measured, _ = newcomer.follow(
        manual.tutorial()
    )

    assert "hosts: ['node[01-02]']" in made.output
    for words in ("--alias chat", "--host 0.0.0.0", "--cache-ram 512", "OMP_NUM_THREADS=1"):
        assert words in rendered.output
    for name in ("node01", "node02"):
        first, second = again.row(name)[2], broken.row(name)[2]
        assert f"{name}  llm      {first}  serving" in served.output
        assert f"{name}  llm      {second}  serving" in changed.output
        assert first != second
        assert f"{name}  llm      {first}  serving" in measured.output
    assert "answered  Paris" in served.output
    assert "Report:" not in again.output
    assert "q9" in broken.output
    assert "node02: llm is untouched" in broken.output
    assert "serve exited with 1" in broken.output
    assert "rolled back" in measured.output
    assert list(newcomer.folder.glob("results/*/report.html"))
    assert [observe.traces(host) for host in hosts] == ["", ""]
