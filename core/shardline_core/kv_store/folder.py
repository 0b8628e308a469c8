"""Keeps a KV store's files within its limit, while other processes write and evict there too.

The processes share no lock and no index file, so that a kill leaves nothing to repair. A file's time is its last use.
Each process lists the folder from time to time, and also whenever it has written a small share of the limit. It fills
the store only to `FILL` of the limit, which leaves room for what the others have written since its last listing.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_core.kv_store.block_file import OWN_NAME
from shardline_core.kv_store.faults import Faults
from shardline_core.kv_store.index import StoreIndex
from shardline_core.kv_store.spec import READERS, KvStoreSpec
from shardline_core.storage.store import WritableStore
from shardline_core.storage.stores import open_writable

FILL = 0.9
MAX_FILES = 250_000  # bounds the index and the time of a listing
DRAFT_SECONDS = 60  # after which a draft is taken for that of a process that was killed
LISTING_CPU_SHARE = 0.003  # a long listing is repeated less often


class Pace(NamedTuple):
    listing_seconds: float  # the least time between two routine listings
    unlisted_share: float  # of the limit, that a process may write between two listings
    touch_seconds: float  # a file that this process has touched so recently is not touched again


DISK_PACE, S3_PACE = Pace(1, 1 / 40, 1), Pace(5, 1 / 20, 60)  # S3 charges for each request


class BoundedFolder:
    """Writes, evicts and lists the files. Its methods raise SetupError if the storage fails."""

    def __init__(self, spec: KvStoreSpec, faults: Faults) -> None:
        self.index, self.lock = StoreIndex(), threading.Lock()  # the lock is never held during I/O
        self.listed = threading.Event()  # set once the first listing has ended, well or not
        self._spec, self._faults, self._room = spec, faults, int(spec.limit * FILL)
        self._pace = DISK_PACE if spec.location.is_local else S3_PACE
        self._stop, self._wake = threading.Event(), threading.Event()
        self._files: WritableStore | None = None
        self._evicting = threading.RLock()  # held through each listing and eviction
        self._unlisted: float = spec.limit  # the bytes written since the last listing; the first write needs one
        self._writing = self._clears = 0  # the bytes being written, and how often the store has been cleared
        self._to_touch: dict[str, int] = {}
        self._touched: dict[str, int] = {}
        threading.Thread(target=self._maintain, name="kv-store", daemon=True).start()

    def close(self) -> None:
        """Ends the background thread, once it has passed on the last touches or a second has gone by."""
        deadline = time.monotonic() + 1
        while self._to_touch and time.monotonic() < deadline:
            time.sleep(0.005)
        self._stop.set()
        self._wake.set()

    @property
    def files(self) -> WritableStore:
        """The storage. It is opened on first use, and not before the folder is known to be this user's."""
        if self._files is None:
            with self._evicting:
                if self._files is None:
                    (files := open_writable(self._spec.location, self._stop)).make_private_folder()
                    self._files = files
        return self._files

    def write(self, name: str, parts: Sequence[bytes | memoryview]) -> bool:
        """Evicts what it must and writes a file. Returns False if there can be no room, or the store was cleared."""
        size, clears = sum(map(len, parts)), self._clears
        if not self._reserve(size):
            return False
        try:
            self.files.put(name, parts)
            with self.lock:
                if is_kept := clears == self._clears:
                    self.index.use(name, size, time.time_ns())
                    self.index.sound.add(name)
        finally:
            with self.lock:
                self._writing -= size
        if not is_kept:
            self.delete([name])
        return is_kept

    def touch(self, names: Iterable[str]) -> None:
        """Makes the files the most recently used, in this order. The storage is told in the background."""
        with self.lock:
            for now, name in enumerate(names, time.time_ns()):
                if file := self.index.files.get(name):
                    self.index.use(name, file.size, now)
                    if now > self._touched.get(name, 0) + self._pace.touch_seconds * 1e9:
                        self._to_touch[name] = now
        if self._to_touch:
            self._wake.set()

    def delete(self, names: Sequence[str]) -> None:
        with self.lock:
            for name in names:
                self.index.remove(name)
        if len(names) < READERS or self._spec.location.is_local:
            for name in names:
                self.files.delete(name)
        else:
            with ThreadPoolExecutor(READERS, "kv-store") as pool:
                list(pool.map(self.files.delete, names))

    def clear(self) -> None:
        with self.lock:
            self._clears += 1
        with self._evicting:
            self._list()
            with self.lock:
                names = list(self.index.files)
            self.delete(names)

    def _reserve(self, size: int) -> bool:
        if size > self._room:
            self._faults.add("full", f"a block of {size:,} bytes does not fit in --kv-store-gb.")
            return False
        with self._evicting:
            if self._unlisted + size > self._spec.limit * self._pace.unlisted_share:
                self._list()
            most = self._room - self._writing - size
            if self.files.is_nearly_full(size):  # the store stops growing, and a new block replaces old ones
                self._faults.add("full", f"the disk of {self.files.describe()} is nearly full.")
                if self.index.bytes < size:
                    return False
                most = min(most, self.index.bytes - size)
            self._evict(most, MAX_FILES - 1)
            self._unlisted += size
            with self.lock:
                self._writing += size
        return True

    def _evict(self, most_bytes: int, most_files: int) -> None:
        with self.lock:
            names = self.index.pop_oldest(most_bytes, most_files)
        self.delete(names)

    def _list(self) -> None:
        if self.files.make_private_folder():
            self._faults.add("unreachable", f"{self.files.describe()} was gone, and has been made again.")
        with self.lock:
            self.index.begin_listing()
        listed = {name: file for name, file in self.files.listing().items() if OWN_NAME.fullmatch(name)}
        with self.lock:
            self.index.end_listing(listed)
        self._unlisted, stale = 0, time.time_ns() - DRAFT_SECONDS * 10**9
        self.delete([name for name, file in listed.items() if name.endswith(".tmp") and file.touched_ns < stale])

    def _maintain(self) -> None:
        due = 0.0
        while not self._stop.is_set():
            self._wake.clear()
            try:
                if time.monotonic() >= due:
                    due, started = time.monotonic() + self._pace.listing_seconds, time.thread_time()
                    with self._evicting:
                        self._list()
                        due = max(due, time.monotonic() + (time.thread_time() - started) / LISTING_CPU_SHARE)
                        self._evict(self._room, MAX_FILES)
                self._send_touches()
            except SetupError as error:
                self._to_touch.clear()
                self._faults.add_error(error)
            except CancelledError:
                break
            self.listed.set()
            self._wake.wait(max(due - time.monotonic(), 0))
        if self._files:
            self._files.close()

    def _send_touches(self) -> None:
        if not self._to_touch:
            return
        with self.lock:
            touches, recent = dict(self._to_touch), time.time_ns() - self._pace.touch_seconds * 1e9
            self._touched = {name: now for name, now in (self._touched | touches).items() if now > recent}
        for name, now in touches.items():
            self.files.touch(name, now)
            with self.lock:
                if self._to_touch.get(name) == now:
                    del self._to_touch[name]
