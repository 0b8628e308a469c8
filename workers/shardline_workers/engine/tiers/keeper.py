"""Decides which of the device's blocks are written to host memory and to the store, and when."""

import threading
import time
from collections.abc import Collection, Sequence

from shardline_core.window import window_key
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.engine.tiers.device_cache import DeviceCache, key_of
from shardline_workers.engine.tiers.pages import MAIN
from shardline_workers.engine.tiers.sources import Source
from shardline_workers.engine.tiers.writer import HostWriter, StoreWriter, WriteBehind
from shardline_workers.kv_cache.block_pool import Claim

# Host memory gets the blocks that are next to be evicted: as many as fill this share of it, up to a limit.
LEAD_SHARE, MOST_LEAD = 0.25, 4096
SCAN_SECONDS = 1e-5  # between two looks at those, for each of them


class Keeper:
    """Gives the store every block as soon as it is full, since its replica may be lost at any moment.

    Host memory gets a block only as its eviction comes near, so that a tier smaller than the device's cache still adds
    to it. The second pool does not evict in order, so its blocks go at once.
    """

    def __init__(self, device: DeviceCache, backing: Backing, own: Sequence[Source], news: threading.Event) -> None:
        self._device, self._host, self._store = device, backing.host, backing.store
        self._to_host = self._host and HostWriter(device, own, news, backing.meters["host"], self._host)
        self._to_store = self._store and StoreWriter(device, own, news, backing.meters["store"], self._store)
        self._writers: list[WriteBehind] = [each for each in (self._to_host, self._to_store) if each]
        backing.writers.update(self._writers)
        lead = int(self._host.capacity * LEAD_SHARE) // max(device.sizes[MAIN], 1) if self._host else 0
        self._lead, self._next_scan = min(lead, MOST_LEAD, device.pools[MAIN].size), 0.0

    def commit(self, fetched: Collection[bytes]) -> None:
        """Takes the blocks of the steps that have been launched. `fetched` names those that were not computed here."""
        for index, residents in enumerate(self._device.residents):
            fresh = residents.commit() if residents.fresh else []
            if fresh and self._store and self._to_store:
                # One that was computed is written even if the store has it, since that copy may be damaged.
                keys, space = (key_of(index, each) for each in fresh), self._device.space
                self._to_store.offer([key for key in keys if key not in fetched or not self._store.holds(space, key)])
            if index != MAIN:
                self._offer_host(index, fresh)
        if self._lead and (now := time.monotonic()) >= self._next_scan:
            self._next_scan = now + self._lead * SCAN_SECONDS
            self._offer_host(MAIN, self._device.pools[MAIN].victims([], self._lead))

    def note_use(self, hashes: Sequence[bytes]) -> None:
        """Makes a prefix the most recently used in every tier, with its tail to be evicted before its head."""
        if not (hashes and self._writers):
            return
        two_pools = len(self._device.pools) > 1
        keys = [key for each in hashes for key in (each, window_key(each))] if two_pools else hashes
        if self._to_store:
            self._to_store.refresh(keys)
        if self._host:
            self._host.touch(self._device.space, reversed(keys))
            for resident in filter(None, map(self._device.residents[MAIN].ready.get, hashes)):
                resident.offered = False

    def is_saving(self, claims: Sequence[Claim]) -> bool:
        """Says whether taking the claims would evict blocks that a tier is about to get, and so should wait a step."""
        if not self._writers:
            return False
        keys = []
        for index, claim in enumerate(claims):
            self._offer_host(index, victims := claim.pool.victims(claim.cached, claim.new))
            keys += [key_of(index, each) for each in victims]
        return bool(keys) and any(writer.is_about_to_write(keys) for writer in self._writers)

    def forget(self) -> None:
        for writer in self._writers:
            writer.forget()

    def close(self, timeout: float) -> None:
        for writer in self._writers:
            writer.close(timeout)

    def _offer_host(self, pool: int, hashes: Sequence[bytes]) -> None:
        if not (self._host and self._to_host and self._host.space == (space := self._device.space)):
            return
        keys, ready = [], self._device.residents[pool].ready
        for each in hashes:
            if (resident := ready.get(each)) and not (resident.offered or resident.passing):
                resident.offered = True
                keys.append(key_of(pool, each))
        if keys:
            self._host.touch(space, keys)
            self._to_host.offer([key for key in keys if not self._host.holds(space, key)])
