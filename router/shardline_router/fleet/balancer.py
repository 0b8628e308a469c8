"""Picks a replica for each prompt, by what the replicas have cached and how busy they are."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.window import SNAPSHOT, Window, is_window_key, window_key
from shardline_router.fleet.shares import QueuePlaces

Routing = Literal["prefix", "least-loaded", "round-robin"]
Slots = NDArray[np.int64]

# Expected waits are measured in tokens of prefill.
_UNCACHED_COST = 2  # a token that is not cached must be computed, and holds up those behind it
_RUNNING_COST = 64  # each sequence on a replica takes a share of its every step
_QUEUED_COST = 256  # and each one past `max_running` must wait for another to end
_MOST_CHURN = 2.0
# A match this short is a chat template's preamble. Following it would send every conversation to one replica.
_TRIVIAL_BLOCKS = 1
_TRIVIAL_SHARE = 1 / 8
# One this short may be a preamble too, or a conversation's first turn. Only a preamble is followed again and again.
_SHORT_BLOCKS = 4
_SHORT_REGRET = 32

_STATE = np.dtype(
    [("sequences", "i8"), ("background", "i8"), ("prefill_tokens", "i8"), ("last_turn", "i8"), ("stored", "f8")]
)


class Ticket(Struct, eq=False):
    """Records one sequence's share of a replica's load."""

    replica: str
    hashes: Sequence[bytes]
    prefill_tokens: int  # expected, and not yet computed
    background: bool = False  # it gives way on the replica, so it is load only to other background sequences


class Balancer:
    """Sends each prompt to the replica with the least expected wait, counting prefix cache hits and load.

    A cache's *churn* is how many times over it has lately been filled, which prices an eviction there. Following a
    prefix to a cache with more churn than another's adds to the prefix's *regret*. Once the regret exceeds the cost of
    a copy, a popular prefix is copied to a second replica, even with no load.
    """

    def __init__(self, routing: Routing, *, max_running: int, max_queue: int, cache_tokens: int) -> None:
        self._routing = routing
        self.max_running = max_running
        self.cache_tokens = cache_tokens  # for each replica
        self.window: Window | None = None  # with one, replicas report their sliding or recurrent layers' blocks too
        self.capacity = max_running + max_queue  # sequences for each replica
        self.index = PrefixIndex()
        self.places = QueuePlaces(max_running)
        self._slots: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._state = np.zeros(8, _STATE)
        self._turn = 0
        self._undecayed = 0  # tokens stored since churn last decayed

    def add(self, replica: str) -> None:
        slot = self._slots[replica] = next(slot for slot in count() if slot not in self._names)
        self._names[slot] = replica
        if slot == len(self._state):
            self._state = np.concatenate([self._state, np.zeros_like(self._state)])
        self._state[slot] = 0

    def remove(self, replica: str) -> None:
        """Forgets a replica, whose tickets must have been released."""
        del self._names[slot := self._slots.pop(replica)]
        self.index.clear(slot)

    def observe(self, replica: str, stored: Sequence[bytes], evicted: Iterable[bytes]) -> None:
        self.index.observe(slot := self._slots[replica], stored, evicted)
        tokens = (len(stored) - (sum(map(is_window_key, stored)) if self.window else 0)) * BLOCK_TOKENS
        self._state["stored"][slot] += tokens
        self._undecayed += tokens
        if (fills := self._undecayed / (self.cache_tokens * len(self._slots))) > 1 / 16:
            self._state["stored"] *= math.exp(-fills)
            self._undecayed = 0

    def room(self, among: Collection[str] | None = None) -> int:
        """Returns how many more sequences the replicas can take."""
        return int(np.maximum(self.capacity - self._state["sequences"][self._among(among)], 0).sum())

    def admits(self, key: str, count: int, among: Collection[str]) -> bool:
        """Tells whether a key may start that many sequences: there is room, or others hold more than their share."""
        return count <= self.room(among) or self.places.allows(key, count, self.capacity * len(among))

    def place(
        self,
        hashes: Sequence[bytes],
        prompt_tokens: int,
        count: int = 1,
        among: Collection[str] | None = None,
        background: bool = False,
    ) -> list[Ticket]:
        """Places `count` sequences of one prompt, together if any replica has room. With none, it overfills one."""
        slots, sequences = self._among(among), self._state["background" if background else "sequences"]
        tickets: list[Ticket] = []
        while wanted := count - len(tickets):
            room = self.capacity - sequences[slots]
            together = min(wanted, int(room.max())) if room.max() > 0 else wanted
            fitting = slots[room >= together] if room.max() > 0 else slots
            matched = self.index.matches(hashes, len(self._state), self.window)
            worth = _unless_trivial(matched, len(hashes))
            if self.window == SNAPSHOT:  # a replica that has a prefix's KV sees where it ends, and snapshots it there
                worth = (worth + _unless_trivial(self.index.matches(hashes, len(self._state)), len(hashes))) // 2
            slot = self._choose(fitting, worth[fitting], hashes, prompt_tokens, together, background)
            # The first sequence's prefill, and its hold on the blocks, stand for the others'.
            uncached = 0 if background else prompt_tokens - int(matched[slot]) * BLOCK_TOKENS
            tickets.append(Ticket(self._names[slot], hashes, uncached, background))
            tickets += [Ticket(self._names[slot], (), 0, background) for _ in range(together - 1)]
            self.index.expect(slot, hashes)
            self._state["last_turn"][slot] = self._turn = self._turn + 1
            self._state["prefill_tokens"][slot] += uncached
            sequences[slot] += together
        return tickets

    def prefilled(self, ticket: Ticket) -> None:
        self._state["prefill_tokens"][self._slots[ticket.replica]] -= ticket.prefill_tokens
        ticket.prefill_tokens = 0

    def release(self, ticket: Ticket) -> None:
        self.prefilled(ticket)
        self._state["background" if ticket.background else "sequences"][slot := self._slots[ticket.replica]] -= 1
        self.index.cease_expecting(slot, ticket.hashes)

    def _among(self, names: Collection[str] | None) -> Slots:
        return np.fromiter(self._names if names is None else map(self._slots.__getitem__, names), np.int64)

    def _choose(
        self, slots: Slots, matched: Slots, hashes: Sequence[bytes], prompt_tokens: int, count: int, background: bool
    ) -> int:
        """Picks one of `slots`, which hold `matched` blocks of the prompt. Ties go round robin."""
        state = self._state[slots]  # a copy
        if background:
            state["sequences"] += state["background"]
        if self._routing != "prefix":
            load = state["sequences"] * (self._routing == "least-loaded")
            return int(slots[_least(load, state["last_turn"])])

        uncached, longest = prompt_tokens - matched * BLOCK_TOKENS, int(matched.max())
        churn = np.minimum(state["stored"] / self.cache_tokens, _MOST_CHURN)
        eviction = uncached * (churn - churn.min())
        wait = (
            uncached * _UNCACHED_COST
            + eviction // _RUNNING_COST * _RUNNING_COST  # so that short prompts still take turns
            + state["prefill_tokens"]
            + state["sequences"] * _RUNNING_COST
            + np.maximum(state["sequences"] + count - self.max_running, 0) * _QUEUED_COST
        )
        if not longest:
            return int(slots[_least(wait, state["last_turn"])])
        regrets, prefix, lacking = self.index.regrets, hashes[longest - 1], matched < longest
        regret = regrets.pop(prefix, 0.0)
        chosen = _least(wait - regret * lacking, state["last_turn"])
        if not lacking[chosen] and lacking.any():
            regrets[prefix] = regret + eviction[chosen] + _SHORT_REGRET * (longest <= _SHORT_BLOCKS)
        return int(slots[chosen])


def _unless_trivial(matched: Slots, blocks: int) -> Slots:
    return np.where(matched > max(_TRIVIAL_BLOCKS, blocks * _TRIVIAL_SHARE), matched, 0)


def _least(costs: NDArray[np.float64], turns: Slots) -> int:
    equals = np.flatnonzero(costs == costs.min())
    return int(equals[turns[equals].argmin()])


class PrefixIndex:
    """Tracks which replicas hold which KV blocks: those that they reported, and those of prompts sent to them.

    A replica is a slot number, and a set of replicas is an integer with one bit for each.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._cached: defaultdict[int, set[bytes]] = defaultdict(set)
        self._expected: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        self.regrets: dict[bytes, float] = {}  # the balancer's regret for a block, dropped with the block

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

    def matches(self, hashes: Sequence[bytes], slots: int, window: Window | None = None) -> NDArray[np.int64]:
        """Returns, for each of the first `slots` slots, how many of the prompt's leading blocks it can reuse."""
        holding, depths, leavers = (1 << slots) - 1, [], []
        for depth, block in enumerate((*hashes, b"")):
            if (still := holding & self._holders.get(block, 0)) != holding:
                depths.append(depth)
                leavers.append((holding ^ still).to_bytes(-(-slots // 8), "little"))
                if not (holding := still):
                    break
        rows = np.frombuffer(b"".join(leavers), np.uint8).reshape(len(depths), -1)
        matched: NDArray[np.int64] = np.array(depths)[np.unpackbits(rows, 1, slots, "little").argmax(0)]
        if window:
            for slot in np.flatnonzero(matched).tolist():
                matched[slot] = window.longest_hit(hashes[: matched[slot]], partial(self._slides, slot))
        return matched

    def _slides(self, slot: int, block: bytes) -> bool:
        """Tells whether a replica's sliding or recurrent layers hold a block, or are about to compute it."""
        return window_key(block) in self._cached[slot] or block in self._expected[slot]

    def _mark(self, slot: int, hashes: Iterable[bytes]) -> None:
        holders, bit = self._holders, 1 << slot
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit

    def _unmark(self, slot: int, block: bytes) -> None:
        if rest := self._holders.get(block, 0) & ~(1 << slot):
            self._holders[block] = rest
        else:
            self._holders.pop(block, None)
            self.regrets.pop(block, None)
