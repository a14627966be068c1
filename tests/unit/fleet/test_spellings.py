"""However a fleet file was typed and saved, it reads the same, or a message names the cause."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.fleet import Secret, load_fleet
from inferfleet.fleet.lock import load_lock
from inferfleet.fleet.schema.hosts import expand_hosts, fold_hosts
from inferfleet.fleet.secrets import read_secret
from inferfleet.resources import RESOURCES

SMALL = """\
groups: {pool: {hosts: a}}
services:
  llm:
    group: pool
    engine: vllm
    model: owner/name
"""
# Each choice is between spellings of one thing, of which the first is the plain one.
CHOICES = """\
«|---»
x-base: &base {engine: «vllm|vLLM|'VLLM'», port: 1}
groups:
  pool:
    hosts: «["node[01-02]"]|node[01-02]|node[01:02]|[node01, node02]»
    accelerator: {kind: «nvidia|NVIDIA», model: «h100|H100», count: «8|"8"|8.0|08»}
  here: {hosts: «["@local"]|'@LOCAL'», accelerator: «{kind: cpu}|CPU|»}
services:
  llm:
    «engine: vllm|<<: *base|<<: [*base, {engine: tgi}]»
«|  |# é»
    group: pool«|  | # the cards»
    model: owner/name
    port: «8100|"8100"|8_100»
    bind: «127.0.0.1|LocalHost|»
    quantization: «fp8|FP8»
    runtime: {packages: «[vllm]|vllm», no_deps: «true|"true"|Yes|on», python: «"3.10"|3.10»}
    workload: {scenario: «server|Server»}
    args:
      «max-model-len|--max_model_len|max_model_len|"--max-model-len"»: «4096|"4096"»
      enforce-eager: «true|True|TRUE»
    request: {top_p: «0.5|.5|5e-1», user: «"7"|!!str 7»}
    rollout: {max_slowdown: «0.2|20%|"0.20"», allow_garbled: «false|no|OFF|"False"»}
    bench: {sweep: «false|off|[]»}
"""
CHOICE = re.compile("«(.*?)»")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("spellings") / "f.yaml"

    def save_and_load(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return load_fleet(path)

    return save_and_load


def service(load, line):
    return load(f"{SMALL}    {line}\n").fleet.services["llm"]


@given(
    st.data(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"])
)
def test_every_spelling_reads_like_the_plain_one(load, data, encoding, end):
    plain = CHOICE.sub(lambda choice: choice[1].split("|")[0], CHOICES)
    text = CHOICE.sub(lambda choice: data.draw(st.sampled_from(choice[1].split("|"))), CHOICES)

    file = load(text.replace("\n", end), encoding)

    assert file.fleet.model_dump() == load(plain).fleet.model_dump()
    assert file.document.warnings == []


def test_our_own_files_read_the_same_from_windows(load):
    for path in sorted((RESOURCES / "inventories").glob("*.yaml")):
        text = path.read_text()
        file = load(text.replace("\n", "\r\n"), "utf-16")

        assert (file.fleet, file.document.warnings) == (load(text).fleet, [])


@settings(max_examples=30)
@given(
    st.sampled_from(["1.10", "0755", "on", "no", "1e3", "0x1F", "1_000", "12:30", "2026-01-02"])
    | st.text("0123456789_.e+", min_size=1, max_size=6)
)
def test_an_unquoted_word_keeps_its_spelling_where_text_is_meant(load, word):
    lines = "served_name: W|env: {A: W}|args: {a: W}|command: [W]|checks: {prompt: p, contains: W}"

    read = service(load, lines.replace("W", word).replace("|", "\n    "))

    found = [read.served_name, read.env["A"], read.args["--a"], read.checks[0].contains]
    assert {*found, *read.command} == {word}


@given(st.text(st.characters(min_codepoint=1, codec="utf-8")))
def test_any_text_that_json_quotes_arrives_unchanged(load, text):
    read = service(load, f"env: {{A: {json.dumps(text + '🦙')}}}")

    assert read.env == {"A": text + "🦙"}


def test_a_dotted_flag_keeps_the_spelling_of_its_keys(load):
    file = load(f"{SMALL}    args:\n      hf_overrides.rope_theta: 1\n")

    (flag,) = file.fleet.services["llm"].args

    assert flag == "--hf-overrides.rope_theta"
    assert "f.yaml:8: " in file.document.message(("services", "llm", "args", flag), "")


@given(st.integers(0, 120), st.integers(0, 20), st.integers(1, 4), st.sampled_from("-:"))
def test_a_range_gives_each_host_and_folds_back(first, more, width, sign):
    hosts = expand_hosts([f"n[{first:0{width}}{sign}{first + more:0{width}}].lab"])

    assert hosts == [f"n{number:0{width}}.lab" for number in range(first, first + more + 1)]
    assert expand_hosts([pattern for pattern, _ in fold_hosts(hosts)]) == hosts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("args: {max-model-len: 32,768}", "put text that holds a comma"),
        ("env: {NO_PROXY: here,there}", "put text that holds a comma"),
        ("request: {temperature:0.5}", "Write key: value, with a space"),
        ("gateway: no", "this is no switch"),
        ("gateway: None", "this is no switch"),
        ("rollout: {max_slowdown: off}", "null to turn the gate off"),
        ("port:\t80", "does not allow a tab"),
        ("env: {A: 1, 'A': 2}", 'duplicate key "A"'),
        ("task: embed\u200b", "an invisible character"),
        ("task: “embed”", "curly quotes"),
        ("files: *.json", "starts with \\* needs quotes"),
        ('files: "C:\\models"', "Use single quotes"),
        ("served_name: Q: A", 'holds ": " needs quotes'),
    ],
)
def test_a_slip_is_refused_with_its_cause(load, line, cause):
    with pytest.raises(Failure, match=f"f.yaml:7: .*{cause}"):
        service(load, line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("args: {enforce-eager: }", "It is empty, which turns it off"),
        ("rollout: {max_slowdown: }", "It is empty, which turns it off"),
        ("served_name: “big”", "curly quotes"),
        ("env: {A: b\xa0}", "no-break space"),
    ],
)
def test_what_may_be_a_slip_draws_a_warning(load, line, cause):
    (warning,) = load(f"{SMALL}    {line}\n").document.warnings

    assert re.search(f"f.yaml:7: .*{cause}", warning)


def test_quotes_and_null_say_that_it_is_meant(load):
    file = load(f"{SMALL}    gateway: 'no'\n    env: {{A: '“b”', B: null}}\n    checks:\n")

    assert (file.fleet.services["llm"].gateway.host, file.document.warnings) == ("no", [])


def repeated(text, times):
    return ", ".join(text.replace("#", str(number)) for number in range(times))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"a: &a {'x' * 40_000}\nb: [{repeated('*a', 500)}]", "16,000,000 characters"),
        (
            f"a: &a {{}}\nb: &b {{<<: [{repeated('*a', 300)}]}}\n<<: [{repeated('*b', 300)}]",
            "50,000 values",
        ),
        (SMALL.replace("hosts: a", f"hosts: 'n{'[1-1]' * 100}'"), "300 characters"),
        ("groups: {" + repeated("g#: {hosts: 'n#-[1-999]'}", 11) + "}", "10,000 hosts"),
    ],
    ids=["text", "merges", "range", "hosts"],
)
def test_what_expands_past_a_limit_is_refused(load, text, limit):
    with pytest.raises(Failure, match=limit):
        load(text)


def test_a_lock_survives_windows_but_not_a_pasted_character(load):
    file = load(SMALL)
    path, text = file.path.with_suffix(".lock"), "version: 1\r\ndrivers: {a: {version: 580.10}}\r\n"

    path.write_bytes(text.encode("utf-16"))
    assert load_lock(file).drivers["a"].version == "580.10"

    path.write_bytes(text.replace("a:", "a\u200b:").encode())
    with pytest.raises(Failure, match=r"f\.lock:2: .*invisible"):
        load_lock(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secrets_file_loses_only_its_mark_and_its_last_line_ends(tmp_path, encoding):
    path = tmp_path / "secret"
    path.write_bytes(" é\r\nb \r\n\r\n".encode(encoding))

    assert read_secret(Secret(file=path)) == " é\r\nb "
