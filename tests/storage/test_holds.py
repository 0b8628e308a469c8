"""A node holds local sources, within its limit on disk use, whatever becomes of their folders."""

import shutil

import psutil
import pytest
from msgspec.structs import replace

from shardline_cluster.control.holder import Holder
from shardline_core.storage.holds import hold_folder
from shardline_core.storage.location import Location
from shardline_core.storage.stamps import Stamps
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.sources.pinned import Files


@pytest.fixture
def pin(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    def pin(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_bytes(b"old" * 100)
        with open_store(location := Location.parse(str(tmp_path / name))) as store:
            return Files(replace(location, hold=f"server/{name}"), Stamps.take(store, ["weights"]))

    return pin


def read(source):
    source.check_unchanged()
    with open_store(source.location) as store:
        return store.read("weights", 1000)


def rename_over(file):
    file.with_name("draft").write_bytes(b"new")
    file.with_name("draft").replace(file)


HARMS = {
    "deleted": lambda file: shutil.rmtree(file.parent),
    "renamed over": rename_over,
    "rewritten": lambda file: file.write_bytes(b"new"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_copy_survives_anything_and_an_open_file_all_but_a_rewrite(pin, tmp_path, harm):
    holder, sources = Holder(copy_limit=400), [pin("copied"), pin("open")]
    report = holder.hold(sources, 60)
    assert (report.lost, list(report.uncopied)) == ({}, ["server/open"])
    assert "SHARDLINE_STORAGE_COPY_GB" in report.uncopied["server/open"]
    for name in ("copied", "open"):
        HARMS[harm](tmp_path / name / "weights")
    lost = holder.hold(sources).lost
    assert read(sources[0]) == b"old" * 100
    if harm == "rewritten":
        assert list(lost) == ["server/open"] and "has changed" in lost["server/open"]
    else:
        assert (lost, read(sources[1])) == ({}, b"old" * 100)
    holder.hold([])


def test_a_released_hold_leaves_nothing_and_makes_room_for_another_copy(pin):
    holder, sources, descriptors = Holder(copy_limit=400), [pin("a"), pin("b")], psutil.Process().num_fds()
    assert holder.hold(sources, 60).uncopied
    assert holder.hold(sources[1:], 60) == ({}, {}, {})
    holder.hold([])
    assert not list(hold_folder("server").iterdir())
    assert psutil.Process().num_fds() <= descriptors


def test_a_large_copy_is_announced_and_never_made_in_memory(pin, tmp_path, monkeypatch):
    monkeypatch.setattr("shardline_cluster.control.holder.SMALL_BYTES", 100)
    holder, source = Holder(copy_limit=400), pin("a")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert "/dev/shm is in memory" in holder.hold([source], 60).uncopied["server/a"]
    monkeypatch.delenv("TMPDIR")
    assert holder.hold([source], 60) == ({}, {}, {"server/a": "0.0 GB in /var/tmp"})
    holder.hold([])


def test_links_that_a_cleaner_removed_are_made_again_for_the_copy(pin, tmp_path):
    holder, source = Holder(copy_limit=400), pin("a")
    holder.hold([source], 60)
    shutil.rmtree(tmp_path / "a"), shutil.rmtree(hold_folder("server"))
    assert (holder.hold([source]), read(source)) == (({}, {}, {}), b"old" * 100)
    holder.hold([])
