"""Which replicas hold which blocks. A replica is a slot, and a set of replicas is an integer with a bit for each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


class PrefixIndex:
    """A replica holds the blocks that it has reported, and those of the prompts in flight to it. No more is kept."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._cached: defaultdict[int, set[bytes]] = defaultdict(set)
        self._expected: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        self.notes: dict[bytes, float] = {}  # for its user, of blocks that are held; each goes with its block

    def __len__(self) -> int:
        return len(self._holders)

    def observe(self, slot: int, stored: Sequence[bytes], evicted: Iterable[bytes]) -> None:
        cached, expected = self._cached[slot], self._expected[slot]
        cached.update(stored)
        self._mark(slot, stored)
        for block in evicted:
            cached.discard(block)
            if block not in expected:
                self._unmark(slot, block)

    def expect(self, slot: int, hashes: Sequence[bytes]) -> None:
        self._expected[slot].update(hashes)
        self._mark(slot, hashes)

    def cease_expecting(self, slot: int, hashes: Iterable[bytes]) -> None:
        cached, expected = self._cached[slot], self._expected[slot]
        for block in hashes:
            if count := expected.pop(block) - 1:
                expected[block] = count
            elif block not in cached:
                self._unmark(slot, block)

    def clear(self, slot: int) -> None:
        for block in (*self._cached.pop(slot, ()), *self._expected.pop(slot, ())):
            self._unmark(slot, block)

    def matches(self, hashes: Sequence[bytes], slots: int) -> NDArray[np.int64]:
        """For each of the first `slots`, how many blocks it holds from the prompt's start."""
        holding, depths, leavers = (1 << slots) - 1, [], []
        for depth, block in enumerate((*hashes, b"")):
            if (still := holding & self._holders.get(block, 0)) != holding:
                depths.append(depth)
                leavers.append((holding ^ still).to_bytes(-(-slots // 8), "little"))
                if not (holding := still):
                    break
        rows = np.frombuffer(b"".join(leavers), np.uint8).reshape(len(depths), -1)
        matched: NDArray[np.int64] = np.array(depths)[np.unpackbits(rows, 1, slots, "little").argmax(0)]
        return matched

    def _mark(self, slot: int, hashes: Iterable[bytes]) -> None:
        holders, bit = self._holders, 1 << slot
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit

    def _unmark(self, slot: int, block: bytes) -> None:
        if rest := self._holders.get(block, 0) & ~(1 << slot):
            self._holders[block] = rest
        else:
            self._holders.pop(block, None)
            self.notes.pop(block, None)
