"""Divides the KV cache's memory between full layers and sliding or recurrent ones. It imports no torch."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.window import Window
from shardline_workers.kv_cache.spec import CacheBlocks, CacheFormat, CacheSpec, PagedKv, RecurrentState
from shardline_workers.kv_cache.state_pool import reserved_slots

# The split suits sequences of this length, or of this many windows if that is less. Longer ones would gain little
# more, and would leave the sliding layers too few blocks for a crowd of short ones.
LONG_SEQUENCE, MOST_WINDOWS = 16384, 8
LEAST_SLOTS = 8  # of recurrent state, which a cache of any size has besides
MOST_SLOT_TOKENS = 4096


class CacheSplit(NamedTuple):
    """Spends the memory of so many tokens in every layer, which is what --kv-cache-tokens gives, on two pools.

    The sliding layers get fewer tokens than that, and the full layers get more with what is saved. Recurrent layers
    get a slot of state for every `slot_tokens`, which is chosen to give them about as much memory as the others have.
    """

    window: Window | None = None  # None if there is one pool
    stretch: float = 1.0  # the full pool's blocks for each of the window pool's
    sliding_share: float = 0.0  # of a token's bytes
    slot_tokens: int = 0  # 0 if no layer is recurrent

    @classmethod
    def of(
        cls, ranks: Sequence[Counter[CacheSpec]], format: CacheFormat, longest: int, image_rows: int = 0
    ) -> "CacheSplit":
        """Plans the split for each rank's layers, and sequences of up to `longest` tokens."""
        if state := sum(map(state_bytes, ranks)):
            token = sum(token_bytes(caches, format) for caches in ranks)
            return cls(slot_tokens=min(max(state // max(token, 1), BLOCK_TOKENS), MOST_SLOT_TOKENS))
        sliding = {each for caches in ranks for each in caches if isinstance(each, PagedKv) and each.window}
        windows = {Window(each.window, each.chunked) for each in sliding}
        if not windows:
            return cls()
        window = windows.pop() if len(windows) == 1 else Window(max(each.size for each in windows))
        window = Window(window.size, window.chunked, image_rows)
        stretch = min(min(longest, LONG_SEQUENCE) / (window.blocks * BLOCK_TOKENS), MOST_WINDOWS)
        sizes = [{each: each.token_bytes(format) * layers for each, layers in caches.items()} for caches in ranks]
        shares = [
            sum(own[each] for each in own if each in sliding) / sum(own.values()) for own in sizes if any(own.values())
        ]
        return cls(window, stretch, min(shares)) if stretch > 1 else cls()  # the least, so that no rank needs more

    def blocks(self, tokens: int) -> CacheBlocks:
        """Sizes the pools. The window pool always has what one sequence needs to run alone."""
        budget, share = -(-tokens // BLOCK_TOKENS), self.sliding_share
        if self.slot_tokens:
            return CacheBlocks(budget, states=LEAST_SLOTS + tokens // self.slot_tokens)
        if not self.window or budget <= (least := self.window.starting_blocks):
            return CacheBlocks(budget)
        full = budget / (1 - share + share / self.stretch)
        if full < least * self.stretch:
            full = (budget - share * least) / (1 - share)
        return CacheBlocks(max(int(full), budget), max(int(full / self.stretch), least))

    def context(self, tokens: int) -> int:
        """Returns the tokens of context that fit in that memory."""
        blocks = self.blocks(tokens)
        return blocks.full * BLOCK_TOKENS if blocks.window else tokens

    def tokens_for(self, context: int) -> int:
        """Returns the least memory that holds so much context."""
        return bisect_left(range(context), context, key=self.context)

    def sequences(self, tokens: int, length: int) -> int:
        """Counts the sequences of that length that decode together in that memory."""
        blocks, each = self.blocks(tokens), -(-length // BLOCK_TOKENS)
        if blocks.states:
            return min(tokens // BLOCK_TOKENS // each, blocks.states - reserved_slots(blocks.states))
        if not (self.window and blocks.window):
            return tokens // BLOCK_TOKENS // each
        held, starting = min(each, self.window.blocks), min(each, self.window.starting_blocks)
        return min(blocks.full // each, (blocks.window - starting) // held + 1)


def token_bytes(caches: Counter[CacheSpec], format: CacheFormat) -> int:
    """Counts the bytes that some layers store for each token."""
    return sum(cache.token_bytes(format) * layers for cache, layers in caches.items())


def state_bytes(caches: Counter[CacheSpec]) -> int:
    """Counts the bytes of some layers' recurrent state in one slot."""
    return sum(4 * cache.width * layers for cache, layers in caches.items() if isinstance(cache, RecurrentState))
