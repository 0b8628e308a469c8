"""Tracks which revision each of a server's routers has applied. It imports no Ray."""

import asyncio
import contextlib
from typing import Generic, TypeVar

from msgspec import Struct

from shardline_cluster.revision import Revision

T = TypeVar("T")

# A dead or hung router is replaced well within this time. One that is not must not hold up the operations for ever.
ABSENT_SECONDS = 30.0


class Follower(Struct, frozen=True):
    """Names a router in its calls. A lone router is number 0, and so is the coordinator of several."""

    number: int = 0
    count: int = 1  # of all the followers, so that a restarted controller knows whom to wait for


LONE = Follower()


class Followers(Generic[T]):
    """Keeps each router's latest report. A replacement has the number of the router that it replaces."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, T]] = {}  # by number, the revision that it has applied, and its report
        self._count = 1
        self._absent: set[int] = set()  # those that are not waited for until they report again
        self._changes = Revision()

    def note(self, follower: Follower, seen: int, report: T) -> None:
        self._latest[follower.number], self._count = (seen, report), follower.count
        self._absent.discard(follower.number)
        self._changes.advance()

    async def until_seen(self, revision: int) -> list[T]:
        """Waits until every router has applied that revision, and returns their reports. It needs at least one."""

        def reports() -> dict[int, T]:
            latest = self._latest.items()
            return {number: each for number, (seen, each) in latest if seen >= revision and number < self._count}

        def late() -> set[int]:
            return set(range(self._count)) - self._absent - reports().keys()

        await self._changes.until(reports)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ABSENT_SECONDS):
                await self._changes.until(lambda: not late())
        self._absent |= late()
        await self._changes.until(reports)  # those that had reported may have been replaced meanwhile
        return list(reports().values())
