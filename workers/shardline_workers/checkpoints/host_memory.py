"""Measures the host memory that loading weights takes, and how much more there is."""

import contextlib
import ctypes
import gc
import mmap
import threading
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import psutil

from shardline_core.errors import SetupError

SAMPLE_SECONDS = 0.01
# For cgroup v2 and v1: the folder, the files with a container's limit and its usage, and the statistics' prefix.
CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

_mappings = WeakKeyDictionary[mmap.mmap, int]()


def note_mapping(mapping: mmap.mmap, tp: int) -> None:
    """Counts mapped weights as used, with the replica's other ranks' as well. The kernel reports them as available."""
    _mappings[mapping] = len(mapping) * tp


def private_bytes() -> int:
    """Returns the resident memory of this process that no file backs."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def available_bytes() -> int:
    """Returns the memory that is free on this node and within this container's cgroup limit."""
    available: int = psutil.virtual_memory().available
    for folder, limit, usage, prefix in CGROUPS:
        with contextlib.suppress(OSError, KeyError, ValueError):  # no such cgroup, or no limit
            statistics = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            page_cache = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
            used = int(Path(folder, usage).read_text()) - page_cache
            available = min(available, int(Path(folder, limit).read_text()) - used)
    return max(0, available - sum(_mappings.copy().values()))


def require_room(received: int) -> None:
    """Refuses more of an update once less memory is free than it has taken, since the ranks need about as much."""
    if received > (free := available_bytes()):
        raise SetupError(
            f"The update has taken {received / 1e9:.1f} GB of the router's host, which has only {free / 1e9:.1f} GB "
            "more. Send it in bfloat16, or free some memory."
        )


def trim_heap(collect: bool = True) -> None:
    """Returns freed memory to the system. Otherwise glibc would keep what a load's temporaries took."""
    if collect:
        gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class PeakMemory:
    """Samples `private_bytes` while it is entered. The kernel's own high-water mark would count mapped files."""

    def __enter__(self) -> Self:
        self.before = self.bytes = private_bytes()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self.bytes = max(self.bytes, private_bytes())

    def _sample(self) -> None:
        while not self._ended.wait(SAMPLE_SECONDS):
            self.bytes = max(self.bytes, private_bytes())
