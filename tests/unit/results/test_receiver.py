"""What a host sends is not trusted."""

import base64
import zlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.results.storage import receiver
from inferfleet.results.storage.receiver import Receiver

LOG = "replica-0/engine.log"
PARTS = ["..", ".", "", "replica-0", "failed", "a", "summary.json", "run.json", "..\\a", "\0", "\n"]


def file(name, keeps=0):
    return {"file": name, "keeps": keeps}


def data(content):
    return {"data": base64.b64encode(zlib.compress(content)).decode()}


def receive(folder, *pieces, earlier=None):
    with Receiver(folder, earlier) as receiver:
        for piece in pieces:
            receiver.take(piece)
    return receiver


@given(parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=6))
@example(parts=["replica-0", "..", "..", "a"])
@example(parts=["replica-0", "..", "summary.json"])
def test_no_name_reaches_outside_a_replicas_folder(tmp_path_factory, parts):
    base = tmp_path_factory.mktemp("results")
    folder, name = base / "run/host/llm", "/".join(parts)

    receive(folder, file(name), data(b"x"), file(f"{base}/{name}"), data(b"x"))

    allowed = (f"{folder}/replica-0/", f"{folder}/failed/")
    assert all(str(path).startswith(allowed) for path in base.rglob("*") if path.is_file())


def test_a_bad_name_is_told_and_costs_no_other_file(tmp_path):
    receiver = receive(tmp_path, file("../\x1b[2J"), data(b"bad"), file(LOG), data(b"good"))

    assert receiver.notes == ["'../\\x1b[2J' is no name for a result, and is left out."]
    assert (tmp_path / LOG).read_bytes() == b"good"


@pytest.mark.parametrize(
    "pieces",
    [
        [file(LOG), data(bytes(2 << 20))],
        [file(LOG), {"data": "not packed"}],
        [file(LOG, keeps=5)],
        [file(7)],
        [None],
    ],
)
def test_what_is_no_file_is_refused(tmp_path, pieces):
    with pytest.raises(Failure, match="something other than its files"):
        receive(tmp_path, *pieces)


def test_a_host_cannot_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(receiver, "MAX_BYTES", 250)

    with pytest.raises(Failure, match="Collect fewer"):
        receive(tmp_path, file(LOG), *[data(bytes(100))] * 9)

    assert (tmp_path / LOG).stat().st_size == 200


def test_a_file_that_has_grown_leaves_its_earlier_copies_as_they_were(tmp_path):
    first, same, grown = (tmp_path / name for name in "abc")
    receive(first, file(LOG), data(b"one"))

    assert receive(same, file(LOG, 3), earlier=first).is_same
    assert not receive(grown, file(LOG, 3), data(b" two"), earlier=same).is_same

    assert [(run / LOG).read_text() for run in (first, same, grown)] == ["one", "one", "one two"]
