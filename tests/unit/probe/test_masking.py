"""What stands between an engine that prints a secret and its log."""

import json
import shlex
import subprocess
import sys
from urllib.parse import quote, quote_plus

import pytest

from inferfleet.probe import masking
from inferfleet.probe.files import exports
from inferfleet.probe.masking import mask, masked_blocks, parse_exports
from tests.support.controller import AWKWARD

SECRET = 'hush\'hush\\hush/é\thush\r\n  "hush" é\n'


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        json.dumps,
        shlex.quote,
        quote,
        quote_plus,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: repr(text.encode()),
        lambda text: text.replace("'", "'\\''"),
    ],
)
def test_no_line_of_a_secret_shows_in_any_spelling(spell):
    assert "hush" not in mask(spell(SECRET), [SECRET])


def test_the_braces_of_a_secret_in_json_are_not_masked_elsewhere():
    secret = json.dumps({"key": "sesame"}, indent=2)

    assert mask(f'{{"step": 1}} {secret}', [secret]) == '{"step": 1} {\n  ***\n}'
    assert mask("a {} b", ["{}"]) == "a *** b"


def test_it_does_not_matter_where_a_block_ends():
    data, secrets = b"a sesame-1234 b sesame\nsesame-1234", ["sesame", "sesame-1234"]
    data = b"padding " * 3 + data

    for size in range(1, len(data) + 1):
        blocks = [data[start : start + size] for start in range(0, len(data), size)]
        assert b"".join(masked_blocks(blocks, secrets)) == b"padding " * 3 + b"a *** b ***\n***"


def test_a_whole_line_is_not_held_back():
    assert next(masked_blocks([b"ready\nses"], ["sesame"])) == b"ready\n"


def test_the_secrets_file_is_read_as_it_was_written():
    secrets = {"ONE": AWKWARD, "TWO": "a=b #c"}

    assert parse_exports(exports(secrets)) == secrets


def test_the_program_keeps_its_variables_its_status_and_its_bytes(tmp_path):
    (file := tmp_path / "secrets.env").write_text(exports({"KEY": "sesame"}))
    script = r'printf "%s|$LC_CTYPE|\377 ses" "$TEXT"; printf ame >&2; exit 7'
    argv = [sys.executable, "-I", "-S", masking.__file__, file, "/bin/sh", "-c", script]

    done = subprocess.run(argv, env={"TEXT": AWKWARD}, capture_output=True)

    assert (done.returncode, done.stdout) == (7, AWKWARD.encode() + b"||\xff ***")


@pytest.mark.parametrize("left", ["", "export KEY=ses"])
def test_no_program_starts_with_secrets_that_are_cut_short(tmp_path, left):
    (file := tmp_path / "secrets.env").write_text(left)
    argv = [sys.executable, "-I", "-S", masking.__file__, file, "echo", "started"]

    done = subprocess.run(argv, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"{file} is damaged")
