"""Reads single tensors of a tensorizer file through the library, which gets its bytes from our storage layer.

The library has no public way to list shapes or to read a tensor without keeping it, so two private names are used:
`_metadata` and `_bulk_load_uncached`.
"""

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from torch import Tensor

from shardline_workers.errors import SetupError, first_line
from shardline_workers.storage.file import Readable
from shardline_workers.storage.keys import Key
from shardline_workers.weights.formats.grid import BLOCK_BYTES

INDEX_START = 73  # after the magic, the file's header and the index's length
MAX_INDEX_BYTES = 64 << 20
MAX_HEADER_BYTES = 1 << 20  # of one tensor
NUMPY_TYPES = {"<f4": "float32", "<f2": "float16", "|i1": "int8", "|u1": "uint8"}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    header: int  # where it starts
    data: range


def import_tensorizer(encrypted: bool) -> Any:
    import tensorizer
    import tensorizer._crypt

    if encrypted and not tensorizer._crypt.available:
        raise SetupError("Encrypted tensorizer files need libsodium on every node: 'apt install libsodium23'.")
    return tensorizer


class Window(io.RawIOBase):
    """A file object over ranged reads. It reads ahead, but never past `limit`."""

    def __init__(self, file: Readable, start: memoryview) -> None:
        self._file, self._position = file, 0
        self._at, self._held, self._limit = 0, start, len(start)

    def aim(self, at: int, limit: int) -> memoryview:
        """Returns what it now holds, from `at`."""
        self._at, self._limit = at, limit
        self._held = self._file.read(at, min(limit - at, BLOCK_BYTES + MAX_HEADER_BYTES)).data
        return self._held

    def release(self) -> None:
        self._held, self._limit = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, filled = memoryview(buffer).cast("B"), 0
        if self._position + len(out) > self._limit:  # the library takes no notice of a short read
            raise ValueError("a tensor's header does not match the index")
        while filled < len(out):
            if not 0 <= self._position - self._at < len(self._held):
                self.aim(self._position, self._limit)
            run = self._held[self._position - self._at :][: len(out) - filled]
            out[filled : filled + len(run)] = run
            filled, self._position = filled + len(run), self._position + len(run)
        return filled


class TensorizerFile:
    """Any thread may read. `verify` checks the library's own hashes."""

    def __init__(self, file: Readable, key: Key | None, verify: bool) -> None:
        self.what = file.what
        self._file, self._key, self._verify = file, key, verify
        self._library = import_tensorizer(encrypted=key is not None)
        self._idle: deque[tuple[Any, Window]] = deque()
        length = int.from_bytes(file.read(0, min(INDEX_START, file.size))[-8:].tobytes(), "little")
        if length > min(MAX_INDEX_BYTES, file.size - INDEX_START):
            raise SetupError(f"{self.what} is truncated or corrupt: its index does not fit in it. Copy it again.")
        self._prologue = file.read(0, INDEX_START + length).data
        with self._reader("its index") as (reader, _):
            self._paths = {".".join(map(str, path)): path for path in reader._metadata}
            self.entries = {name: _entry(reader._metadata[path]) for name, path in self._paths.items()}
        for name, entry in self.entries.items():
            if entry.data.stop > file.size:
                raise SetupError(f"{self.what} is truncated: it ends before the end of {name}. Copy it again.")

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def read(self, name: str) -> Tensor:
        with self._reader(name) as (reader, window):
            entry = self.entries[name]
            header_bytes = entry.data.start - entry.header
            # The library would allocate whatever a damaged header asks for.
            if not 8 <= header_bytes <= MAX_HEADER_BYTES:
                raise ValueError("its header's length is wrong")
            if int.from_bytes(window.aim(entry.header, entry.data.stop)[:8], "little") != header_bytes:
                raise ValueError("its header does not match the index")
            [loaded] = reader._bulk_load_uncached([self._paths[name]])
            tensor: Tensor = loaded.parameter.detach()
            if (str(tensor.dtype), tensor.shape) != (f"torch.{entry.dtype}", entry.shape):
                raise ValueError("its type or shape does not match the index")
            if self._verify and not loaded.header.hashes:
                raise ValueError("it has no hash")
            return tensor

    @contextlib.contextmanager
    def _reader(self, subject: str) -> Iterator[tuple[Any, Window]]:
        try:
            try:
                reader, window = self._idle.pop()
            except IndexError:
                reader, window = self._new_reader()
            try:
                yield reader, window
            finally:
                window.release()
                self._idle.append((reader, window))
        except (SetupError, CancelledError):
            raise
        except self._library.CryptographyError:
            raise SetupError(
                f"Wrong key for {self.what}, or it is corrupt: {subject} cannot be decrypted. Check the key file."
            ) from None
        except Exception as error:  # its parser raises many kinds
            reason = "it fails its hash check" if "HashMismatch" in type(error).__name__ else first_line(error)[:200]
            raise SetupError(f"{self.what} is corrupt at {subject}: {reason}. Copy it again.") from None

    def _new_reader(self) -> tuple[Any, Window]:
        window = Window(self._file, self._prologue)
        encryption = self._library.DecryptionParams.from_key(self._key.secret) if self._key else None
        reader = self._library.TensorDeserializer(
            window, device="cpu", lazy_load=True, num_readers=1, verify_hash=self._verify, encryption=encryption
        )
        return reader, window


def _entry(listed: Any) -> Entry:
    numpy_type, _, torch_type = listed.dtype.partition("\0")
    dtype = torch_type.removeprefix("torch.") or NUMPY_TYPES.get(numpy_type, numpy_type)
    data = range(listed.data_offset, listed.data_offset + listed.data_length)
    return Entry(dtype, tuple(listed.shape), listed.offset, data)
