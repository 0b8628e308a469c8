"""Chooses a replica for each sequence. It does no I/O and reads no clock, so it can be simulated."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from shardline_workers.hashing import BLOCK_TOKENS

Routing = Literal["prefix", "least-loaded", "round-robin"]

# Expected waits are measured in tokens of prefill.
_UNCACHED_COST = 2  # a token that is not cached must be computed, and evicts one that must be computed again
_RUNNING_COST = 64  # each sequence on a replica takes a share of its every step
_QUEUED_COST = 256  # and each one past `max_running` must wait for another to end
# A match this short is a chat template's preamble. Following it would send every conversation to one replica.
_TRIVIAL_BLOCKS = 1
_TRIVIAL_SHARE = 1 / 8
# A cache in use hovers just under its size, where a few blocks more or less mean nothing.
_FULL_SHARE = 0.9


class Ticket(Struct, eq=False):
    """One sequence's share of a replica's load."""

    replica: str
    hashes: Sequence[bytes]
    prefill_tokens: int  # expected, and not yet computed


class _Replica(Struct):
    id: str
    cached: set[bytes] = field(default_factory=set)
    in_flight: Counter[bytes] = field(default_factory=Counter)  # blocks of unfinished prompts: cached soon, if not yet
    sequences: int = 0
    prefill_tokens: int = 0
    last_turn: int = 0

    def matched_blocks(self, hashes: Sequence[bytes]) -> int:
        for count, block in enumerate(hashes):
            if block not in self.cached and block not in self.in_flight:
                return count
        return len(hashes)


class Balancer:
    def __init__(self, routing: Routing, *, max_running: int, max_queue: int, cache_tokens: int) -> None:
        self._routing = routing
        self._max_running = max_running
        self.cache_tokens = cache_tokens  # for each replica
        self._replicas: dict[str, _Replica] = {}
        self._turn = 0
        self.capacity = max_running + max_queue  # sequences for each replica

    def add(self, replica: str) -> None:
        self._replicas[replica] = _Replica(replica)

    def remove(self, replica: str) -> None:
        """Forgets a replica, whose tickets must have been released."""
        del self._replicas[replica]

    def observe(self, replica: str, stored: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        cached = self._replicas[replica].cached
        cached.update(stored)
        cached.difference_update(evicted)

    def room(self, among: Collection[str] | None = None) -> int:
        """How many more sequences the replicas can take."""
        return sum(self.capacity - replica.sequences for replica in self._among(among))

    def place(
        self, hashes: Sequence[bytes], prompt_tokens: int, count: int = 1, among: Collection[str] | None = None
    ) -> list[Ticket]:
        """Places `count` sequences of one prompt, together if any replica has room. There must be room for all."""
        replicas = self._among(among)
        tickets: list[Ticket] = []
        while wanted := count - len(tickets):
            together = min(wanted, self.capacity - min(replica.sequences for replica in replicas))
            if together <= 0:
                raise ValueError(f"no room for {wanted} more sequences")
            fitting = (replica for replica in replicas if replica.sequences + together <= self.capacity)
            chosen = min(fitting, key=lambda replica: self._preference(replica, hashes, prompt_tokens, together))
            self._turn += 1
            chosen.last_turn = self._turn
            # The first sequence's prefill, and its hold on the blocks, stand for the others'.
            uncached = prompt_tokens - chosen.matched_blocks(hashes) * BLOCK_TOKENS
            tickets.append(Ticket(chosen.id, hashes, uncached))
            tickets += [Ticket(chosen.id, (), 0) for _ in range(together - 1)]
            chosen.in_flight.update(hashes)
            chosen.prefill_tokens += uncached
            chosen.sequences += together
        return tickets

    def prefilled(self, ticket: Ticket) -> None:
        self._replicas[ticket.replica].prefill_tokens -= ticket.prefill_tokens
        ticket.prefill_tokens = 0

    def release(self, ticket: Ticket) -> None:
        self.prefilled(ticket)
        replica = self._replicas[ticket.replica]
        replica.sequences -= 1
        for block in ticket.hashes:
            replica.in_flight[block] -= 1
            if not replica.in_flight[block]:
                del replica.in_flight[block]

    def _among(self, names: Collection[str] | None) -> Collection[_Replica]:
        return self._replicas.values() if names is None else [self._replicas[name] for name in names]

    def _preference(
        self, replica: _Replica, hashes: Sequence[bytes], prompt_tokens: int, count: int
    ) -> tuple[int, ...]:
        """The least is chosen."""
        if self._routing == "round-robin":
            return (replica.last_turn,)
        if self._routing == "least-loaded":
            return replica.sequences, replica.last_turn
        matched = replica.matched_blocks(hashes)
        if matched <= max(_TRIVIAL_BLOCKS, len(hashes) * _TRIVIAL_SHARE):
            matched = 0
        wait = (
            (prompt_tokens - matched * BLOCK_TOKENS) * _UNCACHED_COST
            + replica.prefill_tokens
            + replica.sequences * _RUNNING_COST
            + max(0, replica.sequences + count - self._max_running) * _QUEUED_COST
        )
        # Room in the cache matters only to a prompt that has something to store.
        full = int(self.cache_tokens // BLOCK_TOKENS * _FULL_SHARE)
        fill = min(len(replica.cached), full) if len(hashes) > _TRIVIAL_BLOCKS else 0
        return wait, fill, replica.last_turn
