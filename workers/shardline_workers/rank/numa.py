"""Keeps a CPU rank's threads on one NUMA node. Linux puts a page on the node that first writes it, so memory follows.

The ranks on a machine may belong to different replicas and servers, so nothing assigns them their nodes. Instead a rank
claims a core for each of its threads with a lock on that core's folder in sysfs, which ends with its process.
"""

import contextlib
import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

NODES = Path("/sys/devices/system/node")
TURN_SECONDS = 1.0  # how long a rank waits for another to choose, before it goes without a node


class NumaNode(NamedTuple):
    """Describes a node as one rank finds it."""

    name: str
    cores: frozenset[int]  # those that the process may run on
    unclaimed: int  # how many of them no other rank has claimed
    total_bytes: int
    free_bytes: int


def choose_node(nodes: Sequence[NumaNode], threads: int, weight_bytes: int, own: str | None) -> NumaNode | None:
    """Picks a node that holds the whole rank: its `own`, or else the least claimed. With None, it may run anywhere.

    Free memory breaks ties, because it shows the ranks in other containers too, whose claims may be out of sight.
    """
    if sum(bool(node.cores) for node in nodes) < 2:
        return None
    roomy = [node for node in nodes if node.unclaimed >= threads and node.total_bytes > weight_bytes]
    return max(roomy, key=lambda node: (node.name == own, node.unclaimed, node.free_bytes), default=None)


class NumaBinding:
    """Binds this process to a node, for as long as its threads fit there. Any thread may call it."""

    def __init__(self, root: Path = NODES) -> None:
        self.node: NumaNode | None = None
        self._root, self._allowed = root, frozenset(os.sched_getaffinity(0))
        self._folders = sorted(root.glob("node[0-9]*"))
        self._claims: list[int] = []  # a locked descriptor for each core
        self._lock = threading.Lock()

    def bind(self, threads: int, weight_bytes: int) -> None:
        """Chooses a node before weights are loaded. A rank that has one keeps it if it can."""
        if len(self._folders) > 1:
            self._place(threads, weight_bytes, may_move=True)

    def resize(self, threads: int) -> None:
        """Claims more or fewer cores. The weights stay where they are, so the rank takes no other node."""
        if self.node:
            self._place(threads, 0, may_move=False)

    def _place(self, threads: int, weight_bytes: int, may_move: bool) -> None:
        with self._lock:
            own = self.node.name if self.node else None
            try:
                with self._turn():
                    self._keep_claims(0)
                    nodes = [self._read(folder) for folder in self._folders]
                    self.node = choose_node(nodes, threads, weight_bytes, own)
                    if not may_move and self.node and self.node.name != own:
                        self.node = None
                    if self.node:
                        self._claim(self.node.name, self.node.cores)
                        self._keep_claims(threads)
            except OSError:  # a sandbox may hide sysfs, or refuse locks on it
                self.node = None
                self._keep_claims(0)
            if (self.node and self.node.name) != own:
                _set_affinity(self.node.cores if self.node else self._allowed)
                logger.info("This rank runs on %s.", f"NUMA {self.node.name}" if self.node else "any NUMA node")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Lets one rank choose at a time. It polls, so that a stopped process cannot hold up a load."""
        deadline = time.monotonic() + TURN_SECONDS
        while (descriptor := _try_lock(self._root)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.005)
        try:
            yield
        finally:
            os.close(descriptor)

    def _read(self, folder: Path) -> NumaNode:
        cores = self._allowed & {int(each.name.removeprefix("cpu")) for each in folder.glob("cpu[0-9]*")}
        kilobytes = dict(re.findall(r"(Mem\w+): +(\d+) kB", (folder / "meminfo").read_text()))
        total, free = (int(kilobytes.get(key, 0)) << 10 for key in ("MemTotal", "MemFree"))
        unclaimed = self._claim(folder.name, cores)
        self._keep_claims(0)
        return NumaNode(folder.name, cores, unclaimed, total, free)

    def _claim(self, node: str, cores: frozenset[int]) -> int:
        """Claims all of these cores that it can, and counts them."""
        for core in sorted(cores):
            if (descriptor := _try_lock(self._root / node / f"cpu{core}")) is not None:
                self._claims.append(descriptor)
        return len(self._claims)

    def _keep_claims(self, count: int) -> None:
        while len(self._claims) > count:
            os.close(self._claims.pop())


def _try_lock(folder: Path) -> int | None:
    """Returns a descriptor that holds the folder's lock until it is closed, or None if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if not isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def _set_affinity(cores: frozenset[int]) -> None:
    """Moves every thread of the process. Those that start later inherit it."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it may have ended
            os.sched_setaffinity(int(thread.name), cores)
