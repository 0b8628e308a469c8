"""Defines a counter of changes that coroutines can wait on, and the progress reports that advance it."""

import asyncio
import time
from collections.abc import Callable, Hashable

from shardline_core.admin.record import Progress


class Revision:
    """Counts changes, so that a coroutine can check a condition again after each."""

    def __init__(self) -> None:
        self.number = time.time_ns()  # so that a restarted process, on any host, counts on from above the dead one
        self._advanced = asyncio.Event()

    def advance(self) -> None:
        self.number += 1
        self._advanced.set()
        self._advanced = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._advanced.wait()


class ProgressTracker:
    """Holds the progress of an operation, or of a replica that is starting."""

    def __init__(self, revision: Revision) -> None:
        self.current: Progress | None = None
        self._revision = revision
        self._parts: dict[Hashable, Progress] = {}

    def set(self, progress: Progress | None) -> None:
        self.current, self._parts = progress, {}
        self._revision.advance()

    def set_part(self, part: Hashable, progress: Progress) -> None:
        """Records one rank's progress, and sums it with the others' since the last `set`."""
        self._parts[part] = progress
        self.current = Progress.of_all(list(self._parts.values()))
        self._revision.advance()
