"""Picks a replica for each prompt, by what each tier of KV holds and how busy the replicas are. It does no I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardline_core.hashing import BLOCK_TOKENS, HASH_BYTES
from shardline_core.window import SNAPSHOT, Window, is_window_key, window_key
from shardline_router.fleet.prefix_index import Depths, PrefixIndex
from shardline_router.fleet.prices import Prices
from shardline_router.fleet.shares import QueuePlaces
from shardline_router.tallies import Tally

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
_COPY_COST = 0.25  # beyond its time, a token from a peer or the store takes room in a second cache
_LEAST_FETCH_BLOCKS = 4  # fewer are not worth a round trip to a peer
_WARM_SHARE = 0.5  # of a new replica's cache, which the hottest prefixes may fill
_SCRAMBLE = 0x5851F42D4C957F2D  # any large odd number
_URGENT_TOKENS = 256  # other routers hear at once of a prefill this long, so that they do not repeat it elsewhere
LONG_PROMPT_TOKENS = 256  # with fewer left to compute, a prompt skips the trip to a prefill replica
_PREFILL_PATIENCE = 4  # and so does one that would take this many times longer there, behind other prompts

_STATE = np.dtype(
    [
        ("sequences", "i8"),
        ("background", "i8"),
        ("prefill_tokens", "i8"),
        ("last_turn", "i8"),
        ("stored", "f8"),
        ("mark", "i8"),
    ]
)


class Ticket(Struct, eq=False):
    """Records one sequence's share of a replica's load."""

    replica: str
    hashes: Sequence[bytes]
    prefill_tokens: int  # expected, and not yet computed
    background: bool = False  # it gives way on the replica, so it is load only to other background sequences
    peer: str = ""  # a replica that holds more of the prompt, if any does
    reused_blocks: int = 0  # the most of the prompt that any tier of any replica holds
    coming: bytes = b""  # the blocks that other routers have been told to expect there, end to end


class Transfer(NamedTuple):
    """Names blocks for a replica to fetch ahead of need, from a peer, or from the store if `peer` is empty."""

    keys: list[bytes]
    peer: str


class _Reach(NamedTuple):
    """Says how many of a prompt's blocks each slot could have without computing them."""

    device: Depths  # with what it is about to compute
    local: Depths  # with its host's too
    held: Depths  # only what it has now, on either
    store: int


class Balancer:
    """Sends each prompt to the replica with the least expected wait, counting prefix cache hits and load.

    A cache's *churn* is how many times over it has lately been filled, which prices an eviction there. Following a
    prefix to a cache with more churn than another's adds to the prefix's *regret*. Once the regret exceeds the cost of
    a copy, a popular prefix is copied to a second replica, even with no load.

    A block that a replica could fetch, from its host, the store or a peer, counts as part of a hit: the part of the
    prefill's time that the fetch saves. So a prompt leaves a busy replica much sooner than if it had to be recomputed.
    """

    def __init__(self, routing: Routing, *, max_running: int, max_queue: int, cache_tokens: int) -> None:
        self._routing = routing
        self.max_running = max_running
        self.cache_tokens = cache_tokens  # for each replica
        self.window: Window | None = None  # with one, replicas report their sliding or recurrent layers' blocks too
        self.capacity = max_running + max_queue  # sequences for each replica
        self.index = PrefixIndex()
        self.prices = Prices()
        self.places = QueuePlaces(max_running)
        self._slots: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._state = np.zeros(8, _STATE)
        self._turn = 0
        self._undecayed = 0  # tokens stored since churn last decayed
        self.tally = Tally()
        self._elsewhere = defaultdict[str, Counter[str | bytes]](Counter)  # what other routers have told, by replica

    def add(self, replica: str) -> None:
        slot = self._slots[replica] = next(slot for slot in count() if slot not in self._names)
        self._names[slot] = replica
        if slot == len(self._state):
            self._state = np.concatenate([self._state, np.zeros_like(self._state)])
        self._state[slot] = 0
        self._state["mark"][slot] = int.from_bytes(sha256(replica.encode()).digest()[:7])
        for what, amount in self._elsewhere[replica].items():
            self._apply(slot, what, amount)

    def hear(self, replica: str, what: str | bytes, amount: int) -> None:
        """Counts another router's load on a replica: a field of its state, or blocks that it is about to compute."""
        told = self._elsewhere[replica]
        if total := told.pop(what, 0) + amount:
            told[what] = total
        if replica in self._slots:
            self._apply(self._slots[replica], what, amount)

    def _apply(self, slot: int, what: str | bytes, amount: int) -> None:
        if isinstance(what, str):
            self._state[what][slot] += amount
            return
        blocks = [what[start : start + HASH_BYTES] for start in range(0, len(what), HASH_BYTES)] * abs(amount)
        (self.index.expect if amount > 0 else self.index.cease_expecting)(slot, blocks)

    def _count(self, replica: str, field: str, amount: int) -> None:
        self._state[field][self._slots[replica]] += amount
        self.tally.tell(replica, field, amount)

    def remove(self, replica: str) -> None:
        """Forgets a replica, whose tickets must have been released."""
        del self._names[slot := self._slots.pop(replica)]
        self.index.clear(slot)
        if not self._slots:  # nobody would report its evictions, and the next replica lists it anew
            self.index.store.clear()

    def observe(self, replica: str, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        self.index.observe(slot := self._slots[replica], stored, evicted)
        tokens = (len(stored) - (sum(map(is_window_key, stored)) if self.window else 0)) * BLOCK_TOKENS
        self._state["stored"][slot] += tokens
        self._undecayed += tokens
        if (fills := self._undecayed / (self.cache_tokens * len(self._slots))) > 1 / 16:
            self._state["stored"] *= math.exp(-fills)
            self._undecayed = 0

    def observe_host(self, replica: str, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        self.index.host.update(self._slots[replica], stored, evicted)

    def observe_store(self, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        self.index.store.update(stored)
        self.index.store.difference_update(evicted)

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
        slots, sequences = self._among(among), self._state[kind := "background" if background else "sequences"]
        tickets: list[Ticket] = []
        while wanted := count - len(tickets):
            room = self.capacity - sequences[slots]
            together = min(wanted, int(room.max())) if room.max() > 0 else wanted
            fitting = slots[room >= together] if room.max() > 0 else slots
            reach = self._reach(hashes)
            worth = _unless_trivial(reach.device, len(hashes))
            if self.window == SNAPSHOT:  # a replica that has a prefix's KV sees where it ends, and snapshots it there
                worth = (worth + _unless_trivial(self.index.matches(hashes, len(self._state)), len(hashes))) // 2
            fetched = np.maximum(_unless_trivial(self._saved(reach, _COPY_COST), len(hashes)) - worth, 0)
            slot = self._choose(fitting, worth[fitting], fetched[fitting], hashes, prompt_tokens, together, background)
            # The first sequence's prefill, and its hold on the blocks, stand for the others'.
            uncached = 0 if background else prompt_tokens - int(self._saved(reach, 0)[slot]) * BLOCK_TOKENS
            peer, reused = self._peer(reach, slot), max(reach.store, int(reach.held.max()))
            name, coming = self._names[slot], b"".join(hashes[reach.held[slot] :]) if self.tally.shared else b""
            tickets.append(Ticket(name, hashes, uncached, background, peer, reused, coming))
            tickets += [Ticket(name, (), 0, background, peer) for _ in range(together - 1)]
            self.index.expect(slot, hashes)
            self._state["last_turn"][slot] = self._turn = self._turn + 1
            self._count(name, "prefill_tokens", uncached)
            self._count(name, kind, together)
            self.tally.tell(name, coming, bool(coming), urgent=uncached >= _URGENT_TOKENS)
        return tickets

    def place_prefill(self, ticket: Ticket, prompt_tokens: int, among: Collection[str]) -> Ticket | None:
        """Picks one of those prefill replicas to read the prompt of a decoder's ticket, if that is worth the trip."""
        missing = prompt_tokens - ticket.reused_blocks * BLOCK_TOKENS
        if missing < LONG_PROMPT_TOKENS or not ticket.hashes or ticket.background or not self.room(among):
            return None
        [reading], waits = self.place(ticket.hashes, prompt_tokens, 1, among), self._state["prefill_tokens"]
        at_home = waits[self._slots[ticket.replica]] - ticket.prefill_tokens + missing
        if waits[self._slots[reading.replica]] > _PREFILL_PATIENCE * at_home:
            self.release(reading)
            return None
        self.prefilled(ticket)
        return reading

    def made(self, reading: Ticket, start: int, decoder: str) -> tuple[int, list[bytes]]:
        """Returns how many of a prompt's blocks its reader now has, and those from `start` on that `decoder` lacks."""
        hashes, end = reading.hashes, start
        while end < len(hashes) and self.index.has(self._slots[reading.replica], hashes[end]):
            end += 1
        return end, [block for block in hashes[start:end] if not self.index.has(self._slots[decoder], block)]

    def warm_up(self, replica: str, hottest: Iterable[Sequence[bytes]]) -> Iterator[Transfer]:
        """Yields the fetches that give a new replica the hottest prefixes, as far as some tier still holds them."""
        slot, room, chosen = self._slots[replica], int(_WARM_SHARE * self.cache_tokens) // BLOCK_TOKENS, set[bytes]()
        for hashes in hottest:
            reach = self._reach(hashes := hashes[: room + sum(map(chosen.__contains__, hashes))])
            peer = self._peer(reach, slot)
            hashes = hashes[: reach.held[self._slots[peer]] if peer else reach.store]
            if not (blocks := [each for each in hashes if each not in chosen and not self.index.has(slot, each)]):
                continue
            last_window = hashes[self.window.first_block(len(hashes)) :] if self.window else ()
            yield Transfer([*blocks, *map(window_key, last_window)], peer)
            chosen.update(blocks)
            if not (room := room - len(blocks)):
                return

    def prefilled(self, ticket: Ticket) -> None:
        self._count(ticket.replica, "prefill_tokens", -ticket.prefill_tokens)
        ticket.prefill_tokens = 0

    def release(self, ticket: Ticket) -> None:
        self.prefilled(ticket)
        self._count(ticket.replica, "background" if ticket.background else "sequences", -1)
        self.index.cease_expecting(self._slots[ticket.replica], ticket.hashes)
        self.tally.tell(ticket.replica, ticket.coming, -bool(ticket.coming))

    def _among(self, names: Collection[str] | None) -> Slots:
        return np.fromiter(self._names if names is None else map(self._slots.__getitem__, names), np.int64)

    def _reach(self, hashes: Sequence[bytes]) -> _Reach:
        index, slots, window = self.index, len(self._state), self.window
        device = index.matches(hashes, slots, window)
        local = index.matches(hashes, slots, window, host=True) if index.host.masks else device
        held = index.held(hashes, slots, window) if local.any() else local
        return _Reach(device, local, held, index.in_store(hashes, window))

    def _saved(self, reach: _Reach, copy_cost: float) -> Depths:
        """Gives each slot's hit in blocks of prefill, if it fetches from its host and then from the best other tier."""
        from_store = np.maximum(reach.store - reach.local, 0) * (self.prices.saving("store") - copy_cost)
        from_peer = np.maximum(reach.held.max() - reach.local, 0) * (self.prices.saving("peer") - copy_cost)
        from_host = (reach.local - reach.device) * self.prices.saving("host")
        saved: Depths = reach.device + (from_host + np.maximum(from_store, from_peer).clip(0)).astype(np.int64)
        return saved

    def _peer(self, reach: _Reach, slot: int) -> str:
        """Names the least busy replica that holds the most of a prompt, unless `slot` or a faster store has as much."""
        most = int(reach.held.max())
        in_store = reach.store if self.prices.speed("store") > self.prices.speed("peer") else 0
        if most - max(reach.held[slot], in_store) < _LEAST_FETCH_BLOCKS:
            return ""
        holders = np.flatnonzero(reach.held == most)
        return self._names[int(holders[self._state["sequences"][holders].argmin()])]

    def _choose(
        self,
        slots: Slots,
        matched: Depths,
        fetched: Depths,
        hashes: Sequence[bytes],
        prompt_tokens: int,
        count: int,
        background: bool,
    ) -> int:
        """Picks one of `slots`, which hold `matched` blocks of the prompt and save `fetched` more. Ties take turns."""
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
            (uncached - fetched * BLOCK_TOKENS) * _UNCACHED_COST
            + eviction // _RUNNING_COST * _RUNNING_COST  # so that short prompts still take turns
            + state["prefill_tokens"]
            + state["sequences"] * _RUNNING_COST
            + np.maximum(state["sequences"] + count - self.max_running, 0) * _QUEUED_COST
        )
        turns = _lots(state["mark"], hashes) if self.tally.shared and hashes else state["last_turn"]
        if not longest:
            return int(slots[_least(wait, turns)])
        regrets, prefix, lacking = self.index.regrets, hashes[longest - 1], matched < longest
        regret = regrets.pop(prefix, 0.0)
        chosen = _least(wait - regret * lacking, turns)
        if not lacking[chosen] and lacking.any():
            regrets[prefix] = regret + eviction[chosen] + _SHORT_REGRET * (longest <= _SHORT_BLOCKS)
        return int(slots[chosen])


def _unless_trivial(matched: Depths, blocks: int) -> Depths:
    return np.where(matched > max(_TRIVIAL_BLOCKS, blocks * _TRIVIAL_SHARE), matched, 0)


def _lots(marks: Slots, hashes: Sequence[bytes]) -> Slots:
    """Orders the replicas by a block in the second half of a prompt, to break a tie among several routers.

    By taking turns, routers that have yet to hear of each other would all pick the same replica. This way they do so
    only for prompts with the same prefix.
    """
    block = hashes[(1 << len(hashes).bit_length() - 1) - 1]
    return (marks ^ int.from_bytes(block[:7])) * _SCRAMBLE


def _least(costs: NDArray[np.float64], turns: Slots) -> int:
    equals = np.flatnonzero(costs == costs.min())
    return int(equals[turns[equals].argmin()])
