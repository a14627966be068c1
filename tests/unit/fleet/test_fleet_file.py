import codecs
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.artifacts.local import attachments
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Secret, Service, load_fleet
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.fleet.secrets import read_secrets
from inferfleet.plan.validate.checks import check_fleet

CLEAN = """\
version: 1
groups:
  pool:
    hosts: ["node[01-02]"]
services:
  llm:
    group: pool
    engine: llamacpp
    model: owner/name
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text):
    Path("f.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    file = load_fleet(Path("f.yaml"))
    check_fleet(file)
    return file


def with_settings(lines):
    return CLEAN + textwrap.indent(lines, "    ") + "\n"


def service(lines):
    return load(with_settings(lines)).fleet.services["llm"]


def fault(text):
    with pytest.raises(Failure) as caught:
        load(text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("prot: 80", '10: services.llm.prot: unknown key. Did you mean "port"?'),
        (
            "workload:\n  concurency: 2",
            '11: services.llm.workload.concurency: unknown key. Did you mean "concurrency"?',
        ),
        ("engine: command", '10: duplicate key "engine", first on line 8. Keep one.'),
        ("port: eighty", '10: services.llm.port: expected a whole number, found "eighty".'),
        ("port: 0", '10: services.llm.port: should be greater than or equal to 1, found "0".'),
        (
            "checks:\n  - {prompt: a, contains: b}\n  - prompt: c",
            "12: services.llm.checks[1].contains: this key is required, "
            "or else matches, json_schema or calls. Add it.",
        ),
        (
            "workload: {scenario: ofline}",
            '10: services.llm.workload.scenario: "ofline" is not a choice. Did you mean "offline"?',
        ),
        (
            "api_key: hunter2",
            "10: services.llm.api_key: keep the secret out of this file: "
            "write {env: NAME} or {file: PATH}.",
        ),
        (
            "env: TOKEN=hunter2",
            "10: services.llm.env: expected a mapping (key: value), found text.",
        ),
        (
            "env:\n  TOKEN: {evn: X}",
            '11: services.llm.env.TOKEN.evn: unknown key. Did you mean "env"?',
        ),
        (
            "args:\n  top_k: 1\n  --top-k: 2",
            "12: services.llm.args.--top-k: --top-k is given twice. Keep one.",
        ),
        (
            "args: {api-key: hunter2}",
            "10: services.llm.args: set the service's api_key in place of --api-key.",
        ),
        (
            "command: [run, --port, {port}]",
            "10: services.llm.command[2]: expected text, found a mapping. Put it in quotes.",
        ),
        (
            "tensor_parallel: 2",
            "10: services.llm.tensor_parallel: cpu has no cards to span. Remove it.",
        ),
        (
            "files: [a/x, b/x]",
            '10: services.llm.files[1]: two files would be named "x". Rename one.',
        ),
    ],
)
def test_a_bad_setting_is_named_with_its_line_and_its_fix(lines, message):
    assert fault(with_settings(lines)) == f"f.yaml:{message}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("llamacpp", "llama.cpp", '8: services.llm.engine: "llama.cpp" is not supported. Did you'),
        ("group: pool", "group: pol", '7: services.llm.group: there is no group "pol". Did you'),
        ("engine:", "engin:", '8: services.llm.engin: unknown key. Did you mean "engine"?'),
        ("owner/name", "name", "9: services.llm.model: write owner/name[@revision]"),
        ("owner/name", "f.yaml", '9: services.llm.model: "f.yaml" is also a path'),
        ("version: 1", "version: 2", "1: version: this inferfleet reads version 1, not 2."),
        ("  llm:", "  ../llm:", '6: services.../llm: "../llm" is not allowed.'),
        ("pool", "all", "3: groups.all: pyinfra keeps this name."),
        ('"node[01-02]"', "a, a", "4: groups.pool.hosts[1]: a is listed twice."),
        ('"node[01-02]"', "ops@a", '4: groups.pool.hosts[0]: "ops@a" is not a host name'),
        ('"node[01-02]"', "@local", "4: a value that starts with @ needs quotes"),
        ('"node[01-02]"', "node[01-02]", "4: a value with [ inside a list needs quotes"),
        ("01-02", "1-999999999", "4: groups.pool.hosts[0]: a group may hold 1,000 hosts at most."),
        ("    group", "\tgroup", "7: YAML does not allow a tab here."),
        ("version: 1", "version:\xa01", "1: this line has a no-break space"),
        ("owner/name", "!!python/name:os.system", "9: tags are not supported."),
        (CLEAN, "", "1: expected a mapping with groups and services."),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_its_cause(old, new, message):
    assert fault(CLEAN.replace(old, new)).startswith(f"f.yaml:{message}")


def test_two_services_cannot_share_a_port():
    second = "  other: {group: pool, engine: llamacpp, model: a/b, port: 8001}\n"

    assert 'service "llm" has port 8001' in fault(with_settings("replicas: 2") + second)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 300_000, "256 KiB at most"),
        ("a: " + "[" * 100_000, "nested more than 32 levels"),
        ("a: &a [*a]", "aliases nest more than 32 levels"),
        ("a: &a {<<: *a}", "aliases nest more than 32 levels"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "more than 50,000 values",
        ),
        (b"a: caf\xe9", "not UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_input_past_a_limit_is_refused(text, cause):
    assert cause in fault(text)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("llamacpp", "LlamaCpp").replace("1\n", '"1"\n'),
        CLEAN.replace('["node[01-02]"]', "node[01:02]"),
        with_settings("checks:\nenv:"),
        "x-base: &base {engine: llamacpp, group: other}\n"
        + CLEAN.replace("engine: llamacpp", "<<: *base"),
    ],
    ids=["crlf", "bom", "utf-16", "case", "one host", "empty keys", "merge"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    assert load(text).fleet.model_dump() == load(CLEAN).fleet.model_dump()


def test_unquoted_values_keep_their_spelling_where_text_is_meant():
    loaded = service(
        "served_name: 1.10\n"
        "env: {A: 0755, B: no, C: true, D: ~}\n"
        "args: {temp: 0.70, flash_attn: on, mlock: True, -c: '1', x: {n: 1, b: false, s: '2'}}\n"
        "request: {top_p: 0.5, user: 007}"
    )

    assert loaded.served_name == "1.10"
    assert loaded.env == {"A": "0755", "B": "no", "C": "true", "D": None}
    assert loaded.args == {
        "--temp": "0.70",
        "--flash-attn": "on",
        "--mlock": True,
        "-c": "1",
        "--x": {"n": 1, "b": False, "s": "2"},
    }
    assert loaded.request == {"top_p": 0.5, "user": "007"}


def test_relative_paths_start_at_the_fleet_file(tmp_path):
    (tmp_path / "site").mkdir()
    text = with_settings("files: chat.jinja\nenv: {T: {file: t}}").replace("owner/name", "../m")
    Path("site/f.yaml").write_text(text)

    loaded = load_fleet(Path("site/f.yaml")).fleet.services["llm"]

    assert loaded.model.location == str(tmp_path / "m")
    assert loaded.files == [tmp_path / "site/chat.jinja"]
    assert loaded.env == {"T": Secret(file=tmp_path / "site/t")}


def test_an_open_bind_draws_a_warning_and_a_gate_that_is_off_does_not():
    file = load(
        with_settings(
            "bind: 0.0.0.0\nrollout: {wave: 2, max_slowdown: null}\nworkload: {scenario: server}"
        )
    )

    assert [warning.split(": ")[:2] for warning in check_fleet(file)] == [
        ["f.yaml:10", "services.llm.bind"],
    ]
    assert file.fleet.services["llm"].rollout.max_slowdown is None


def test_ranges_keep_their_width_and_their_order():
    hosts = expand_hosts(["r[1-2]n[09-10]", "10.0.0.[9-10]", "::1"])

    assert hosts == ["r1n09", "r1n10", "r2n09", "r2n10", "10.0.0.9", "10.0.0.10", "::1"]


def test_a_key_file_loses_its_line_end_and_a_key_cannot_add_a_header():
    keyed = Service(group="g", engine="command", model="a/b", api_key={"file": "key"})
    Path("key").write_bytes(codecs.BOM_UTF8 + b"sesame\r\n")
    assert read_secrets(keyed, "KEY") == {"KEY": "sesame"}

    Path("key").write_text("sesame\r\nHost: elsewhere")
    with pytest.raises(SettingError, match="without spaces"):
        read_secrets(keyed, "KEY")


def test_a_secret_that_is_not_text_is_refused(monkeypatch):
    monkeypatch.setenv("TOKEN", "\udcff")

    with pytest.raises(SettingError, match="TOKEN must hold"):
        read_secrets(service("env: {T: {env: TOKEN}}"), "KEY")


def test_a_secrets_file_cannot_be_shipped_among_files():
    with pytest.raises(SettingError, match="is a secret"):
        attachments(service("api_key: {file: f.yaml}\nfiles: [.]"))


VALUES = st.recursive(
    st.sampled_from(["~", "1", "-1", "1e999", "x", "''", "true", "./a", "/b", "nan", "~nobody"]),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(st.sampled_from(["env", "file", "path", "conda", "wave", "<<"]), inner).map(
            lambda pair: "{{{}: {}}}".format(*pair)
        )
    ),
    max_leaves=3,
)


@given(value=VALUES)
def test_no_value_of_any_key_gives_a_traceback(value):
    for key in Service.model_fields.keys() - {"group", "engine", "model"}:
        try:
            load(with_settings(f"{key}: {value}"))
        except Failure as failure:
            assert str(failure).startswith("f.yaml:10: ")  # noqa: PT017
