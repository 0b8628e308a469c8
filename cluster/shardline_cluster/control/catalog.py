"""Tells the routers which deployments there are, and forwards the controller's log to one. It imports no Ray."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

from shardline_cluster.control.followers import Follower, Followers
from shardline_cluster.control.publisher import Catalog, Listing
from shardline_cluster.revision import Revision

KEPT_LOG_LINES = 1000  # while no router takes them

_DEPLOYMENT: ContextVar[Listing | None] = ContextVar("deployment", default=None)


@contextlib.contextmanager
def logging_about(listing: Listing) -> Iterator[None]:
    """Names the deployment in the block's log lines, and in those of the tasks and threads that it starts."""
    token = _DEPLOYMENT.set(listing)
    try:
        yield
    finally:
        _DEPLOYMENT.reset(token)


class CatalogPublisher(logging.Handler):
    """Answers the routers' long polls for the catalog. It is also the controller's log handler."""

    def __init__(self, has_served: bool) -> None:
        super().__init__()
        self.revision, self.has_served = Revision(), has_served
        self._listings: dict[str, Listing] = {}
        self._routers = Followers[None]()
        self._logs: deque[tuple[int, logging.LogRecord]] = deque(maxlen=KEPT_LOG_LINES)
        self._loop = asyncio.get_running_loop()

    async def watch(self, seen: int, router: Follower) -> Catalog:
        """Waits for a revision that a router has not seen. Only number 0 gets the log."""
        self._routers.note(router, seen, None)
        while not router.number and self._logs and self._logs[0][0] <= seen:
            self._logs.popleft()
        await self.revision.until(lambda: self.revision.number > seen)
        logs = () if router.number else tuple(record for _, record in self._logs)
        return Catalog(self.revision.number, tuple(self._listings.values()), self.has_served, logs)

    def list(self, *listings: Listing) -> None:
        self._listings = {each.id: each for each in listings}
        self.revision.advance()

    async def sync(self) -> None:
        """Waits until every router has applied the present catalog."""
        await self._routers.until_seen(self.revision.number)

    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # which turns its arguments and traceback, that may not pickle, into text
        record.msg, record.args, record.exc_info = record.message, None, None
        if listing := _DEPLOYMENT.get():
            record.model = self._listings.get(listing.id, listing).settings.model_name  # it may have been renamed
        self._loop.call_soon_threadsafe(self._keep, record)

    def _keep(self, record: logging.LogRecord) -> None:
        self.revision.advance()
        self._logs.append((self.revision.number, record))
