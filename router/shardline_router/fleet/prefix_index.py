"""Tracks which KV blocks each tier of each replica holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat, takewhile
from operator import or_

import numpy as np
from numpy.typing import NDArray

from shardline_core.window import Window, window_key

Depths = NDArray[np.int64]  # for each slot, a number of blocks from a prompt's start


class Holders:
    """Maps each block to the replicas that hold it in one tier.

    A replica is a slot number, and a set of replicas is an integer with one bit for each.
    """

    def __init__(self) -> None:
        self.masks: dict[bytes, int] = {}
        self.blocks: defaultdict[int, set[bytes]] = defaultdict(set)  # by slot

    def update(self, slot: int, added: Sequence[bytes], removed: Iterable[bytes]) -> None:
        masks, blocks, bit = self.masks, self.blocks[slot], 1 << slot
        blocks.update(added)
        for block in added:
            masks[block] = masks.get(block, 0) | bit
        for block in removed:
            blocks.discard(block)
            if rest := masks.pop(block, 0) & ~bit:
                masks[block] = rest


class PrefixIndex:
    """Tracks the blocks that replicas have reported, those of the prompts sent to them, and those in the store."""

    def __init__(self) -> None:
        self._device, self._expected, self.host = Holders(), Holders(), Holders()
        self._expectations: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        self.store: set[bytes] = set()  # which all the replicas share
        self.regrets: dict[bytes, float] = {}  # the balancer's regret for a block, dropped with the block

    def __len__(self) -> int:
        """Counts the blocks that are in some replica's KV cache, or soon will be."""
        return len(self._device.masks.keys() | self._expected.masks.keys())

    def observe(self, slot: int, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        self._device.update(slot, stored, evicted)
        self._drop_regrets(evicted)

    def expect(self, slot: int, hashes: Sequence[bytes]) -> None:
        self._expectations[slot].update(hashes)
        self._expected.update(slot, hashes, ())

    def cease_expecting(self, slot: int, hashes: Iterable[bytes]) -> None:
        counts, ended = self._expectations[slot], []
        for block in hashes:
            if count := counts.pop(block) - 1:
                counts[block] = count
            else:
                ended.append(block)
        self._expected.update(slot, (), ended)
        self._drop_regrets(ended)

    def clear(self, slot: int) -> None:
        self._expectations.pop(slot, None)
        for tier in self._device, self._expected, self.host:
            tier.update(slot, (), blocks := list(tier.blocks[slot]))
            self._drop_regrets(blocks)

    def matches(self, hashes: Sequence[bytes], slots: int, window: Window | None = None, host: bool = False) -> Depths:
        """Returns how much of the prompt each of the first `slots` slots can reuse, with what it is to compute."""
        return _depths([self._device, self._expected, *[self.host] * host], self._expected, hashes, slots, window)

    def held(self, hashes: Sequence[bytes], slots: int, window: Window | None = None) -> Depths:
        """Returns how much of the prompt each slot has now, on its device or its host, and so could export."""
        return _depths([self._device, self.host], Holders(), hashes, slots, window)

    def in_store(self, hashes: Sequence[bytes], window: Window | None = None) -> int:
        depth = len(list(takewhile(self.store.__contains__, hashes)))
        return window.longest_hit(hashes[:depth], lambda block: window_key(block) in self.store) if window else depth

    def has(self, slot: int, block: bytes) -> bool:
        return block in self._device.blocks[slot] or block in self.host.blocks[slot]

    def _drop_regrets(self, blocks: Iterable[bytes]) -> None:
        for block in self.regrets.keys() & blocks:
            if block not in self._device.masks and block not in self._expected.masks:
                del self.regrets[block]


def _depths(
    tiers: list[Holders], coming: Holders, hashes: Sequence[bytes], slots: int, window: Window | None
) -> Depths:
    """Counts the prompt's leading blocks that each slot has in any of the tiers. Those `coming` bring their windows."""
    masks: Iterator[int] = repeat(0, len(hashes))
    for tier in tiers:
        masks = map(or_, masks, map(tier.masks.get, hashes, repeat(0))) if tier.masks else masks
    holding, depths, leavers = (1 << slots) - 1, [], []
    for depth, mask in enumerate(chain(masks, [0])):
        if (still := holding & mask) != holding:
            depths.append(depth)
            leavers.append((holding ^ still).to_bytes(-(-slots // 8), "little"))
            if not (holding := still):
                break
    rows = np.frombuffer(b"".join(leavers), np.uint8).reshape(len(depths), -1)
    matched: Depths = np.array(depths)[np.unpackbits(rows, 1, slots, "little").argmax(0)]

    def slides(slot: int, block: bytes) -> bool:
        key = window_key(block)
        return block in coming.blocks[slot] or any(key in tier.blocks[slot] for tier in tiers)

    if window:
        for slot in np.flatnonzero(matched).tolist():
            matched[slot] = window.longest_hit(hashes[: matched[slot]], partial(slides, slot))
    return matched
