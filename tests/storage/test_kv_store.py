"""The KV store by itself, in a folder and on a real S3 server."""

import contextlib
import os
import random
import resource
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
from hashlib import sha256
from pathlib import Path

import pytest
from msgspec.structs import replace

from disks import fill, small_disk
from serving import wait_until
from shardline_core.deployments import added_model
from shardline_core.errors import ApiError, SetupError
from shardline_core.kv_store import block_file
from shardline_core.kv_store.spec import SUBFOLDER, KvStoreSpec
from shardline_core.kv_store.store import KvStore
from shardline_core.settings import ServeSettings
from shardline_core.storage.keys import Key
from stores import use_endpoint, use_s3

SPACE, SIZE = "weights 1", 10_000
KEYS = [sha256(bytes([number])).digest() for number in range(200)]
SECRET = Key(bytes(range(32)))
PINNED = Path(__file__).with_name("kv-version-1.tar.xz")
NO_FAULTS = {"full": 0, "unreachable": 0, "slow": 0, "damaged": 0}


def data_of(key, size=SIZE):
    return random.Random(key).randbytes(size)


def spec_of(place, blocks=1000, key=None):
    """Its limit has room for so many blocks."""
    spec = KvStoreSpec.of(ServeSettings(kv_store=str(place), kv_store_gb=(blocks + 0.5) * (SIZE + 48) / 0.9e9))
    return replace(spec, key=key)


@pytest.fixture
def open_store():
    with contextlib.ExitStack() as stack:

        def opened(spec):
            store = stack.enter_context(KvStore(spec))
            assert store.wait_listed(60)
            return store

        yield opened


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path, monkeypatch):
    return tmp_path if request.param == "folder" else f"{use_s3(monkeypatch).uri}/kv-{secrets.token_hex(4)}"


def put(store, keys):
    return [store.put(SPACE, key, data_of(key)) for key in keys]


def hits(store, keys, space=SPACE, **options):
    """Lists the keys that come back, each of which must have its own data."""
    found = dict(zip(keys, store.get(space, keys, **options), strict=True))
    assert all(data is None or data == data_of(key) for key, data in found.items())
    return [key for key, data in found.items() if data is not None]


def files(folder):
    return sorted((folder / SUBFOLDER).iterdir())


@pytest.mark.parametrize("key", [None, SECRET])
def test_blocks_are_shared_and_outlive_their_process(place, open_store, key):
    spec, keys = spec_of(place, key=key), [*KEYS[:20], b"w" + KEYS[0]]
    writer, other = open_store(spec), open_store(spec)
    assert all(put(writer, keys))
    assert other.find(SPACE, [keys[0], KEYS[50], keys[-1]]) == [True, False, True]
    assert hits(other, KEYS[:30]) == KEYS[:20]
    writer.close()
    restarted = open_store(spec)
    assert sorted(restarted.held(SPACE)) == sorted(keys)
    assert restarted.holds(SPACE, keys[3]) and not restarted.holds(SPACE, KEYS[50])
    assert hits(restarted, keys) == keys
    stats = restarted.stats()
    assert (stats.blocks, stats.faults) == (21, NO_FAULTS)
    assert all(put(restarted, keys)) and restarted.stats().written_bytes == 0
    assert restarted.put(SPACE, b"empty", b"") and list(other.get(SPACE, [b"empty"])) == [b""]
    restarted.clear()
    assert restarted.held(SPACE) == hits(other, keys) == open_store(spec).held(SPACE) == []
    assert all(put(other, keys[:1])) and hits(restarted, keys) == keys[:1]


def test_other_weights_keys_builds_and_versions_are_misses(tmp_path, open_store, monkeypatch):
    spec = spec_of(tmp_path, key=SECRET)
    put(store := open_store(spec), KEYS[:2])
    assert hits(store, KEYS[:2], "weights 2") == store.held("weights 2") == []
    for changed in ({"key": None}, {"key": Key(bytes(32))}, {"build": b"next"}):
        other = open_store(replace(spec, **changed))
        assert (hits(other, KEYS[:2]), other.held(SPACE), other.stats().faults) == ([], [], NO_FAULTS)
    monkeypatch.setattr(block_file, "VERSION", 2)
    later = open_store(replace(spec, build=b"version 2"))
    assert (hits(later, KEYS[:2]), later.stats().blocks) == ([], 2)
    later.clear()
    assert files(tmp_path) == []


@pytest.mark.parametrize("key", [None, SECRET])
def test_the_files_of_version_1_still_open(tmp_path, open_store, key):
    with tarfile.open(PINNED) as archive:
        archive.extractall(tmp_path, filter="data")
    store = open_store(replace(spec_of(tmp_path, key=key), build=b"pinned"))
    assert store.held(SPACE) == KEYS[:1]
    assert list(store.get(SPACE, KEYS[:1])) == [b"the keys and values of one block"]


def test_files_are_private_and_a_key_hides_both_data_and_hashes(tmp_path, open_store):
    old = os.umask(0)
    try:
        put(open_store(spec_of(tmp_path / "new", key=SECRET)), KEYS[:1])
    finally:
        os.umask(old)
    [file] = files(tmp_path / "new")
    assert [path.stat().st_mode & 0o777 for path in (file, *file.parents[:2])] == [0o600, 0o700, 0o700]
    assert data_of(KEYS[0])[:16] not in file.read_bytes() and KEYS[0].hex()[:12] not in file.name


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a folder away needs root")
def test_another_users_folder_is_never_used(tmp_path, open_store):
    put(open_store(spec_of(tmp_path)), KEYS[:1])
    os.chown(tmp_path / SUBFOLDER, 12345, 12345)
    store = open_store(spec_of(tmp_path))
    assert (hits(store, KEYS[:1]), put(store, KEYS[1:2]), len(files(tmp_path))) == ([], [False], 1)
    assert store.stats().faults["unreachable"]


def test_the_least_recently_used_go_first_across_restarts_and_a_prefix_goes_from_its_end(tmp_path, open_store):
    spec, first, second = spec_of(tmp_path, 8), KEYS[:4], KEYS[4:8]
    with KvStore(spec) as store:
        put(store, first + second)
        store.touch(SPACE, second)
        store.touch(SPACE, first)
    store = open_store(spec)
    assert store.held(SPACE) == first + second
    put(store, KEYS[8:11])
    assert hits(store, KEYS[:11]) == [*first, second[0], *KEYS[8:11]]


def test_s3_evicts_and_remembers_a_use(monkeypatch, open_store):
    s3, prefix = use_s3(monkeypatch), f"kv-{secrets.token_hex(4)}"
    spec = spec_of(f"{s3.uri}/{prefix}", 4)

    def times():
        listed = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=f"{prefix}/{SUBFOLDER}/")["Contents"]
        return {each["Key"]: each["LastModified"] for each in listed}

    def write_clock():
        s3.client.put_object(Bucket=s3.bucket, Key=clock, Body=b"not a block")
        return times()[clock]

    put(store := open_store(spec), KEYS[:4])
    written, clock = max(times().values()), f"{prefix}/{SUBFOLDER}/clock"
    wait_until(lambda: write_clock() > written)
    store.touch(SPACE, KEYS[:1])
    wait_until(lambda: any(KEYS[0].hex() in name and time > written for name, time in times().items()))
    put(restarted := open_store(spec), KEYS[4:7])
    assert hits(restarted, KEYS[:7]) == [KEYS[0], *KEYS[4:7]]
    restarted.clear()
    assert s3.keys(prefix) == [clock]


def test_processes_share_one_limit_and_leave_other_files_alone(tmp_path, open_store):
    spec = spec_of(tmp_path, 150)
    stores, draw = [open_store(spec) for _ in range(5)], random.Random(0)
    theirs = [tmp_path / "notes.kv", tmp_path / SUBFOLDER / "notes.kv", tmp_path / SUBFOLDER / "v1-old.kv"]
    for file in theirs:
        file.write_text("mine")
        os.utime(file, (0, 0))
    (link := tmp_path / SUBFOLDER / f"v1-{'0' * 16}-00.kv").symlink_to(theirs[0])

    def size(entry):
        with contextlib.suppress(FileNotFoundError):
            return entry.stat().st_size
        return 0

    for number in range(400):
        assert draw.choice(stores).put(SPACE, number.to_bytes(4), bytes(SIZE))
        assert sum(map(size, os.scandir(tmp_path / SUBFOLDER))) <= spec.limit
    assert len(files(tmp_path)) > 140
    smaller = open_store(spec_of(tmp_path, 10))
    assert len(smaller.held(SPACE)) == 10
    smaller.clear()
    assert files(tmp_path) == sorted([*theirs[1:], link]) and theirs[0].read_text() == "mine"


@pytest.mark.parametrize("key", [None, SECRET])
def test_any_damage_is_a_counted_miss_and_heals(tmp_path, open_store, key):
    spec = spec_of(tmp_path, key=key)
    put(store := open_store(spec), KEYS[1:2])
    [neighbour] = files(tmp_path)
    put(store, KEYS[:1])
    [file] = set(files(tmp_path)) - {neighbour}
    good = file.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in (*range(34), 5000, SIZE + 47)]
    cut = [good[:length] for length in (0, 10, 32, 48, len(good) - 1)]
    for count, bad in enumerate([*flipped, *cut, good + b"\n", bytes(len(good)), neighbour.read_bytes()], 1):
        file.write_bytes(bad)
        assert hits(store, KEYS[:2]) == KEYS[1:2]
        assert store.stats().faults == NO_FAULTS | {"damaged": count} and not store.holds(SPACE, KEYS[0])
        assert all(put(store, KEYS[:1])) and hits(store, KEYS[:1])
    file.write_bytes(flipped[-1])
    put(restarted := open_store(spec), KEYS[:1])  # it has not read the block, so it does not trust the file
    assert hits(restarted, KEYS[:1])
    for each in (file, neighbour):
        each.write_bytes(flipped[-1])
    assert hits(store, KEYS[:1]) == []  # one damaged block makes it distrust those that it had verified
    assert all(put(store, KEYS[:2])) and hits(store, KEYS[:2]) == KEYS[:2]


def test_a_writer_that_is_killed_leaves_only_whole_blocks(tmp_path, open_store):
    program = f"""
import os, resource, signal
from shardline_core.kv_store.spec import KvStoreSpec
from shardline_core.kv_store.store import KvStore
from shardline_core.settings import ServeSettings
store = KvStore(KvStoreSpec.of(ServeSettings(kv_store={str(tmp_path)!r})))
store.put("", b"whole", bytes(100))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
store.put("", b"half", bytes(100_000))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode < 0
    [draft] = [file for file in files(tmp_path) if file.suffix == ".tmp"]
    store = open_store(spec_of(tmp_path))
    assert (store.held(""), list(store.get("", [b"half", b"whole"]))) == ([b"whole"], [None, bytes(100)])
    os.utime(draft, (0, 0))
    wait_until(lambda: not draft.exists())


def test_a_full_disk_keeps_the_newest_blocks_and_leaves_room_for_others(tmp_path, open_store):
    with small_disk(tmp_path / "disk", 512 << 10) as disk:
        store = open_store(spec_of(disk))
        assert all(put(store, KEYS[:60]))
        assert hits(store, KEYS[30:60]) == KEYS[30:60] and store.stats().faults["full"]
        assert shutil.disk_usage(disk).free > 20_000
        store.clear()
        filler = fill(disk)
        assert put(store, KEYS[:1]) == [False] and files(disk) == []
        filler.unlink()
        assert put(store, KEYS[:1]) == [True]


def test_a_write_that_fails_halfway_leaves_nothing_and_reads_go_on(tmp_path, open_store):
    put(store := open_store(spec_of(tmp_path)), KEYS[:1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        written = put(store, KEYS[1:2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (written, len(files(tmp_path)), store.stats().faults) == ([False], 1, NO_FAULTS | {"full": 1})
    assert hits(store, KEYS[:2]) == KEYS[:1]


def test_a_folder_that_is_removed_is_counted_and_made_again(tmp_path, open_store):
    put(store := open_store(spec_of(tmp_path / "kv")), KEYS[:2])
    shutil.rmtree(tmp_path / "kv")
    assert hits(store, KEYS[:2]) == []
    wait_until(lambda: all(put(store, KEYS[:2])))
    assert hits(store, KEYS[:2]) == KEYS[:2] and store.stats().faults["unreachable"]


def test_a_silent_store_is_late_once_and_a_lost_one_cannot_be_cleared(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_endpoint(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("shardline_core.kv_store.faults.FIRST_PAUSE_SECONDS", 600)
        with KvStore(spec_of("s3://bucket/kv")) as store:
            assert hits(store, KEYS, timeout=0.05) == [] and not store.available
            assert store.find(SPACE, KEYS) == [False] * len(KEYS) and store.stats().faults["slow"] == 1
            silent.close()
            assert put(store, KEYS[:2]) == [False, False] and store.stats().faults["unreachable"]
            with pytest.raises(SetupError, match="could not be cleared"):
                store.clear()


def test_flags_that_cannot_work_are_refused(tmp_path):
    (file := tmp_path / "file").write_text("")
    for flags, problem in [
        ({"kv_store": str(file)}, "is a file"),
        ({"kv_store": "https://user:secret@127.0.0.1/kv"}, "--kv-store https://127.0.0.1/kv cannot be written"),
        ({"kv_store": "redis://127.0.0.1"}, "--kv-store is not valid"),
        ({"kv_store": str(tmp_path), "kv_key_file": str(file)}, "holds no key"),
    ]:
        with pytest.raises(SetupError, match=problem):
            KvStoreSpec.of(ServeSettings(**flags))
    for flags in ({}, {"kv_store": "off"}, {"kv_store": str(tmp_path), "kv_store_gb": 0}):
        assert KvStoreSpec.of(ServeSettings(**flags)) is None


def test_an_added_model_uses_the_servers_key_and_stays_within_admin_paths(tmp_path):
    (key_file := tmp_path / "key").write_bytes(SECRET.secret)
    server = ServeSettings(kv_store=str(tmp_path), key_file=str(key_file), admin_paths=str(tmp_path / "open"))
    assert KvStoreSpec.of(server).key == KvStoreSpec.of(added_model(server, {"source": "m"})).key == SECRET
    assert added_model(server, {"source": "m", "kv_store": str(tmp_path / "open/kv")}).kv_store.endswith("open/kv")
    for name in ("kv_store", "kv_key_file"):
        with pytest.raises(ApiError, match="outside --admin-paths"):
            added_model(server, {"source": "m", name: str(tmp_path / "elsewhere")})
