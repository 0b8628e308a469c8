"""Runs the work on large bodies on threads, so that no body waits behind a much larger one, or another key's many."""

import asyncio
import contextvars
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Each lane's largest body but for the last, and how many threads one key may use in it. A body takes several times
# its size in memory while it is worked on.
_LARGEST_BYTES = (64 << 10, 512 << 10, 2 << 20)
_THREADS_PER_KEY = (2, 2, 1, 1)


class Lanes:
    """Has a pool of threads for each size of body. A pool has one thread more than one key may use."""

    def __init__(self) -> None:
        self._pools = [ThreadPoolExecutor(threads + 1, "body") for threads in _THREADS_PER_KEY]
        self._turns = defaultdict[str, list[asyncio.Semaphore]](lambda: list(map(asyncio.Semaphore, _THREADS_PER_KEY)))

    async def run(self, key: str, size: int, work: Callable[[], T]) -> T:
        lane = bisect_left(_LARGEST_BYTES, size)
        await (turn := self._turns[key][lane]).acquire()
        # A thread goes on if its client leaves, so the turn ends with the work and not with this call.
        done = asyncio.get_running_loop().run_in_executor(self._pools[lane], contextvars.copy_context().run, work)
        done.add_done_callback(lambda _: turn.release())
        done.add_done_callback(lambda _: done.cancelled() or done.exception())  # or asyncio logs one that nobody read
        return await asyncio.shield(done)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
