"""Connects one engine's scheduler to the tiers: it decides what is fetched, and ends the transfers between steps."""

import threading
import time
from collections import deque
from collections.abc import Sequence as Items
from typing import NamedTuple

from shardline_core.hashing import BLOCK_TOKENS, HASH_BYTES
from shardline_core.messages import Prefetch
from shardline_core.window import SNAPSHOT, window_key
from shardline_core.wire import Address
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.engine.tiers.device_cache import DeviceCache, hash_of, pool_of
from shardline_workers.engine.tiers.group import GroupCopier
from shardline_workers.engine.tiers.keeper import Keeper
from shardline_workers.engine.tiers.lookups import Lookups
from shardline_workers.engine.tiers.meter import RecomputeCost
from shardline_workers.engine.tiers.pages import MAIN, SECOND
from shardline_workers.engine.tiers.peer import PeerSource
from shardline_workers.engine.tiers.sources import DeviceSource, HostSource, Source, StoreSource
from shardline_workers.engine.tiers.transfer import PrefixTransfer, Transfer
from shardline_workers.kv_cache.block_pool import BlockPool

MOST_PREFETCHES = 2  # that run at once


class FetchPlan(NamedTuple):
    """Says that a sequence's blocks [first, end) are worth fetching, with so many blocks of the second pool."""

    sources: list[Source]
    first: int
    end: int
    second: int


class CacheTiers:
    """Is called only on the engine's thread, and never waits there for a copy or for I/O.

    A sequence that fetches is admitted with its blocks like any other, and sits out steps. What has arrived by its
    transfer's end or deadline enters the prefix cache, and the sequence then starts again from its longest hit. So a
    fetched block is an ordinary cached one, and one that never came is an ordinary miss.
    """

    def __init__(
        self, spec: ReplicaSpec, copier: GroupCopier, backing: Backing, pools: Items[BlockPool], budget: PrefillBudget
    ) -> None:
        self.backing, self._pools, self._window = backing, pools, spec.window
        self._device = device = DeviceCache(spec, copier, pools)
        self.space, self._cost = device.space, RecomputeCost(spec, budget)
        host, store, meters = backing.host, backing.store, backing.meters
        self._near = [HostSource(host, self.space, meters["host"])] if host else []
        self._far = [StoreSource(store, self.space, meters["store"])] if store else []
        self.own_sources: list[Source] = [DeviceSource(device), *self._near]
        self.news = threading.Event()  # is set when a transfer, a write or a lookup ends
        self.keeper = Keeper(device, backing, self.own_sources, self.news)
        self._lookups = Lookups(store, self.space, self._window, self.news) if store else None
        self._transfers: dict[Transfer, Sequence | None] = {}  # with the sequence that waits for each
        self._prefetches: deque[Prefetch] = deque()  # those that have yet to start
        self._fetched: set[bytes] = set()  # the keys that transfers have published since the last commit

    @property
    def busy(self) -> bool:
        return bool(self._transfers or self._prefetches)

    def look_up(self, sequence: Sequence) -> None:
        """Asks the store about a new sequence's blocks, if the device lacks any."""
        if self._lookups and (first := len(self._pools[MAIN].match(hashes := sequence.cacheable))) < len(hashes):
            self._lookups.start(hashes, first, self._cost.seconds(first, len(hashes)), bool(sequence.generated))

    def holds_back(self, sequence: Sequence, shared: int, hit: int) -> bool:
        """Says whether a sequence should wait for the store's answer, or for blocks that are on their way.

        The main pool has `shared` of its blocks, and every layer can go on from `hit`.
        """
        if hit == (wanted := sequence.next_logit // BLOCK_TOKENS):
            return False
        if self._lookups and self._lookups.is_open(sequence.hashes(wanted - 1, wanted)[0]):
            return True
        if not self._transfers:
            return False
        keys = sequence.hashes(shared, min(shared + 1, wanted))
        keys += map(window_key, sequence.hashes(max(shared - 1, hit), shared))
        return any(key in transfer.keys for transfer in self._transfers for key in keys)

    def plan(self, sequence: Sequence, shared: int, hit: int) -> FetchPlan | None:
        """Returns what to fetch for a sequence, if that is expected to take less time than recomputing."""
        if not (sequence.may_fetch and (self._near or self._far or sequence.peer)) or self.backing.flushing:
            return None
        hashes, now = sequence.cacheable, time.monotonic()
        sources = self._sources(sequence.peer)
        while (end := self._reach(sources, hashes, shared)) > hit:
            second = 1 if self._window is SNAPSHOT else min(self._window.blocks, end) if self._window else 0
            size = max(end - shared, 0) * self._device.sizes[MAIN] + second * self._device.sizes[SECOND]
            quick = [each for each in sources if self._cost.exceeds(each.meter.seconds(size, now), hit, end)]
            if quick == sources:
                if self.backing.host:  # making room for it on the device must not evict it there
                    self.backing.host.touch(self.space, reversed(hashes[:end]))
                return FetchPlan(sources, min(shared, end), end, second)
            sources = quick
        return None

    def fetch(self, sequence: Sequence, plan: FetchPlan, second: list[int]) -> None:
        """Starts filling a sequence's own blocks. The transfer takes over `second`, which are of the second pool."""
        blocks = [self._pools[MAIN].acquire(sequence.blocks[plan.first : plan.end], 0), second][: len(self._pools)]
        hashes = sequence.hashes(0, plan.end)
        transfer = PrefixTransfer(self._device, plan.sources, hashes, plan.first, self._window, blocks, self._cost)
        sequence.fetching, sequence.may_fetch, sequence.peer = True, False, None
        self._start(transfer, sequence)

    def prefetch(self, command: Prefetch) -> None:
        """Queues a fetch of blocks that no sequence has asked for yet."""
        self._prefetches.append(command)

    def fetch_early(self, sequence: Sequence, spared: int) -> None:
        """Fetches a queued sequence's blocks now, since the peer that has handed it over is about to go."""
        hashes = sequence.cacheable
        last_window = hashes[self._window.first_block(len(hashes)) :] if self._window else []
        self._start_prefetch(Prefetch([*hashes, *map(window_key, last_window)], sequence.peer), spared)

    def start_prefetches(self, spared: int) -> None:
        """Starts queued fetches a few at a time, so that they neither miss their deadlines nor slow a sequence's."""
        while self._prefetches and list(self._transfers.values()).count(None) < MOST_PREFETCHES:
            self._start_prefetch(self._prefetches.popleft(), spared)

    def collect(self) -> list[Sequence]:
        """Publishes the transfers that have ended or are late, and returns the sequences that waited for them."""
        now = time.monotonic()
        self.news.clear()
        if self._lookups:
            self._lookups.collect(now)
        ended = [each for each in self._transfers if each.check_deadline(now) and each.stop()]
        return [sequence for each in ended if (sequence := self._end(each))]

    def release(self, sequence: Sequence) -> None:
        """Hears that a sequence has let go of its blocks, and stops any transfer for it."""
        for transfer in [each for each, waiting in self._transfers.items() if waiting is sequence]:
            self._transfers[transfer], sequence.fetching, sequence.may_fetch = None, False, True
            if transfer.stop():
                self._end(transfer)
        for block_hash in sequence.state.trail:
            self._device.residents[SECOND].keep(block_hash)
        self.keeper.note_use(sequence.hashes(0, sequence.published))

    def commit(self) -> None:
        """Lets other threads copy the blocks of every step that has been scheduled. Those must all be launched."""
        self.keeper.commit(self._fetched)
        self._fetched.clear()

    def flush(self) -> None:
        """Drops whatever is on its way in or out."""
        self.keeper.forget()
        self._prefetches.clear()
        for transfer in self._transfers:
            transfer.stop(discard=True)

    def close(self, timeout: float) -> None:
        """Ends its threads, after waiting up to `timeout` for the last writes and for any import."""
        for transfer in self._transfers:
            transfer.stop(discard=True)
        self.commit()
        self.keeper.close(timeout)
        for residents in self._device.residents:  # other weights may write to the same memory
            residents.clear()
        for transfer in self._transfers:
            while not transfer.stop():  # the next engine may hand its blocks out again
                self.news.wait(0.001)
        if self._lookups:
            self._lookups.close()

    def _start_prefetch(self, command: Prefetch, spared: int) -> None:
        """Starts fetching the blocks that it lacks, as far as that leaves `spared` blocks of each pool free."""
        keys: list[list[bytes]] = [[] for _ in self._pools]
        for key in () if self.backing.flushing else dict.fromkeys(command.keys):
            if len(key) >= HASH_BYTES and (pool := pool_of(key)) < len(keys):
                coming = any(key in transfer.keys for transfer in self._transfers)
                keys[pool] += [] if coming or self._pools[pool].match([hash_of(key)]) else [key]
        keys = [own[: max(pool.free - spared, 0)] for own, pool in zip(keys, self._pools, strict=True)]
        if any(keys):
            blocks = [pool.acquire([], len(own)) for own, pool in zip(keys, self._pools, strict=True)]
            self._start(Transfer(self._device, self._sources(command.peer), keys, blocks, self._cost), None)

    def _sources(self, peer: Address | None) -> list[Source]:
        peers = [PeerSource(peer, self._device, self.backing.meters["peer"])] if peer else []
        return [*self.own_sources, *peers, *self._far]

    def _reach(self, sources: list[Source], hashes: list[bytes], shared: int) -> int:
        """Counts the blocks of the longest prefix that the sources can complete. A peer is taken to have all."""
        if any(isinstance(each, PeerSource) for each in sources):
            return len(hashes)
        end = shared
        while end < len(hashes) and any(each.holds(hashes[end]) for each in sources):
            end += 1
        if not self._window:
            return end
        return self._window.longest_hit(hashes[:end], lambda one: any(each.holds(window_key(one)) for each in sources))

    def _start(self, transfer: Transfer, sequence: Sequence | None) -> None:
        self._transfers[transfer] = sequence
        transfer.start(self.news)

    def _end(self, transfer: Transfer) -> Sequence | None:
        self._fetched.update(transfer.publish())
        self.backing.stats_due = 0.0
        if sequence := self._transfers.pop(transfer):
            sequence.fetching = False
        return sequence
