"""Gives the places that blocks are fetched from one interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardline_workers.engine.tiers.device_cache import DeviceCache
from shardline_workers.engine.tiers.meter import FetchMeter
from shardline_workers.kv_cache.host_tier import HostTier
from shardline_workers.kv_cache.layout import Bytes

if TYPE_CHECKING:
    from shardline_core.kv_store.store import KvStore


class Source(ABC):
    """Is a place that may hold blocks. It raises nothing: a fault is counted, and is then only a miss."""

    def __init__(self, meter: FetchMeter) -> None:
        self.meter = meter

    def open(self, keys: Sequence[bytes]) -> None:
        """Learns which of these keys it holds, if that takes I/O."""
        return

    @abstractmethod
    def holds(self, key: bytes) -> bool:
        """Says whether it is known to hold a block. It does no I/O."""

    @abstractmethod
    def read(self, keys: Sequence[bytes], timeout: float) -> Iterator[Bytes | None]:
        """Yields the bytes of each of one pool's blocks, or None."""

    def close(self) -> None:
        return


class DeviceSource(Source):
    """Is the device's own cache, which may have a part of a window whose rest must be fetched."""

    def __init__(self, device: DeviceCache) -> None:
        super().__init__(FetchMeter())
        self._device = device

    def holds(self, key: bytes) -> bool:
        return self._device.holds(key)

    def read(self, keys: Sequence[bytes], timeout: float) -> Iterator[Bytes | None]:
        return self._device.export_blocks(keys)


class HostSource(Source):
    def __init__(self, host: HostTier, space: str, meter: FetchMeter) -> None:
        super().__init__(meter)
        self._host, self._space = host, space

    def holds(self, key: bytes) -> bool:
        return self._host.holds(self._space, key)

    def read(self, keys: Sequence[bytes], timeout: float) -> Iterator[Bytes | None]:
        return (self._host.get(self._space, key) for key in keys)


class StoreSource(Source):
    def __init__(self, store: "KvStore", space: str, meter: FetchMeter) -> None:
        super().__init__(meter)
        self._store, self._space = store, space

    def holds(self, key: bytes) -> bool:
        return self._store.available and self._store.holds(self._space, key)

    def read(self, keys: Sequence[bytes], timeout: float) -> Iterator[Bytes | None]:
        for data in self._store.get(self._space, keys, timeout):
            yield None if data is None else np.frombuffer(data, np.uint8)


def export_from(sources: Sequence[Source], keys: Sequence[bytes]) -> list[Bytes | None]:
    """Reads each block from the first of this replica's own sources that still has it."""
    found: dict[bytes, Bytes] = {}
    for source in sources:
        wanted = [key for key in keys if key not in found and source.holds(key)]
        found |= {key: data for key, data in zip(wanted, source.read(wanted, 0), strict=True) if data is not None}
    return [found.get(key) for key in keys]
