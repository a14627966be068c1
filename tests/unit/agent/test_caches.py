"""Packing and unpacking a compile cache, and reading weights ahead."""

import os

import pytest

from inferfleet.agent.storage import caches, page_cache
from inferfleet.probe.layout import Layout


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "root", "supervisord")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_cache_arrives_with_its_times_and_replaces_nothing(layout):
    source, target = (layout.stored("caches", name) for name in "ab")
    kernel = write(source / "triton/é ü/kernel.so", "theirs")
    kernel.chmod(0o4755)
    os.utime(kernel, (1000, 1000))
    write(source / "index", "theirs")
    write(target / "index", "in use")

    assert caches.pack_cache(layout, "llm", "pack", "a")
    assert caches.unpack_cache(layout, "pack", "b") == 1

    copy = target / "triton/é ü/kernel.so"
    assert (copy.read_text(), copy.stat().st_mtime) == ("theirs", 1000)
    assert copy.stat().st_mode & 0o4100 == 0o100
    assert (target / "index").read_text() == "in use"


def test_no_link_that_an_engine_has_made_is_followed(layout, tmp_path):
    source, target = (layout.stored("caches", name) for name in "ab")
    secret = write(tmp_path / "etc/shadow", "root's")
    source.mkdir(parents=True)
    (source / "file").symlink_to(secret)
    (source / "folder").symlink_to(secret.parent)
    os.mkfifo(source / "pipe")
    assert caches.pack_cache(layout, "llm", "pack", "a") == []

    write(source / "vllm/job", "for cron")
    target.mkdir()
    (target / "vllm").symlink_to(secret.parent)
    caches.pack_cache(layout, "llm", "pack", "a")
    with pytest.raises(NotADirectoryError):
        caches.unpack_cache(layout, "pack", "b")
    assert list(secret.parent.iterdir()) == [secret]


@pytest.mark.parametrize(("log", "is_suspect"), [("EOFError", True), ("CUDA out of memory", False)])
def test_a_failure_with_a_known_cause_leaves_the_cache_alone(layout, log, is_suspect):
    service = layout.service("llm")
    write(service.state_file, '{"replicas": 1, "cache": "a"}')
    write(service.supervisord(0) / "engine.log", log)
    graph = write(layout.stored("caches", "a") / "graph", "compiled")

    assert caches.set_cache_aside(layout, "llm", ["out of memory"]) == is_suspect
    assert graph.exists() != is_suspect


def test_a_cache_that_is_set_aside_twice_comes_back_whole(layout):
    write(layout.service("llm").state_file, '{"replicas": 1, "cache": "a"}')
    graphs = layout.stored("caches", "a") / "graphs"

    for name in ("an hour's work", "half a start's"):
        write(graphs / name, "compiled")
        assert caches.set_cache_aside(layout, "llm", [])
    caches.settle_cache(layout, "llm", was_at_fault=False)

    assert [path.name for path in graphs.iterdir()] == ["an hour's work"]


@pytest.mark.parametrize(("spare", "read"), [(100, 30), (31, 0)])
def test_weights_are_read_ahead_only_if_all_fit_with_room_to_spare(
    layout, monkeypatch, spare, read
):
    for name in ("a.safetensors", "sub/b.safetensors", ".git/objects"):
        write(layout.root / "model" / name, "fifteen bytes .")
    monkeypatch.setattr(page_cache, "spare_memory", lambda: spare)

    assert page_cache.read_ahead(layout, [str(layout.root / "model")]) == read
