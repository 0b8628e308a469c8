"""Says which KV blocks a sliding layer needs, by one rule for the ranks and for the router's view of their caches."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from shardline_core.hashing import BLOCK_TOKENS, HASH_BYTES


class Window(Struct, frozen=True):
    """Describes how far back a token attends: `size` positions, or if `chunked`, to the last multiple of `size`."""

    size: int
    chunked: bool = False
    image_rows: int = 0  # the most tokens that must share a step, because they see each other

    @property
    def blocks(self) -> int:
        """The most blocks that a decoding sequence holds: its window, its last block, and one for a step in flight."""
        return -(-self.size // BLOCK_TOKENS) + 2

    @property
    def starting_blocks(self) -> int:
        """The blocks that a long prompt must find free, so that it starts only if it has room to go on in chunks."""
        return 2 * self.blocks + -(-self.image_rows // BLOCK_TOKENS)

    def first_block(self, block: int) -> int:
        """Returns the index of the earliest block that a sequence's tokens attend to, from that block on."""
        position = block * BLOCK_TOKENS
        return (position - position % self.size if self.chunked else max(position + 1 - self.size, 0)) // BLOCK_TOKENS

    def longest_hit(self, hashes: Sequence[bytes], is_cached: Callable[[bytes], bool]) -> int:
        """Counts the blocks of the longest prefix whose last window is cached, so that a sequence can go on from it."""
        hit = index = len(hashes)
        while index > self.first_block(hit):
            index -= 1
            if not is_cached(hashes[index]):
                hit = index
        return hit


# A recurrent layer goes on from the snapshot at the end of a block, which is the rule of a window into that one block.
SNAPSHOT = Window(2)


def window_key(block_hash: bytes) -> bytes:
    """Names the sliding or recurrent layers' part of a block in a report. The hash itself names the others' part."""
    return b"w" + block_hash


def is_window_key(key: bytes) -> bool:
    return len(key) == HASH_BYTES + 1
