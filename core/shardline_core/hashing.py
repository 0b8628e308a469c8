"""Computes the block hashes by which the router and the ranks both name a cached prefix."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256

from shardline_core.messages import PromptImage

BLOCK_TOKENS = 16
HASH_BYTES = 32


def root_hash(version: str, cache_salt: str, adapter: str = "", long: bool = False) -> bytes:
    """Returns the parent of a sequence's first block. `long` is true if LongRoPE uses its long factors."""
    return sha256(b"root" + sha256(f"{version}+{adapter}+{long:d}".encode()).digest() + cache_salt.encode()).digest()


def block_hashes(
    parent: bytes, tokens: Sequence[int], images: Sequence[PromptImage] = (), first: int = 0
) -> list[bytes]:
    """Returns one hash for each whole block of `tokens`, each chained to the one before.

    `first` is the position of the first token. An image's hash enters the block in which the image starts.
    """
    data = array("i", tokens)
    raw, size = data.tobytes(), BLOCK_TOKENS * data.itemsize
    hashes, marks = [], defaultdict[int, bytes](bytes)
    for image in images:
        block, offset = divmod(image.start - first, BLOCK_TOKENS)
        marks[block] += bytes([offset]) + image.hash
    for block, end in enumerate(range(size, len(raw) + 1, size)):
        parent = sha256(b"block" + parent + raw[end - size : end] + marks.get(block, b"")).digest()
        hashes.append(parent)
    return hashes
