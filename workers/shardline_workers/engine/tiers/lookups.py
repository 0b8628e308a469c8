"""Asks the store for a new sequence's blocks, which another replica may have written since its last listing."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from shardline_core.window import Window, window_key
from shardline_workers.kv_cache.state_pool import CHECKPOINT_BLOCKS

if TYPE_CHECKING:
    from shardline_core.kv_store.store import KvStore

LEAST_SECONDS, MOST_SECONDS = 0.25, 1.5  # that a sequence waits for the answer, if its prefill would take as long
QUICK_SECONDS = 0.002  # that a step waits for it, which is enough for a folder
WORTH = 0.1  # the share of a prefill's time that asking a remote store may usually take


class Lookups:
    """Brings the store's index up to date for some prefixes, so that the scheduler can then decide with no I/O."""

    def __init__(self, store: "KvStore", space: str, window: Window | None, ended: threading.Event) -> None:
        self._store, self._space, self._window, self._ended = store, space, window, ended
        self._threads = ThreadPoolExecutor(store.parallel, "kv-lookup")
        self._open: dict[bytes, tuple[Future[None], float]] = {}  # with a deadline, by the prefix's last hash
        self._newest: Future[None] | None = None
        self._latency = 0.0

    def start(self, hashes: Sequence[bytes], first: int, prefill_seconds: float, failed_over: bool) -> None:
        """Looks for the blocks from `first` on, unless that takes long and the listing is likely to be right."""
        store = self._store
        is_costly = store.parallel > 1 and self._latency > WORTH * prefill_seconds and store.wait_listed(0)
        if store.available and hashes[-1] not in self._open and (failed_over or not is_costly):
            deadline = time.monotonic() + min(max(prefill_seconds, LEAST_SECONDS), MOST_SECONDS)
            self._newest = self._threads.submit(self._find, hashes, first, deadline)
            self._newest.add_done_callback(lambda _: self._ended.set())
            self._open[hashes[-1]] = self._newest, deadline

    def is_open(self, last_hash: bytes) -> bool:
        return last_hash in self._open

    def collect(self, now: float) -> None:
        """Forgets those that have ended or are late."""
        if self._newest and self._store.parallel == 1:
            wait([self._newest], QUICK_SECONDS)
        self._newest = None
        self._open = {key: each for key, each in self._open.items() if not each[0].done() and now < each[1]}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _find(self, hashes: Sequence[bytes], first: int, deadline: float) -> None:
        store, space = self._store, self._space
        while first < len(hashes) and store.holds(space, hashes[first]):
            first += 1
        if first == len(hashes) or (began := time.monotonic()) > deadline:
            return
        [found] = store.find(space, hashes[first : first + 1], MOST_SECONDS)  # most prompts go no further
        self._latency = (self._latency + time.monotonic() - began) / 2
        if found:
            end = first + [*store.find(space, hashes[first:]), False].index(False)
            reach = max(self._window.blocks, CHECKPOINT_BLOCKS) if self._window else 0
            store.find(space, [window_key(each) for each in hashes[max(end - reach, 0) : end]])
