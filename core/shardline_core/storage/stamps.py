"""Detects changes to pinned files that have no hashes, by size, time or ETag, and sampled bytes."""

import hashlib
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_core.storage.store import Stat, Store

SAMPLE_BYTES = 4096
LOCAL_SAMPLES = 128
REMOTE_SAMPLES = 8


class Stamp(Struct, frozen=True):
    name: str
    size: int
    tag: str
    sample: str  # a hash of samples spread over the file; empty if the tag is trusted


class Stamps(Struct, frozen=True):
    """Records a source's files as they were when it was pinned."""

    files: tuple[Stamp, ...]
    node: str
    taken_ns: int

    @classmethod
    def take(cls, store: Store, names: Iterable[str]) -> "Stamps":
        now, stats = time.time_ns(), {name: store.stat(name) for name in names}
        stamps = (Stamp(name, stat.size, stat.tag, _sample(store, name, stat)) for name, stat in stats.items())
        return cls(tuple(stamps), _this_node(), now)

    def check(self, store: Store) -> dict[str, Stat]:
        """Raises SetupError if a file has changed. Returns each file's Stat on this node."""
        stats = {}
        for stamp in self.files:
            stat = stats[stamp.name] = store.stat(stamp.name)
            elsewhere = stat.arrived_ns is not None and self.node != _this_node()
            # A copy on another node has a time of its own. It passes if nothing has touched it since the pin.
            untouched = stat.tag == stamp.tag or (elsewhere and (stat.arrived_ns or 0) < self.taken_ns)
            if stat.size != stamp.size or not untouched or _sample(store, stamp.name, stat) != stamp.sample:
                hint = " A copy made since then must keep its modification time (rsync -t)." * elsewhere
                raise SetupError(
                    f"{store.describe(stamp.name)} has changed since the server pinned it. "
                    f"Restore it, or load it anew.{hint}"
                )
        return stats


def _sample(store: Store, name: str, stat: Stat) -> str:
    if stat.trusted:
        return ""
    count = LOCAL_SAMPLES if store.location.is_local else REMOTE_SAMPLES
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(SAMPLE_BYTES, stat.size)))
    for index in range(count):
        store.read_into(name, (stat.size - len(buffer)) * index // (count - 1), buffer, stat.tag)
        digest.update(buffer)
    return digest.hexdigest()


def _this_node() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"
