"""Keeps KV blocks in host memory, behind the device's cache."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from shardline_workers.kv_cache.layout import Bytes

ENTRY_BYTES = 300  # what Python spends on a block besides its data


class HostTier:
    """Holds up to `capacity` bytes of blocks, and evicts the least recently used. Any thread may call it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = self.written = 0  # in bytes
        self._blocks: OrderedDict[bytes, Bytes] = OrderedDict()
        self._changes: dict[bytes, bool] | None = None  # None while nobody takes them
        self.space = ""
        self._lock = threading.Lock()

    def use(self, space: str) -> None:
        """Makes it hold blocks of this space, and of no other."""
        if space != self.space:
            self.space = space
            self.clear()

    def holds(self, space: str, key: bytes) -> bool:
        return space == self.space and key in self._blocks

    def get(self, space: str, key: bytes) -> Bytes | None:
        with self._lock:
            return self._blocks.get(key) if space == self.space else None

    def touch(self, space: str, keys: Iterable[bytes]) -> None:
        """Makes those of the blocks that it holds the most recently used, in this order."""
        with self._lock:
            for key in keys:
                if self.holds(space, key):
                    self._blocks.move_to_end(key)

    def put(self, space: str, key: bytes, data: Bytes) -> None:
        if (size := data.nbytes + ENTRY_BYTES) > self.capacity:
            return
        data = data.copy()  # or it would keep its whole batch alive
        with self._lock:
            if space != self.space or key in self._blocks:
                return
            while self.used + size > self.capacity:
                victim, old = self._blocks.popitem(last=False)
                self.used -= old.nbytes + ENTRY_BYTES
                self._note(victim, False)
            self._blocks[key] = data
            self.used, self.written = self.used + size, self.written + data.nbytes
            self._note(key, True)

    def clear(self) -> None:
        with self._lock:
            for key in self._blocks:
                self._note(key, False)
            self._blocks.clear()
            self.used = 0

    def report_all(self) -> None:
        """Makes the next `take_changes` describe all that it holds."""
        with self._lock:
            self._changes = (self._changes or {}) | dict.fromkeys(self._blocks, True)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Returns the keys that were stored, and those that were evicted, since the last call."""
        if not self._changes:
            return [], []
        with self._lock:
            changes, self._changes = self._changes, {}
        return [key for key, held in changes.items() if held], [key for key, held in changes.items() if not held]

    def _note(self, key: bytes, held: bool) -> None:
        if self._changes is not None:
            self._changes[key] = held
