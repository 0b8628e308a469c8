"""Opens a file on any storage as a stream that can be read more than once."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from shardline_core.errors import SetupError
from shardline_core.storage.location import Location
from shardline_core.storage.store import Store
from shardline_core.storage.stores import open_store

_READ_BYTES = 4 << 20


@contextlib.contextmanager
def opener(source: str) -> Iterator[Callable[[], IO[bytes]]]:
    """Gives a function that opens the input at its start. A read fails if the file has changed meanwhile."""
    location = Location.parse(source)
    path = Path(location.base) if location.is_local and source != "-" else None
    if path and (path.is_dir() or not path.exists()):
        raise SetupError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Name a file of batch lines.")
    if source == "-" or (path and not path.is_file()):  # a pipe can be read only once
        with tempfile.TemporaryFile() as copy, path.open("rb") if path else sys.stdin.buffer as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield lambda: io.BufferedReader(io.FileIO(f"/proc/self/fd/{copy.fileno()}"))
        return
    folder, name = location.split()
    with open_store(folder) as store:
        yield stored(store, name)


def stored(store: Store, name: str) -> Callable[[], IO[bytes]]:
    size, tag, *_ = store.stat(name)
    return lambda: io.BufferedReader(_Ranges(store, name, size, tag))


class _Ranges(io.RawIOBase):
    """Reads a stored file in large ranges, however little is asked for."""

    def __init__(self, store: Store, name: str, size: int, tag: str) -> None:
        self._store, self._name, self._size, self._tag, self._at = store, name, size, tag, 0
        self._start, self._range = 0, bytearray()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if not self._start <= self._at < self._start + len(self._range):
            self._start, self._range = self._at, bytearray(max(0, min(_READ_BYTES, self._size - self._at)))
            self._store.read_into(self._name, self._at, memoryview(self._range), self._tag)
        data = self._range[self._at - self._start : self._at - self._start + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
