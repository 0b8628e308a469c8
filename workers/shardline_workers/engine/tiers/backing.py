"""Holds the tiers behind the device's cache, which outlive a replica's engines, and describes them to the router."""

import logging
import math
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING
from weakref import WeakSet

from shardline_core.messages import CacheStats, Report, Tier, TierStats
from shardline_kernels.gpu import local_gpu_ids
from shardline_workers.checkpoints.host_memory import available_bytes
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.meter import FetchMeter
from shardline_workers.engine.tiers.writer import WriteBehind
from shardline_workers.kv_cache.host_tier import HostTier

if TYPE_CHECKING:
    from shardline_core.kv_store.store import KvStore

log = logging.getLogger("shardline")

DEFAULT_HOST_SHARE, MOST_HOST_SHARE = 0.25, 0.8  # of the free memory. A node's GPUs share the default
NEWS_SECONDS = 0.25  # between two reports of the counters, and at least between two looks at the store's index
LISTING_SHARE = 0.003  # of the time, which those looks may take


class Backing:
    """Has a replica's host memory, its store, and a meter for each source of blocks."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self.host = HostTier(size) if (size := host_bytes(spec)) else None
        self.store: KvStore | None = None
        self.meters: dict[Tier, FetchMeter] = {"host": FetchMeter(), "store": FetchMeter(), "peer": FetchMeter()}
        self.writers = WeakSet[WriteBehind]()
        self.flushing = False  # no block is fetched meanwhile
        self.stats_due = 0.0
        self._stats: CacheStats | None = None
        self._store_limit = spec.kv_store.limit if spec.kv_store else 0
        self._listing: StoreListing | None = None
        self._space = ""
        if spec.kv_store:
            from shardline_core.kv_store import store  # it imports cryptography

            self.store = store.KvStore(spec.kv_store)

    def use(self, space: str) -> None:
        """Takes the space of the engine that gets new sequences. Host memory keeps no other, and no other is listed."""
        self._space = space
        if self.host:
            self.host.use(space)
        if self._listing:
            self._listing.space = space

    def begin_flush(self) -> None:
        self.flushing = True

    def end_flush(self) -> None:
        """Empties both tiers, after the engines have emptied their own caches. It waits for the store."""
        try:
            for writer in list(self.writers):
                with writer.writing:  # its batch may have been exported before the flush
                    pass
            if self.host:
                self.host.clear()
            if self.store:
                self.store.clear()
        finally:
            self.flushing = False
        if self._listing:
            self._listing.update()

    def report_all(self) -> None:
        """Makes the next announcements describe all that the tiers hold, as a new router needs."""
        self._stats, self.stats_due = None, 0.0
        if self.host:
            self.host.report_all()
        if self.store:
            self._listing = self._listing or StoreListing(self.store, self._space)
            self._listing.report_all()

    def announce(self, report: Report, prefill_rate: float) -> None:
        """Adds to a report what has changed since the last."""
        if self.host:
            report.host_stored, report.host_evicted = self.host.take_changes()
        if self._listing:
            report.store_stored, report.store_evicted = self._listing.take_changes()
        if (now := time.monotonic()) >= self.stats_due:
            self.stats_due = now + NEWS_SECONDS
            if (stats := CacheStats(self.stats(), prefill_rate)) != self._stats:
                report.cache = self._stats = stats

    def stats(self) -> dict[Tier, TierStats]:
        tiers = {"peer": self._tier_stats("peer", 0, 0, self.meters["peer"].served_bytes, {})}
        if host := self.host:
            tiers["host"] = self._tier_stats("host", host.used, host.capacity, host.written, {})
        if self.store:
            own = self.store.stats()
            tiers["store"] = self._tier_stats("store", own.bytes, self._store_limit, own.written_bytes, own.faults)
        return {tier: tiers[tier] for tier in self.meters if tier in tiers}

    def close(self) -> None:
        if self._listing:
            self._listing.closed.set()
        if self.store:
            self.store.close()

    def _tier_stats(self, tier: Tier, used: int, capacity: int, written: int, faults: dict[str, int]) -> TierStats:
        meter = self.meters[tier]
        counts = dict(Counter(faults) + Counter(dict(meter.faults)))
        return TierStats(used, capacity, meter.tokens, meter.read_bytes, written, meter.tokens_per_second, counts)


class StoreListing:
    """Turns the store's index into changes for the router. It has a thread, because the index may be long."""

    def __init__(self, store: "KvStore", space: str) -> None:
        self._store, self.space = store, space
        self._held: dict[bytes, None] = {}
        self._changes: dict[bytes, bool] = {}
        self._seen: tuple[str, int] | None = None
        self._updating, self._lock = threading.Lock(), threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self._follow, name="kv-listing", daemon=True).start()

    def update(self) -> None:
        with self._updating:
            if (state := (self.space, self._store.changes)) == self._seen:
                return
            held = dict.fromkeys(reversed(self._store.held(state[0])))
            changes = {key: True for key in held if key not in self._held}
            changes |= dict.fromkeys(self._held.keys() - held.keys(), False)
            with self._lock:
                self._held, self._seen = held, state
                self._changes |= changes

    def report_all(self) -> None:
        with self._lock:
            self._changes |= dict.fromkeys(self._held, True)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        with self._lock:
            changes, self._changes = self._changes, {}
        return [key for key, held in changes.items() if held], [key for key, held in changes.items() if not held]

    def _follow(self) -> None:
        pause = 0.0
        while not self.closed.wait(pause):
            began = time.thread_time()
            self.update()
            pause = max(NEWS_SECONDS, (time.thread_time() - began) / LISTING_SHARE)


def host_bytes(spec: ReplicaSpec) -> int:
    """Sizes the host tier from --kv-host-gb and the memory that is free on rank 0's node."""
    if spec.kv_host_gb is None and spec.weights.device == "cuda":
        return int(available_bytes() * DEFAULT_HOST_SHARE * min(spec.weights.ranks / max(len(local_gpu_ids()), 1), 1))
    if not spec.kv_host_gb:
        return 0
    if (most := available_bytes() * MOST_HOST_SHARE) < spec.kv_host_gb * 1e9:
        message = "--kv-host-gb %g is more than this node can spare, so this replica keeps %.1f GB."
        log.warning(message, spec.kv_host_gb, most / 1e9)
    return math.floor(min(most, spec.kv_host_gb * 1e9))
