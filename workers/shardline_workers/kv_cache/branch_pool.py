"""Holds what the pools of sliding and of recurrent layers share: a prefix can be resumed at only some of its blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from shardline_core.window import Window, window_key
from shardline_workers.kv_cache.block_pool import BlockPool

BRANCH_SLACK = 2  # blocks. A chat's next turn may rewrite the last few tokens of the prompt before it


class BranchPool(BlockPool):
    """Allocates the blocks of layers that need only a prefix's last `window` in order to go on from it.

    Later requests mostly go on from a *branch*: the end of a prompt, of a reply, or of a prefix that two requests have
    shared. The other blocks are seldom asked for again, and one long prompt has enough to flush the pool, so they are
    evicted first while they are over half of the idle ones.
    """

    def __init__(self, blocks: int, window: Window) -> None:
        super().__init__(blocks)
        self.window = window
        self._passed: OrderedDict[int, None] = OrderedDict()  # the idle blocks that are before no branch

    def longest_hit(self, hashes: Sequence[bytes]) -> int:
        return self.window.longest_hit(hashes, self._block_of.__contains__)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        stored, evicted = super().take_changes()
        return list(map(window_key, stored)), list(map(window_key, evicted))

    def _leave(self, block: int, is_branch: bool) -> None:
        """Releases a block that its sequence has gone past."""
        self.release([block])
        if block in self._idle and not is_branch:
            self._passed[block] = None

    def _wake(self, block: int) -> None:
        super()._wake(block)
        self._passed.pop(block, None)

    def _eviction_queues(self) -> list[Iterable[int]]:
        return [self._passed, self._idle]

    def _victim(self) -> int:
        return next(iter(self._passed)) if 2 * len(self._passed) > len(self._idle) else super()._victim()
