"""Encrypts the blocks of a save's file with AES-256-GCM. Their tags go in the manifest, so no offset changes."""

import secrets

import numpy as np
from numpy.typing import NDArray

from shardline_core.storage.keys import Key

TAG_BYTES = 16


class FileCipher:
    """Holds a key that is derived for one file. A block's nonce is its offset, so a block cannot be moved."""

    def __init__(self, key: Key, salt: str | None = None) -> None:
        from cryptography.hazmat.primitives import ciphers

        self.salt = secrets.token_hex(16) if salt is None else salt
        self._ciphers, self._key = ciphers, key
        self._aes = ciphers.algorithms.AES(key.derive(f"gcm {self.salt}"))

    def seal(self, block: bytes | memoryview, offset: int) -> tuple[bytes, str]:
        """Returns the ciphertext of the block at `offset`, and its tag."""
        stream = self._ciphers.Cipher(self._aes, self._ciphers.modes.GCM(offset.to_bytes(12))).encryptor()
        return stream.update(block) + stream.finalize(), stream.tag.hex()

    def open_into(self, block: memoryview, offset: int, tag: str, out: memoryview) -> bool:
        """Decrypts a block, and returns whether it is authentic. `out` must be 15 bytes longer than the block."""
        from cryptography.exceptions import InvalidTag

        mode = self._ciphers.modes.GCM(offset.to_bytes(12), bytes.fromhex(tag))
        stream = self._ciphers.Cipher(self._aes, mode).decryptor()
        stream.update_into(block, out)
        try:
            stream.finalize()
        except InvalidTag:
            return False
        return True

    def decrypt_ctr(self, data: memoryview, offset: int) -> NDArray[np.uint8]:
        """Decrypts bytes of a save of version 1 or 2, which used AES-CTR and hashed the ciphertext."""
        ciphers, (counter, skip) = self._ciphers, divmod(offset, 16)
        aes = ciphers.algorithms.AES(self._key.derive(f"file {self.salt}"))
        stream = ciphers.Cipher(aes, ciphers.modes.CTR(counter.to_bytes(16))).decryptor()
        stream.update(bytes(skip))
        out = np.empty(len(data) + 16, np.uint8)
        return out[: stream.update_into(data, out.data)]
