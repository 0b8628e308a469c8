"""Follows which of a pool's cached blocks may be copied out by another thread. It has no tensors."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Resident:
    """Stands for one stay of a hash in a block."""

    block: int
    passing: bool = False  # it is soon replaced by a later one, so it is not worth writing to a tier
    offered: bool = False  # to host memory, since it was last used


class Residents:
    """Lets a copy run beside the steps without holding its blocks, so that it never takes room from a sequence.

    A block leaves `ready` before any step can write over it. So a copy is good if, once it is made, `ready` still
    has the very `Resident` that it had before. Any thread may read `ready`, and only the engine's changes it.
    """

    def __init__(self) -> None:
        self.ready: dict[bytes, Resident] = {}
        self.fresh: dict[bytes, Resident] = {}  # published, but their step has yet to be launched

    def add(self, block_hash: bytes, block: int) -> None:
        self.remove(block_hash)
        self.fresh[block_hash] = Resident(block)

    def remove(self, block_hash: bytes) -> None:
        self.ready.pop(block_hash, None)
        self.fresh.pop(block_hash, None)

    def keep(self, block_hash: bytes) -> None:
        """Has the next `commit` return a block that was passing."""
        if (resident := self.fresh.get(block_hash) or self.ready.get(block_hash)) and resident.passing:
            resident.passing, self.fresh[block_hash] = False, resident

    def clear(self) -> None:
        self.ready.clear()
        self.fresh.clear()

    def commit(self) -> list[bytes]:
        """Makes the fresh blocks ready, and returns the hashes of those that are worth keeping."""
        fresh, self.fresh = self.fresh, {}
        self.ready.update(fresh)
        return [block_hash for block_hash, each in fresh.items() if not each.passing]
