"""How much host memory this process uses, and how much more it could."""

import contextlib
import ctypes
import gc
import mmap
import threading
from pathlib import Path
from typing import Self

import psutil

SAMPLE_SECONDS = 0.01
# A container's limit, its use, and the statistics that count the file pages in that use: cgroup v2, then v1.
CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def private_bytes() -> int:
    """Resident, and backed by no file."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


def available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    for folder, limit, usage, file_pages in CGROUPS:
        with contextlib.suppress(OSError, KeyError, ValueError):  # no such cgroup, or no limit
            statistics = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            used = int(Path(folder, usage).read_text()) - sum(int(statistics[name]) for name in file_pages)
            available = min(available, int(Path(folder, limit).read_text()) - used)
    return available


def give_back() -> None:
    """Returns freed memory to the system. glibc would keep what a load's temporaries took."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Peak:
    """Samples `private_bytes` for as long as it is entered. The kernel's own high-water mark counts mapped files."""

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
