"""Defines the name and the bytes of a stored block. docs/kv-cache.md describes both."""

import hmac
import os
import re
import struct
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

from shardline_core.storage.keys import KEY_BYTES, Key

VERSION = 1
OWN_NAME = re.compile(r"v\d+-[0-9a-f]{16}-[0-9a-f]+\.kv(\.[0-9a-f]{16}\.tmp)?")  # of any version, and of a draft
HEADER = struct.Struct("<4sI24s")  # the magic, the version and a random salt
MAGIC = b"SLKV"
TAG_BYTES = 16
NONCE = bytes(12)  # each file has a key of its own, which seals one message


class BlockFormat:
    """Names, seals and opens blocks.

    With no key, AES-GCM runs under a public one and leaves the data as it is. Its tag is then only a checksum, and a
    faster one than CRC-32 or SHA-256.
    """

    def __init__(self, key: Key | None, build: bytes) -> None:
        self._secret = (key or Key(bytes(KEY_BYTES))).derive("kv block")
        # A block's hash would let a reader of the store confirm a guess at a prompt, so names are encrypted too.
        self._names = key and AESSIV(key.derive("kv name"))
        self._build = build

    def name(self, space: str, key: bytes) -> str:
        return f"{self.prefix(space)}{(self._names.encrypt(key, None) if self._names else key).hex()}.kv"

    def prefix(self, space: str) -> str:
        return _prefix(self._secret, self._build, space)

    def key_of(self, name: str) -> bytes | None:
        """Returns the key in a name that has one of this format's prefixes, or None for a draft or a forgery."""
        try:
            key = bytes.fromhex(name.rpartition("-")[2].removesuffix(".kv"))
            return self._names.decrypt(key, None) if self._names else key
        except (ValueError, InvalidTag):
            return None

    def seal(self, name: str, data: memoryview) -> list[bytes | memoryview]:
        """Returns the parts of a block's file."""
        header = HEADER.pack(MAGIC, VERSION, os.urandom(24))
        cipher = self._cipher(name, header)
        if self._names:
            return [header, cipher.encrypt(NONCE, data, None)]
        return [header, data, cipher.encrypt(NONCE, b"", data)]

    def open(self, name: str, file: bytes) -> memoryview | None:
        """Returns a file's data, or None if it is damaged, of another version, or was written under another name."""
        header, body = file[: HEADER.size], memoryview(file)[HEADER.size :]
        if len(body) < TAG_BYTES or HEADER.unpack(header)[:2] != (MAGIC, VERSION):
            return None
        try:
            if self._names:
                return memoryview(self._cipher(name, header).decrypt(NONCE, body, None))
            self._cipher(name, header).decrypt(NONCE, body[-TAG_BYTES:], body[:-TAG_BYTES])
        except InvalidTag:
            return None
        return body[:-TAG_BYTES]

    def _cipher(self, name: str, header: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._secret, header + name.encode(), "sha256"))


@lru_cache(256)
def _prefix(secret: bytes, build: bytes, space: str) -> str:
    return f"v{VERSION}-{hmac.digest(secret, f'space {build.hex()} {space}'.encode(), 'sha256')[:8].hex()}-"
