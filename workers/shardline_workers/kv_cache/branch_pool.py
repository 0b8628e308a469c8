"""Holds what the pools of sliding and of recurrent layers share: a prefix can be resumed at only some of its blocks."""

from collections.abc import Sequence

from shardline_core.window import Window, window_key
from shardline_workers.kv_cache.block_pool import BlockPool

BRANCH_SLACK = 2  # blocks. A chat's next turn may rewrite the last few tokens of the prompt before it


class BranchPool(BlockPool):
    """Allocates the blocks of layers that need only a prefix's last `window` in order to go on from it.

    Later requests mostly go on from a *branch*: the end of a prompt, of a reply, or of a prefix that two requests have
    shared. The other blocks are seldom asked for again, and one long prompt has enough to flush the pool, so they are
    demoted.
    """

    def __init__(self, blocks: int, window: Window) -> None:
        super().__init__(blocks)
        self.window = window

    def longest_hit(self, hashes: Sequence[bytes]) -> int:
        return self.window.longest_hit(hashes, self._block_of.__contains__)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        stored, evicted = super().take_changes()
        return list(map(window_key, stored)), list(map(window_key, evicted))

    def _leave(self, block: int, is_branch: bool) -> None:
        """Releases a block that its sequence has gone past."""
        self.release([block])
        if not is_branch:
            self.demote([block])
