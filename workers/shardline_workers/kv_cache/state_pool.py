"""Tracks the slots of recurrent state: those that sequences run in, and snapshots. It has no tensors.

A *position* here counts the tokens that a state has taken in. A snapshot is the state at the end of a block, and is
cached under that block's hash. A step writes it straight to its slot, and a later one reads it from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.window import SNAPSHOT
from shardline_workers.kv_cache.block_pool import Claim
from shardline_workers.kv_cache.branch_pool import BRANCH_SLACK, BranchPool

CHECKPOINT_BLOCKS = 128  # a long text gets a snapshot this often, in case a request parts from it in the middle
REPLY_SNAPSHOTS = 2  # the last of a reply. The next turn may have trimmed a few tokens from its end
KEPT_REPLY_BLOCKS = 16  # the tiers get one of a running reply's snapshots this often, for a failover to go on from


class StateSlots(NamedTuple):
    """Names the slots that one chunk reads and writes."""

    source: int | None  # None at position 0
    targets: dict[int, int]  # by position


class StateTable:
    """Holds a sequence's slots."""

    def __init__(self) -> None:
        self.slots: dict[int, int] = {}  # by position
        self.spare: int | None = None  # where it writes next, while its own state is one that others may read
        self.branches: set[int] = set()  # the positions that later requests are likely to go on from
        self.prompt_end = 0  # from which the same prompt would go on
        self.snapshots: set[int] = set()  # the positions in `slots` that have yet to be published
        self.trail: list[bytes] = []  # the hashes of its reply's last snapshots

    @property
    def held(self) -> list[int]:
        return [*self.slots.values(), *([] if self.spare is None else [self.spare])]


class StatePool(BranchPool):
    """Allocates slots of recurrent state. A prefix is a hit only up to a block that has a snapshot here.

    A running sequence always has a slot to write its next state to. Snapshots take what is left.
    """

    def __init__(self, slots: int) -> None:
        super().__init__(slots, SNAPSHOT)
        self.reserve = reserved_slots(slots)
        self.places = slots - self.reserve  # the sequences that may run at once

    def claim(self, hit: Sequence[bytes]) -> Claim:
        """Returns what a sequence needs in order to start after a hit."""
        return Claim(self, self.match(hit[-1:]), 1)

    def start(self, table: StateTable, slots: Sequence[int], hit: int, shared: int, prompt_length: int) -> None:
        """Fills an empty table with the slots of a `claim`. Other layers have `shared` blocks of the sequence."""
        *source, table.spare = slots
        table.slots = dict(zip([hit * BLOCK_TOKENS], source, strict=False))
        last = (prompt_length - 1) // BLOCK_TOKENS
        table.branches = {block * BLOCK_TOKENS for block in (hit, shared, last - BRANCH_SLACK)}
        if shared - BRANCH_SLACK > hit:  # two questions after one system prompt may have begun with the same words
            table.branches.add((shared - BRANCH_SLACK) * BLOCK_TOKENS)
        table.prompt_end = last * BLOCK_TOKENS

    def plan(self, table: StateTable, start: int, end: int, length: int, settled: int) -> StateSlots:
        """Picks the slots for the chunk [start, end) of a sequence that may yet go back to position `settled`."""
        source, tentative = table.slots.get(start), range(max(settled, start + 1), end)
        if table.spare is not None:
            last, table.spare = table.spare, None
        elif start >= settled and self.free:
            [last] = self.acquire([], 1)
        else:
            last = table.slots.pop(start)
        reply = max(table.prompt_end, length - REPLY_SNAPSHOTS * BLOCK_TOKENS)
        snapshots = [
            position
            for position in range(start - start % BLOCK_TOKENS + BLOCK_TOKENS, end + 1, BLOCK_TOKENS)
            if position in table.branches
            or position == table.prompt_end
            or position > reply
            or position % (CHECKPOINT_BLOCKS * BLOCK_TOKENS) == 0
        ]
        targets = {end: last} | dict(zip(tentative, self.acquire([], len(tentative)), strict=True))
        for position in sorted(snapshots, key=lambda each: each not in table.branches):
            if position not in targets and self.free:
                [targets[position]] = self.acquire([], 1)
        table.slots |= targets
        table.snapshots.update(targets.keys() & snapshots)
        return StateSlots(source, targets)

    def settle(self, table: StateTable, computed: int, settled: int, hashes: Sequence[bytes]) -> bool:
        """Publishes the snapshots of steps that have run, and releases the states that a sequence has left behind.

        `hashes` are those of its known blocks, if it has snapshots. Returns whether it can go on from `computed`.
        """
        for position in sorted(table.slots):
            if position != computed and not settled <= position < computed:
                if position < computed:
                    self._publish(table, position, hashes)
                table.snapshots.discard(position)
                self._leave(table.slots.pop(position), position in table.branches)
        if table.spare is not None:
            return computed in table.slots or not computed
        if (slot := table.slots.get(computed)) is None:
            return False
        if self.free:
            self._publish(table, computed, hashes)
        if slot in self._hash_of or self._ref_counts[slot] > 1:
            if not self.free:
                return False
            [table.spare] = self.acquire([], 1)
        return True

    def finish(self, table: StateTable, computed: int, hashes: Sequence[bytes]) -> None:
        """Releases all of a sequence's slots. Its last snapshot counts as a branch."""
        for position in sorted(table.slots):
            if position <= computed:
                self._publish(table, position, hashes)
            self._leave(table.slots.pop(position), position in table.branches)
        self.release(table.held + self.acquire(self.match(table.trail[-1:]), 0))
        table.spare = None

    def _publish(self, table: StateTable, position: int, hashes: Sequence[bytes]) -> None:
        """Caches a snapshot. A reply's replaces an earlier one of its own, unless a request has gone on from that."""
        if position not in table.snapshots or (block := position // BLOCK_TOKENS) > len(hashes):
            return
        table.snapshots.remove(position)
        self.publish(table.slots[position], hashes[block - 1])
        if position > table.prompt_end and position not in table.branches and block % CHECKPOINT_BLOCKS:
            table.trail.append(hashes[block - 1])
            if self.residents and (resident := self.residents.fresh.get(hashes[block - 1])):
                resident.passing = block % KEPT_REPLY_BLOCKS != 0
        if len(table.trail) > REPLY_SNAPSHOTS:
            self._empty += [self._evict(slot) for slot in self.match([table.trail.pop(0)]) if slot in self._demoted]


def reserved_slots(slots: int) -> int:
    """Counts the slots that are kept for snapshots and drafts, however many sequences want to run."""
    return max(2, slots // 4)
