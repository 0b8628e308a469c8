"""Tracks the blocks of sliding layers, which a sequence holds only while they are in its window. It has no tensors."""

from array import array
from collections.abc import Sequence

from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.kv_cache.block_pool import Claim
from shardline_workers.kv_cache.branch_pool import BRANCH_SLACK, BranchPool


class WindowTable:
    """Holds a sequence's blocks in the sliding layers, by position. Those before `first` are no longer its own."""

    def __init__(self) -> None:
        self.blocks = array("i")
        self.first = 0
        self.branches: list[range] = []  # the blocks that later requests are likely to go on from

    @property
    def held(self) -> "array[int]":
        return self.blocks[self.first :]


class WindowPool(BranchPool):
    """Allocates the sliding layers' blocks. A prefix is a hit only if its last window is cached here."""

    def claim(self, hit: Sequence[bytes], end: int) -> Claim:
        """Returns what a sequence of `end` blocks needs in order to start after a hit."""
        first = self.window.first_block(len(hit))
        return Claim(self, self.match(hit[first:]), min(end, first + self.window.starting_blocks) - len(hit))

    def start(self, table: WindowTable, blocks: Sequence[int], hit: int, branches: Sequence[int]) -> None:
        """Fills an empty table with the blocks of a `claim`, after a hit of so many blocks."""
        table.first = self.window.first_block(hit)
        table.blocks.extend([0] * table.first + list(blocks))
        table.branches = [range(self.window.first_block(max(end - BRANCH_SLACK, 0)), end) for end in (hit, *branches)]

    def extend(self, table: WindowTable, end: int) -> int:
        """Gives a table blocks for the positions before `end`, as far as there are any. Returns how far they reach."""
        if (new := min(-(-end // BLOCK_TOKENS) - len(table.blocks), self.free)) > 0:
            table.blocks.extend(self.acquire([], new))
        return min(end, len(table.blocks) * BLOCK_TOKENS)

    def slide(self, table: WindowTable, block: int) -> None:
        """Releases the blocks that no token attends to, from that block of the sequence on."""
        while table.first < self.window.first_block(block):
            self._leave(table.blocks[table.first], any(table.first in branch for branch in table.branches))
            table.first += 1
