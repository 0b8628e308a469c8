"""Moves blocks from replica to replica, over a link that is admitted by the same secret as the router's."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Protocol

import numpy as np
from msgspec import Struct

from shardline_core.wire import REPLICA, Address
from shardline_workers.engine.tiers.channel import NOTHING, Channel
from shardline_workers.engine.tiers.device_cache import DeviceCache, pool_of
from shardline_workers.engine.tiers.meter import FetchMeter
from shardline_workers.engine.tiers.sources import Source, export_from
from shardline_workers.kv_cache.layout import Bytes

SILENT_SECONDS = 5.0  # after which the thread that waits for a peer gives up. Its sequence has done so sooner


class Ask(Struct, frozen=True):
    """Asks which of some keys a replica holds, and with `read`, for those blocks too. The reply is a flag for each."""

    space: str
    keys: list[bytes]
    read: bool = False


class Exporter(Protocol):
    """Finds what a replica can give to its peers."""

    def own_sources(self, space: str, /) -> Sequence[Source]:
        """Returns its device's cache and its host memory, or nothing if it runs no engine of that space."""


def serve_peer(channel: Channel, exporter: Exporter, meter: FetchMeter) -> None:
    """Answers another replica until it closes the link. It never waits for a step to end."""
    with contextlib.suppress(OSError):
        while True:
            ask, _ = channel.receive(Ask)
            sources = exporter.own_sources(ask.space)
            if not ask.read:
                channel.send([any(source.holds(key) for source in sources) for key in ask.keys])
                continue
            blocks = export_from(sources, ask.keys)
            found = [data for data in blocks if data is not None]
            channel.send([data is not None for data in blocks], payload := np.stack(found) if found else NOTHING)
            meter.served_bytes += payload.nbytes


class PeerSource(Source):
    """Is another replica, for the length of one transfer."""

    def __init__(self, address: Address, device: DeviceCache, meter: FetchMeter) -> None:
        super().__init__(meter)
        self._address, self._device = address, device
        self._channel: Channel | None = None
        self._held: set[bytes] = set()

    def open(self, keys: Sequence[bytes]) -> None:
        with self._counting_faults():
            connection = socket.create_connection((self._address.host, self._address.port), SILENT_SECONDS)
            self._channel = Channel(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(self._address.greeting(REPLICA))
            self._held = set(compress(keys, self._channel.call(Ask(self._device.space, list(keys)), list[bool])[0]))

    def holds(self, key: bytes) -> bool:
        return key in self._held

    def read(self, keys: Sequence[bytes], timeout: float) -> Iterator[Bytes | None]:
        assert self._channel
        batch = self._device.batch(pool_of(keys[0]))
        with self._counting_faults():
            for start in range(0, len(keys), batch):
                ask = Ask(self._device.space, list(keys[start : start + batch]), read=True)
                flags, payload = self._channel.call(ask, list[bool])
                rows = iter(payload)
                yield from (next(rows, None) if found else None for found in flags)

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    @contextlib.contextmanager
    def _counting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._held.clear()
            if not isinstance(error, TimeoutError):  # the transfer has counted that as slow
                self.meter.faults["unreachable"] += 1
