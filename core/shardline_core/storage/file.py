"""Reads byte ranges of one large file in a store."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardline_core.storage.store import Stat, Store


class Readable(Protocol):
    what: str  # its name, for errors
    size: int

    def read(self, offset: int, length: int) -> NDArray[np.uint8]: ...


class PlainFile:
    """Reads ranges of an unencrypted file that has no hashes, and fails if the file has changed since `stat`."""

    def __init__(self, store: Store, name: str, stat: Stat) -> None:
        self.what, self.size = store.describe(name), stat.size
        self._store, self._name, self._tag = store, name, stat.tag

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        buffer = np.empty(length, np.uint8)
        self._store.read_into(self._name, offset, buffer.data, self._tag)
        return buffer
