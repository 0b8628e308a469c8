"""A damaged save or source is refused by name, and a failed save harms nothing."""

import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from saving import Shards, contents, flip, load_rank, resolve
from shardline_core.errors import SetupError
from shardline_core.storage import stamps
from shardline_core.storage.keys import write_new_key
from shardline_kernels.cpu import layout
from shardline_workers.checkpoints.formats import manifest as manifests
from shardline_workers.checkpoints.formats.manifest import MANIFEST
from shardline_workers.checkpoints.saves.target import abandon_save, begin_save, finish_save
from stores import http_server

FORMATS = ["safetensors", "tensorizer"]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def save(int4, tmp_path):
    return int4.save(tmp_path / "save")


def refused(message):
    return pytest.raises(SetupError, match=rf"\A[^\n]*{message}[^\n]*\Z")


def rewrite(save, change):
    """As a faulty writer would: the manifest's own hash is right."""
    document = json.loads((save / MANIFEST).read_text())
    del document["digest"]
    change(document)
    (save / MANIFEST).write_text(json.dumps(document | {"digest": manifests._digest(document, None)}))


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_truncated_or_corrupt_file_is_named(int4, key, tmp_path, format, encrypted):
    key_file = key if encrypted else None
    save = int4.save(tmp_path, format, key_file)
    pinned = resolve(save, key_file=key_file).weights
    for file in (next(save.glob("*rank-001*")), next(save.glob("*tokenizer.json"))):
        whole = file.read_bytes()
        for position in (0, 20, len(whole) // 2, len(whole) * 49 // 50, -1):
            flip(file, position)
            with refused(f"{file.name} is corrupt"):
                Shards(save, key_file=key_file, tp=3)
            file.write_bytes(whole)
        for damage, fault in [(lambda f=file: os.truncate(f, len(whole) - 1), "truncated"), (file.unlink, "missing")]:  # noqa: B023
            damage()
            checks = [pinned.source.check_unchanged, lambda: resolve(save, key_file=key_file)]
            for check in [*checks, *[lambda: load_rank(pinned)] * ("rank" in file.name)]:
                with refused(f"{file.name} is {fault}"):
                    check()
        file.write_bytes(whole)


@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_or_missing_key_is_named(int4, save, key, tmp_path, format):
    encrypted = int4.save(tmp_path / "encrypted", format, key)
    write_new_key(other := tmp_path / "other.key")
    with refused("Wrong key"):
        resolve(encrypted, key_file=other)
    with refused("is encrypted, and no key was given"):
        resolve(encrypted)
    with refused("A key was given, but .* is not encrypted"):
        resolve(save, key_file=key)
    rewrite(encrypted, lambda document: document.update(dtype="float16"))
    with refused("does not match its own hash"):
        resolve(encrypted, key_file=key)


def test_a_newer_format_is_refused_with_both_versions(save):
    (save / MANIFEST).write_text('{"format_version": 4, "all": "else is new"}')
    with refused("has format version 4, and this release reads versions 1 to 3. Upgrade"):
        resolve(save)


def piece(document):
    return document["tensors"][UP]["pieces"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: piece(d).update(file="../../etc/passwd"), "corrupt: Expected `str` matching"),
        (lambda d: d["files"].update({"notes.txt": {"blocks": []}}), "notes.txt is not named for this save"),
        (lambda d: d["side_files"].append("../config.json"), "corrupt: Expected `str` matching"),
        (lambda d: d["side_files"].append("vocab.json"), "tokenizer are not listed"),
        (lambda d: d["files"][piece(d)["file"]]["blocks"].append([2**40, "0" * 64]), "corrupt: Expected `int` <="),
        (lambda d: piece(d).update(offset=2**40), f"a piece of {UP} lies outside"),
        (lambda d: piece(d).update(offset=-1), "corrupt: Expected `int` >= 0"),
        (lambda d: piece(d).update(rows=[0, 127]), f"the pieces of {UP} do not make up its shape"),
        (lambda d: d["tensors"][UP]["pieces"].append(piece(d)), f"the pieces of {UP} do not make up its shape"),
        (lambda d: d["tensors"].pop(UP + ".scales"), f"lacks the tensor {UP}.scales"),
        (lambda d: d["tensors"][UP].update(dtype="int8"), f"{UP} is int8; it must be int4"),
        (lambda d: d["scheme"]["layers"].update(group=0), "scheme is not known"),
        (lambda d: d["scheme"]["layers"].update(group=64), r"scales has the shape \[144, 3\]"),
    ],
)
def test_a_manifest_is_not_trusted(save, change, message):
    rewrite(save, change)
    with refused(message):
        Shards(save)


def test_a_damaged_manifest_is_refused_and_a_reformatted_one_is_not(save):
    whole, version = (save / MANIFEST).read_text(), resolve(save).weights.version
    for text in ("", "[]", "[" * 100_000, whole[:-9], whole.replace('"float32"', '"float16"', 1)):
        (save / MANIFEST).write_text(text)
        with refused(f"{MANIFEST} is corrupt"):
            resolve(save)
    os.truncate(save / MANIFEST, manifests.MAX_MANIFEST_BYTES + 1)
    with refused("is larger than"):
        resolve(save)
    (save / MANIFEST).write_text(json.dumps(json.loads(whole), indent=2), "utf-8-sig", newline="\r\n")
    assert resolve(save / MANIFEST).weights.version == version


def test_a_save_that_does_not_fit_the_config_is_misshapen(save):
    with refused(r"gate_proj.weight has the shape \[200, 72\]; the config calls for \[192, 72\]"):
        Shards(save, hf_overrides={"intermediate_size": 192})


def test_an_outage_fails_a_load_and_frees_what_it_held(int4, save, monkeypatch):
    def fail_midway(stage, done, total):
        web.outage = web.outage or done > total / 10

    def watched(*arguments):
        matrices.append(weakref.ref(matrix := blank(*arguments)))
        return matrix

    matrices, blank = [], layout.blank
    monkeypatch.setattr(layout, "blank", watched)
    with http_server(save) as web:
        weights = resolve(web.url, readers=1).weights
        gc.disable()  # a server seldom collects, so a cycle would keep a failed load's memory for long
        try:
            try:
                load_rank(weights, on_progress=fail_midway)
            except SetupError as error:
                message = str(error)
            assert matrices and not any(matrix() for matrix in matrices)
        finally:
            gc.enable()
        assert "safetensors could not be read in 5 attempts: the server answered HTTP 503" in message
        web.outage, web.cut = 2, 2
        assert Shards(web.url).checksum == int4.checksum


@pytest.mark.parametrize("format", FORMATS)
def test_a_cancelled_load_or_save_leaves_no_thread_or_file(int4, key, tmp_path, format):
    def cancel(stage, done, total):
        if done > total / 2:
            raise InterruptedError

    save = int4.save(tmp_path / "save", format, key)
    threads, descriptors = set(threading.enumerate()), len(list(Path("/proc/self/fd").iterdir()))
    with pytest.raises(InterruptedError):
        load_rank(resolve(save, key_file=key).weights, on_progress=cancel)
    with pytest.raises(InterruptedError):
        int4.save(tmp_path / "new" / "save", format, key, on_progress=cancel)
    assert not (tmp_path / "new" / "save").exists()
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


@pytest.mark.parametrize("room", [1000, -5000], ids=["at once", "near the end"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_fails_the_save_and_keeps_the_earlier_one(int4, tmp_path, format, room):
    """A limit on the size of files makes the kernel refuse writes as a full disk does, and needs no privilege."""
    before = contents(int4.save(tmp_path, format))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(stage, done, total):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room % max(map(len, before.values())), limits[1]))

    try:
        with refused(r"rank-000\S* cannot be written: File too large. Make room"):
            int4.save(tmp_path, format, overwrite=True, on_progress=limit)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["rank-001.part-00.safetensors", "config.json", MANIFEST])
def test_no_space_for_any_one_file_is_named(int4, save, file):
    before, request = contents(save), begin_save(str(save), "safetensors", None, True)
    (save / manifests.stored_name(request.id, file)).symlink_to("/dev/full")
    with refused(f"{file} cannot be written: No space left on device"):
        finish_save(request, int4.weights, int4.model.files, int4.write(request))
    abandon_save(request)
    assert sorted(path.name for path in save.iterdir()) == sorted(before)
    assert contents(save) == before


KILLED_AT_THE_MANIFEST = """
import os, pathlib, signal, sys, msgspec
from shardline_workers.checkpoints.saves.target import SaveRequest, ShardRecord
from shardline_workers.checkpoints.saves.target import finish_save
from shardline_workers.checkpoints.weights import Weights

rename = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), signal.SIGKILL) if old != new else rename(old, new)
kinds = tuple[SaveRequest, Weights, dict[str, bytes], list[ShardRecord]]
assert "torch" not in sys.modules
finish_save(*msgspec.msgpack.decode(sys.stdin.buffer.read(), type=kinds))
"""


def test_a_killed_save_never_looks_complete_and_never_harms_an_earlier_one(original, int4, save, tmp_path):
    later = Shards(original, quantize="int8")
    for target in (save, tmp_path / "fresh"):
        request = begin_save(str(target), "safetensors", None, True)
        work = msgspec.msgpack.encode([request, later.weights, later.model.files, later.write(request)])
        assert subprocess.run([sys.executable, "-c", KILLED_AT_THE_MANIFEST], input=work).returncode == -signal.SIGKILL
    assert Shards(save).checksum == int4.checksum
    for flags in ({}, {"model_config": str(original)}):
        with refused("holds an incomplete save"):
            resolve(tmp_path / "fresh", **flags)
    later.save(save, overwrite=True)
    assert len(contents(save)) == later.saved.files


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_overwrite_is_needed_and_deletes_only_a_saves_files(original, int4, tmp_path, place, request):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    for name in ("notes.txt", "model.safetensors", "save-the-date.txt"):
        (tmp_path / name).write_text("mine")
    target = s3.upload(tmp_path, "overwrite") if s3 else tmp_path

    def names():
        return {key.rpartition("/")[2] for key in s3.keys("overwrite")} if s3 else set(contents(tmp_path))

    mine = names()
    with refused("is not empty. .*overwrite"):
        int4.save(target)
    int4.save(target, overwrite=True)
    pinned, first, later = resolve(target).weights, names(), Shards(original, quantize="int8")
    later.write(unfinished := begin_save(str(target), "tensorizer", None, True))
    assert Shards(target).checksum == int4.checksum
    abandon_save(unfinished)
    assert names() == first
    with refused("holds the save that the weights are loaded from"):
        begin_save(f"{target}/", "safetensors", None, True, [pinned.source])
    assert Shards(later.save(target, "tensorizer", overwrite=True)).checksum == later.checksum
    assert names() & first == mine | {MANIFEST}
    for check in (pinned.source.check_unchanged, lambda: load_rank(pinned)):
        with refused("has changed since the server pinned it"):
            check()


def test_a_served_save_is_known_by_its_other_names(save, tmp_path):
    (tmp_path / "link").symlink_to(save)
    with http_server(save) as web:
        for served, target in [(web.url, save), (tmp_path / "link", save), (save, tmp_path / "link")]:
            with refused("cannot be overwritten"):
                begin_save(str(target), "safetensors", None, True, [resolve(served).weights.source])


def test_a_whole_save_survives_a_late_abandon(int4, tmp_path):
    request = begin_save(str(tmp_path / "save"), "safetensors", None, False)
    finish_save(request, int4.weights, int4.model.files, int4.write(request))
    abandon_save(request)
    assert Shards(tmp_path / "save").checksum == int4.checksum


def test_a_folder_that_a_ranks_node_does_not_share_is_noticed(int4, tmp_path):
    request = begin_save(str(tmp_path / "save"), "safetensors", None, False)
    elsewhere = replace(request, location=replace(request.location, base=str(tmp_path / "other node")))
    with refused("does not exist on this node"):
        int4.write(elsewhere)
    (tmp_path / "other node").mkdir()
    with refused("Rank 0 wrote .* not there on the server's node"):
        finish_save(request, int4.weights, int4.model.files, int4.write(elsewhere))
    assert not (tmp_path / "save" / MANIFEST).exists()


def test_a_target_that_cannot_hold_a_save_is_refused(tmp_path):
    (tmp_path / "file").touch()
    cases = [("", "is empty"), (tmp_path / "file", "is a file"), (tmp_path / "file/x", "Not a directory")]
    for target, message in [*cases, ("http://127.0.0.1/save", "cannot be written over HTTP")]:
        with refused(message):
            begin_save(str(target), "safetensors", None, True)


@pytest.mark.parametrize("place", ["disk", "http", "http without tags", "s3"])
def test_a_checkpoint_that_changes_but_keeps_its_size_is_refused(original, tmp_path, place, request):
    folder, s3 = shutil.copytree(original, tmp_path / "model"), place == "s3" and request.getfixturevalue("s3")
    with http_server(folder) as web:
        web.etags = place == "http"
        shards = Shards(s3.upload(folder, "changing") if s3 else folder if place == "disk" else web.url)
        assert shards.checksum == Shards(original).checksum
        shards.weights.source.check_unchanged()
        flip(folder / "model.safetensors", -1 if place == "http without tags" else -5000)
        if s3:
            s3.upload(folder, "changing")
        for check in (shards.weights.source.check_unchanged, lambda: load_rank(shards.weights)):
            with refused("model.safetensors has changed since the server pinned it"):
                check()


def test_a_copy_on_another_node_passes_only_if_it_is_the_same_and_untouched(original, tmp_path, monkeypatch):
    def load_there(folder):
        source = replace(weights.source, location=replace(weights.source.location, base=str(folder)))
        load_rank(replace(weights, source=source))

    same, other = (shutil.copytree(original, tmp_path / name, copy_function=shutil.copyfile) for name in "ab")
    flip(other / "model.safetensors", -1)
    weights = resolve(original).weights
    while time.clock_gettime_ns(5) <= weights.source.stamps.taken_ns:  # the coarse clock, which files' times come from
        pass
    monkeypatch.setattr(stamps, "_this_node", lambda: "another")
    load_there(same)
    load_there(shutil.copytree(original, tmp_path / "later, with its times"))
    (same / "model.safetensors").touch()
    for folder in (same, other):
        with refused("has changed since the server pinned it"):
            load_there(folder)
