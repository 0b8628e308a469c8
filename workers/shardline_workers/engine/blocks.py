"""The KV cache's blocks: who holds them, which prefixes they store, and which to evict. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held by sequences, or idle (cached, evicted oldest first), or empty."""

    def __init__(self, blocks: int) -> None:
        self._holders = [0] * blocks
        self._empty = list(reversed(range(blocks)))  # a stack, so that as few pages as possible are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def held_share(self) -> float:
        return 1 - self.free / len(self._holders)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def acquire(self, cached: Sequence[int], new: int) -> list[int] | None:
        """Holds `cached` and `new` more blocks, or holds nothing and returns None if there are too few."""
        if new + sum(block in self._idle for block in cached) > self.free:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._empty.pop() if self._empty else self._evict() for _ in range(new))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prefix's tail is then evicted before its head, without which it is useless.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a full block to later sequences, unless an equal one is cached already."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes[block_hash] = True

    def flush(self) -> None:
        """Forgets every cached prefix. Blocks that sequences hold stay theirs."""
        self._changes |= dict.fromkeys(self._block_of, False)
        self._empty += self._idle
        for table in (self._idle, self._block_of, self._hash_of):
            table.clear()

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes stored and evicted since the last call."""
        changes, self._changes = self._changes, {}
        return [h for h, stored in changes.items() if stored], [h for h, stored in changes.items() if not stored]

    def report_all(self) -> None:
        """Makes the next `take_changes` describe the whole cache."""
        self._changes = dict.fromkeys(self._block_of, True)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._changes[block_hash] = False
        return block
