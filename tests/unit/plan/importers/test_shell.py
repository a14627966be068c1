"""A script is followed as bash follows it, and nothing in it is run."""

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.plan.importers.commands import Command, Notes, shown
from inferfleet.plan.importers.shell.script import commands_of


def followed(text, **values):
    commands = commands_of(text, Command((), "f"), values, Notes(), has_lines=True)
    return [list(map(shown, one.argv[1:])) for one in commands if one.argv[0] == "show"]


def by_bash(text):
    show = """show() { for w; do printf '%s\\0' "$w"; done; printf '\\1'; }\n"""
    said = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True).stdout
    return [line.split("\0")[:-1] for line in said.split("\1")[:-1]]


@pytest.mark.parametrize(
    "text",
    [
        r"""a="x  y"; show $a "$a" "$a $a" '$a' \$a a"$a"b "" '\' "\"\n" $'1\t2' é""",
        'show --a={"x":1} \\\n  b\\\nc "d\\\ne" --f=g,h[1] \'{"i":\n 2}\' # no',
        'a=(x "y z" # note\n w); a+=(v); e=(); show "${a[@]}" ${a[@]} "${e[@]}" "${a[1]}" ${#a[@]}',
        'a=(x "y z"); show "${a[*]}" ${a[@]+"${a[@]}"} $a',
        'e=; show ${U:-d e} "${U:-d e}" "${e-x}" ${e:+--flag} "${e:-}" ${V:=v} $V ${V:+-f "$V 2"}',
        "p=/a/B.c.d; show ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p,,} ${p^^} ${#p}",
        "n=3; show $((8000 + n * 2)) $(( $n / 2 )) $((n % 2))",
        'A=x; A="$A y"; A+=z; show $A; unset A; show "$A"',
        "s=b; case $s in a|c) show 1;; b*) show 2; show 3;; *) show 4;; esac",
        "n=2; if [ $n -gt 2 ]; then show 1; elif [[ $n == [12] && -n $n ]]; then show 2; fi",
        'e=; if [ -z "$e" -a x != y ]; then show 1; else show 2; fi; [[ $e = x ]] || show 3',
        "! test a = a && show 1; false || show 2; true && show 3",
        "for i in 0 {2..3}; do [ $i = 2 ] && continue; show $i; done",
        "for ((i = 1; i <= 2; i++)); do show $i; done",
        'x=1; f() { local x=$1; shift; show $x "$@"; return; show no; }; f a b "c d"; show $x',
        "set -- -p 80 -v; while [ $# -gt 0 ]; do show $1; shift; done",
        'c="show a \'b c\'"; eval "$c"; x=1; (x=2; show $x); show $x; exit; show no',
        "true && show a 2>/dev/null b; show c `# why` \\\n d",
        'g=(4 5); p=80; for i in "${!g[@]}" $(seq 2 3); do show $i $p; ((p++)); done',
        "n=2; (( n > 1 )) && show 1; [[ aQwen =~ Qwen ]] && show 2",
        "x=1; f() { local x; show $x; }; f",
        '[[ "${BASH_SOURCE[0]}" == "${BASH_SOURCE[0]}" ]] && show 1',
        "show a 2>/dev/null b; cat <<E >/dev/null\nshow no\nE\nshow c",
    ],
)
def test_it_agrees_with_bash(text):
    assert followed(text) == by_bash(text) != []


WORDS = st.text(st.characters(codec="utf-8", exclude_categories=("Cc", "Co")) | st.just("\n"))


@given(st.lists(WORDS, max_size=5))
def test_any_quoted_words_come_back(words):
    assert followed(f"show {shlex.join(words)}") == [words]


@pytest.mark.parametrize(
    ("text", "values", "words"),
    [
        ("show $A $(b) `c` ${D:?} /e/*.f", {}, ["$A", "$(...)", "$(...)", "$D", "/e/$(...).f"]),
        ("A=$(b); C=$1; show $A $C", {}, ["$A", "$C"]),
        ("A=$(b); C=1; C+=2; show $A $C", {"A": "x", "C": "y"}, ["x", "y2"]),
        ("A=1; if [ $S = x ]; then A=2; fi; show $A", {}, ["$S"]),
        ("A=1; if [ -d /x ]; then A=2; fi; show $A", {}, ["$A"]),
        ("A=1; which b || { A=2; exit 1; }; show $A", {}, ["1"]),
        ("# Usage: A=1 run\nshow $A", {}, ["$A"]),
        ("probe -L && A=2 || A=1; show $A", {}, ["$A"]),
        ("cd $W; show $PWD", {"PWD": "/srv"}, ["$W"]),
        ('[[ "${BASH_SOURCE[0]}" == "$0" ]] && show a', {}, ["a"]),
        ("for i in {1..9999}; do if up; then break; fi; sleep 1; done; show a", {}, ["a"]),
        ("A=<a b>; show $A <c> \\\n --d '<e>'", {"c": "1 2"}, ["$a_b", "1 2", "--d", "<e>"]),
        ("while true; do show a; sleep 1; done", {}, ["a"]),
    ],
)
def test_what_only_a_run_would_tell_is_unknown_until_it_is_set(text, values, words):
    assert followed(text, **values) == [words]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nshow 'b", "f:2: this is not valid in a shell"),
        ("f() { f; }; f", "f:1: this nests too deeply"),
        ("a=x; for i in {1..99}; do a=$a$a; done", "100,000 characters"),
        ("for i in {1..9999}; do for j in {1..9999}; do : $i $j; done; done", "20,000 steps"),
    ],
)
def test_what_cannot_be_followed_is_refused(text, message):
    with pytest.raises(Failure, match=message):
        followed(text)
