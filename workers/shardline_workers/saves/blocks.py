"""A save's files as bytes: hashed in blocks as they are stored, and encrypted beneath the hashes if there is a key.

The manifest is authenticated with the key and holds the hashes, so the cipher itself needs no tag (encrypt-then-MAC),
and any part of a file can be read alone.
"""

import hashlib
import secrets
from bisect import bisect_left, bisect_right
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardline_workers.errors import SetupError
from shardline_workers.saves.manifest import StoredFile
from shardline_workers.storage.keys import Key
from shardline_workers.storage.store import Store

ALIGNMENT = 64


class Cipher:
    """AES-256-CTR with one file's own key. The counter is the position in the file."""

    def __init__(self, key: Key, salt: str | None = None) -> None:
        self.salt = secrets.token_hex(16) if salt is None else salt
        self._key = key.derive(f"file {self.salt}")

    def apply(self, data: bytes | memoryview, offset: int) -> NDArray[np.uint8]:
        """Encrypts or decrypts the bytes that lie at `offset`."""
        from cryptography.hazmat.primitives import ciphers

        counter, skip = divmod(offset, 16)
        stream = ciphers.Cipher(ciphers.algorithms.AES(self._key), ciphers.modes.CTR(counter.to_bytes(16))).encryptor()
        stream.update(bytes(skip))
        out = np.empty(len(data) + 16, np.uint8)
        return out[: stream.update_into(data, out.data)]


class VerifiedFile:
    """Gives out no byte before its block's hash has been checked."""

    def __init__(self, store: Store, name: str, stored: StoredFile) -> None:
        self.what = store.describe(name)
        self._store, self._name, self._blocks = store, name, stored.blocks
        self._edges = [0, *accumulate(length for length, _ in stored.blocks)]
        self.size = self._edges[-1]

    def check_size(self) -> None:
        if (size := self._store.stat(self._name).size) != self.size:
            fault = "truncated" if size < self.size else "corrupt"
            raise SetupError(
                f"{self.what} is {fault}: it has {size:,} bytes, and its manifest says {self.size:,}. Copy it again."
            )

    def cover(self, offset: int, length: int) -> range:
        """The bytes that are read for these."""
        return range(self._edges[bisect_right(self._edges, offset) - 1], self._edges[self._block_end(offset + length)])

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        cover = self.cover(offset, length)
        lead = offset - cover.start
        spare = np.empty(len(cover) + ALIGNMENT, np.uint8)
        buffer = spare[-(spare.ctypes.data + lead) % ALIGNMENT :][: len(cover)]
        self._store.read_into(self._name, cover.start, buffer.data)
        for block in range(self._block_end(cover.start), self._block_end(cover.stop)):
            start, stop = self._edges[block : block + 2]
            if sha256(buffer[start - cover.start : stop - cover.start].data) != self._blocks[block][1]:
                raise SetupError(
                    f"{self.what} is corrupt: bytes {start:,} to {stop:,} do not match their hash in the manifest. "
                    "Copy it again."
                )
        return buffer[lead : lead + length]

    def _block_end(self, position: int) -> int:
        return bisect_left(self._edges, position)


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
