"""Tracks the KV cache's blocks: their reference counts, their prefix hashes and their LRU order. It has no tensors."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from shardline_workers.kv_cache.residents import Residents


class BlockPool:
    """Allocates KV blocks. A block is held by sequences, idle (cached, and evicted oldest first), or empty.

    An idle block may be *demoted*, because it is unlikely to be asked for again. So that a flood of those cannot flush
    the cache, they are evicted first while they are over half of the idle ones, and at once beyond `most_demoted`.
    """

    def __init__(self, blocks: int, most_demoted: float = math.inf) -> None:
        self._ref_counts = [0] * blocks
        self._empty = list(reversed(range(blocks)))  # a stack, so that as few pages as possible are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._demoted: OrderedDict[int, None] = OrderedDict()
        self._most_demoted = most_demoted
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}
        self.size = blocks
        self.residents: Residents | None = None  # if its blocks can be exported

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free / len(self._ref_counts)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix."""
        found = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def lacking(self, cached: Sequence[int], new: int) -> int:
        """Counts the blocks that must come free before `acquire` may be called, if that is positive."""
        return new + sum(block in self._idle for block in cached) - self.free

    def acquire(self, cached: Sequence[int], new: int) -> list[int]:
        """Holds `cached` and `new` more blocks."""
        for block in cached:
            self._wake(block)
        blocks = [*cached, *(self._empty.pop() if self._empty else self._evict(self._victim()) for _ in range(new))]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def victims(self, cached: Sequence[int], new: int) -> list[bytes]:
        """Returns the hashes that `acquire` would evict. While any block is demoted, it may list more."""
        if (evicted := new - len(self._empty)) <= 0:
            return []
        kept = set(cached)
        unwanted = ((block for block in queue if block not in kept) for queue in (self._demoted, self._idle))
        return list({self._hash_of[block]: None for queue in unwanted for block in islice(queue, evicted)})

    def releases_needed(self, cached: Sequence[int], new: int, holders: Sequence[Sequence[int]]) -> int:
        """Counts how many of `holders`, in order, must release their blocks for none to be lacking. 0 if none do."""
        lacking, kept = self.lacking(cached, new), set(cached)
        released = Counter[int]()
        for number, blocks in enumerate(holders, 1):
            released.update(blocks)
            lacking -= sum(released[block] == self._ref_counts[block] and block not in kept for block in blocks)
            if lacking <= 0:
                return number
        return 0

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a prefix's tail is evicted before its head. A tail is useless without its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def demote(self, blocks: Sequence[int]) -> None:
        """Demotes those of the blocks that are idle, until they are next held."""
        self._demoted |= dict.fromkeys(block for block in reversed(blocks) if block in self._idle)
        while len(self._demoted) > self._most_demoted:
            self._empty.append(self._evict(next(iter(self._demoted))))

    def publish(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache, in place of any idle copy. A copy that is held stays there."""
        if (copy := self._block_of.get(block_hash)) is None:
            self._changes[block_hash] = True
        elif copy in self._idle:
            self._wake(copy)
            del self._hash_of[copy]
            self._empty.append(copy)
        else:
            return
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash
        if self.residents:
            self.residents.add(block_hash, block)

    def flush(self) -> None:
        """Forgets every cached prefix. Blocks that sequences hold stay theirs."""
        self._changes |= dict.fromkeys(self._block_of, False)
        for block in list(self._idle):
            self._wake(block)
            self._empty.append(block)
        self._block_of.clear()
        self._hash_of.clear()
        if self.residents:
            self.residents.clear()

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Returns the hashes that were stored, and those that were evicted, since the last call."""
        changes, self._changes = self._changes, {}
        return [h for h, stored in changes.items() if stored], [h for h, stored in changes.items() if not stored]

    def report_all(self) -> None:
        """Makes the next `take_changes` describe the whole cache."""
        self._changes = dict.fromkeys(self._block_of, True)

    def _wake(self, block: int) -> None:
        """Takes a block out of the idle ones, if it is there."""
        self._idle.pop(block, None)
        self._demoted.pop(block, None)

    def _victim(self) -> int:
        return next(iter(self._demoted if 2 * len(self._demoted) > len(self._idle) else self._idle))

    def _evict(self, block: int) -> int:
        self._wake(block)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._changes[block_hash] = False
        if self.residents:
            self.residents.remove(block_hash)
        return block


class Claim(NamedTuple):
    """Names what a sequence needs of one pool in order to start. It takes all of its claims or none."""

    pool: BlockPool
    cached: Sequence[int]
    new: int

    @property
    def fits(self) -> bool:
        return self.pool.lacking(self.cached, self.new) <= 0

    def releases_needed(self, holders: Sequence[Sequence[int]]) -> int:
        return self.pool.releases_needed(self.cached, self.new, holders)

    def take(self) -> list[int]:
        return self.pool.acquire(self.cached, self.new)
