"""Copies blocks from the device to a tier behind it, on a thread, some time after their step."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING

from shardline_workers.engine.tiers.device_cache import DeviceCache, pool_of
from shardline_workers.engine.tiers.meter import FetchMeter
from shardline_workers.engine.tiers.pages import MAIN
from shardline_workers.engine.tiers.sources import Source, export_from
from shardline_workers.kv_cache.host_tier import HostTier
from shardline_workers.kv_cache.layout import Bytes

if TYPE_CHECKING:
    from shardline_core.kv_store.store import KvStore

log = logging.getLogger("shardline")

LINGER_SECONDS = 0.01  # lets a few blocks gather, since a copy of one costs nearly as much as a copy of several
LAG_SECONDS = 0.5  # a tier that is further behind than this is not waited for
SLOW_SECONDS = 5.0  # and one that is this far behind counts as slow


class WriteBehind(ABC):
    """Writes the blocks that it is offered, in that order. One that has left the replica by its turn is skipped."""

    def __init__(self, device: DeviceCache, own: Sequence[Source], ended: threading.Event, meter: FetchMeter) -> None:
        self._device, self._sources, self._ended, self._meter = device, own, ended, meter
        self._pending: dict[bytes, float] = {}  # when each was offered. It stays until it has been written
        self._most = 2 * sum(pool.size for pool in device.pools)
        self._changed = threading.Condition()
        self._closed = False
        self.writing = threading.Lock()  # is held from the export of a batch until it is in the tier
        threading.Thread(target=self._run, name="kv-write", daemon=True).start()

    def offer(self, keys: Iterable[bytes]) -> None:
        with self._changed:
            now = time.monotonic()
            for key in keys:
                if len(self._pending) < self._most:
                    self._pending.setdefault(key, now)
            if self._pending:
                self._changed.notify_all()

    def is_about_to_write(self, keys: Iterable[bytes]) -> bool:
        """Says whether any of these blocks is waiting to be written, and will be soon."""
        with self._changed:
            oldest = next(iter(self._pending.values()), None)
            keeps_up = oldest is not None and time.monotonic() < oldest + LAG_SECONDS
            return keeps_up and any(key in self._pending for key in keys)

    def forget(self) -> None:
        with self._changed:
            self._pending.clear()
            self._changed.notify_all()

    def close(self, timeout: float) -> None:
        """Ends its thread, once all is written or `timeout` has passed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, timeout)
            self._closed = True
            self._changed.notify_all()

    @abstractmethod
    def _put(self, blocks: dict[bytes, Bytes]) -> None: ...

    def _run(self) -> None:
        while keys := self._next_batch():
            try:
                with self.writing:
                    rows = export_from(self._sources, keys := [key for key in keys if key in self._pending])
                    self._put({key: data for key, data in zip(keys, rows, strict=True) if data is not None})
                    del rows
            except Exception:
                log.exception("KV blocks could not be kept")
            with self._changed:
                for key in keys:
                    self._pending.pop(key, None)
                self._changed.notify_all()
            self._ended.set()

    def _next_batch(self) -> list[bytes]:
        with self._changed:
            while not self._closed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                self._changed.wait_for(lambda: len(self._pending) >= self._device.batch(MAIN), LINGER_SECONDS)
                if self._pending and not self._closed:
                    return self._take()
        return []

    def _take(self) -> list[bytes]:
        """Returns the oldest keys, as many as make one batch of each pool."""
        room = [self._device.batch(pool) for pool in range(len(self._device.sizes))]
        if time.monotonic() > next(iter(self._pending.values())) + SLOW_SECONDS:
            self._meter.faults["slow"] += 1
        keys = []
        for key in islice(self._pending, sum(room)):
            if not room[pool_of(key)]:
                break
            room[pool_of(key)] -= 1
            keys.append(key)
        return keys


class HostWriter(WriteBehind):
    def __init__(
        self, device: DeviceCache, own: Sequence[Source], ended: threading.Event, meter: FetchMeter, host: HostTier
    ) -> None:
        self._host = host
        super().__init__(device, own, ended, meter)

    def _put(self, blocks: dict[bytes, Bytes]) -> None:
        for key, data in blocks.items():
            self._host.put(self._device.space, key, data)


class StoreWriter(WriteBehind):
    def __init__(
        self, device: DeviceCache, own: Sequence[Source], ended: threading.Event, meter: FetchMeter, store: "KvStore"
    ) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(store.parallel, "kv-put") if store.parallel > 1 else None
        self._refreshing = ThreadPoolExecutor(1, "kv-touch")
        super().__init__(device, own, ended, meter)

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Marks a prefix as just used, and writes again whatever the store has lost of it."""
        self._refreshing.submit(self._refresh, keys)

    def close(self, timeout: float) -> None:
        self._refreshing.shutdown()
        super().close(timeout)

    def _refresh(self, keys: Sequence[bytes]) -> None:
        self._store.touch(space := self._device.space, keys)
        self.offer([key for key in keys if self._device.holds(key) and not self._store.holds(space, key)])

    def _put(self, blocks: dict[bytes, Bytes]) -> None:
        list((self._threads.map if self._threads else map)(self._put_one, blocks.keys(), blocks.values()))

    def _put_one(self, key: bytes, data: Bytes) -> None:
        self._store.put(self._device.space, key, data.data)
