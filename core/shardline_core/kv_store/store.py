"""Keeps KV blocks in a folder or on S3. No answer depends on it, so a fault is counted and is then only a miss."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from typing import Self, TypeVar

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_core.kv_store.block_file import BlockFormat
from shardline_core.kv_store.faults import Backoff, Faults
from shardline_core.kv_store.folder import BoundedFolder
from shardline_core.kv_store.spec import READERS, KvStoreSpec
from shardline_core.storage.store import MissingError

Result = TypeVar("Result")

MAX_FILE_BYTES = 2**31 - 1  # the most that one call of AES-GCM takes
TIMEOUT_SECONDS = 10.0


class KvStoreStats(Struct, frozen=True):
    """Holds the whole store's size, and this process's counts since it opened the store."""

    bytes: int
    blocks: int
    written_bytes: int
    faults: dict[str, int]


class KvStore:
    """Maps a space and a key to a block's bytes. Any thread may call it.

    A space names all that decides a block's bytes besides its key, such as the weights version and the KV's type.
    `put`, `find`, `get` and `clear` wait for the storage, and the other methods do not. Only `clear` raises.
    """

    def __init__(self, spec: KvStoreSpec) -> None:
        self.parallel = 1 if spec.location.is_local else READERS  # the calls of `put` that are worth making at once
        self._format, self._faults = BlockFormat(spec.key, spec.build), Faults()
        self._folder = BoundedFolder(spec, self._faults)
        self._index, self._lock = self._folder.index, self._folder.lock
        self._readers = ThreadPoolExecutor(READERS, "kv-store")
        self._reads, self._writes = Backoff(), Backoff()
        self._written_bytes = 0
        self._keys: dict[str, dict[str, bytes | None]] = {}  # what the names meant at the last `held` of a space

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._folder.close()
        self._readers.shutdown(wait=False, cancel_futures=True)

    @property
    def available(self) -> bool:
        """Is False for a while after a read has failed or was late. Reads then miss at once."""
        return not self._reads.is_paused

    @property
    def changes(self) -> int:
        """A number that moves whenever the blocks that `held` lists may have."""
        return self._index.changes

    def wait_listed(self, timeout: float) -> bool:
        """Waits until the store's first listing has ended."""
        return self._folder.listed.wait(timeout)

    def holds(self, space: str, key: bytes) -> bool:
        """Says whether the store held a block when this process last looked."""
        return self._format.name(space, key) in self._index.files

    def held(self, space: str) -> list[bytes]:
        """Lists the keys for which `holds` is true, the most recently used first."""
        prefix, known = self._format.prefix(space), self._keys.get(space, {})
        with self._lock:
            names = list(reversed(self._index.files))
        keys = {name: known.get(name) or self._format.key_of(name) for name in names if name.startswith(prefix)}
        self._keys = {space: keys}
        return list(filter(None, keys.values()))

    def touch(self, space: str, keys: Sequence[bytes]) -> None:
        """Marks a prefix's blocks as just used, so that its end is evicted before its start."""
        self._folder.touch([self._format.name(space, key) for key in reversed(keys)])

    def put(self, space: str, key: bytes, data: bytes | memoryview) -> bool:
        """Stores a block, and returns whether the store now holds it.

        It replaces a file that this process has not verified, so that damage heals when a block is recomputed.
        """
        if self._writes.is_paused:
            return False
        name, view = self._format.name(space, key), memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        try:
            if name in self._index.sound and self._folder.files.has(name):
                return True
            if not self._folder.write(name, self._format.seal(name, view)):
                return False
        except SetupError as error:
            self._faults.add_error(error)
            self._writes.fail()
            return False
        except CancelledError:
            return False
        self._writes.succeed()
        with self._lock:
            self._written_bytes += len(view)
        return True

    def find(self, space: str, keys: Sequence[bytes], timeout: float = TIMEOUT_SECONDS) -> list[bool]:
        """Says which blocks the store holds. Unlike `holds`, it sees those that another process has just written."""
        names = [self._format.name(space, key) for key in keys]
        unknown = [name for name in names if name not in self._index.files]
        deque(self._each(self._look, unknown, timeout), 0)
        return [self.available and name in self._index.files for name in names]

    def get(self, space: str, keys: Sequence[bytes], timeout: float = TIMEOUT_SECONDS) -> Iterator[memoryview | None]:
        """Yields each block's data, or None if it is missing, damaged or late. It waits `timeout` seconds in all."""
        return self._each(self._read, [self._format.name(space, key) for key in keys], timeout)

    def clear(self) -> None:
        """Removes every block, of any model, key or version. Raises SetupError if some may be left."""
        try:
            self._folder.clear()
        except SetupError as error:
            self._faults.add_error(error)
            raise SetupError(f"The KV store could not be cleared. {error}") from None

    def stats(self) -> KvStoreStats:
        return KvStoreStats(self._index.bytes, len(self._index.files), self._written_bytes, dict(self._faults.counts))

    def _each(self, task: Callable[[str], Result], names: Sequence[str], timeout: float) -> Iterator[Result | None]:
        """Yields the task's result for each name, running ahead on threads. After a fault, it yields only None."""
        waiting, done = iter(names), 0
        ahead: deque[Future[Result]] = deque()
        try:
            while done < len(names) and self.available:
                ahead += (self._readers.submit(task, name) for name in islice(waiting, 2 * READERS - len(ahead)))
                started = time.monotonic()
                result = ahead.popleft().result(max(timeout, 0))
                timeout -= time.monotonic() - started
                done += 1
                yield result
            self._reads.succeed()
        except TimeoutError:
            self._faults.add("slow", "it did not answer in time.")
            self._reads.fail()
        except SetupError as error:
            self._faults.add_error(error)
            self._reads.fail()
        except (CancelledError, RuntimeError):  # the store has been closed
            pass
        finally:
            for future in ahead:
                future.cancel()
        yield from [None] * (len(names) - done)

    def _look(self, name: str) -> None:
        try:
            size = self._folder.files.stat(name).size
        except MissingError:
            return
        with self._lock:
            self._index.use(name, size, time.time_ns())

    def _read(self, name: str) -> memoryview | None:
        file = self._folder.files.read_if_there(name, MAX_FILE_BYTES)
        if file is None:
            with self._lock:
                self._index.remove(name)
            return None
        if (data := self._format.open(name, file)) is None:
            self._faults.add("damaged", f"a block in {self._folder.files.describe()} is damaged.")
            with self._lock:
                self._index.sound.clear()  # its neighbours may be damaged too
            self._folder.delete([name])
            return None
        with self._lock:
            self._index.use(name, len(file), time.time_ns())
            self._index.sound.add(name)
        return data


def clear_store(spec: KvStoreSpec) -> None:
    """Clears a store from a process that does not keep it open."""
    with KvStore(spec) as store:
        store.clear()
