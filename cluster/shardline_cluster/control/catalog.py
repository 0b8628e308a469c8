"""Tells the router which deployments there are, and forwards the controller's log lines to it. It imports no Ray."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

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
    """Answers the router's long poll for the catalog. It is also the controller's log handler."""

    def __init__(self, has_served: bool) -> None:
        super().__init__()
        self.revision, self.has_served = Revision(), has_served
        self._listings: dict[str, Listing] = {}
        self._seen, self._reports = 0, Revision()
        self._logs: deque[tuple[int, logging.LogRecord]] = deque(maxlen=KEPT_LOG_LINES)
        self._loop = asyncio.get_running_loop()

    async def watch(self, seen: int) -> Catalog:
        """Waits for a revision that the router has not seen."""
        self._seen = seen
        self._reports.advance()
        while self._logs and self._logs[0][0] <= seen:
            self._logs.popleft()
        await self.revision.until(lambda: self.revision.number > seen)
        logs = tuple(record for _, record in self._logs)
        return Catalog(self.revision.number, tuple(self._listings.values()), self.has_served, logs)

    def list(self, *listings: Listing) -> None:
        self._listings = {each.id: each for each in listings}
        self.revision.advance()

    async def sync(self) -> None:
        """Waits until the router has applied the present catalog."""
        wanted = self.revision.number
        await self._reports.until(lambda: self._seen >= wanted)

    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # which turns its arguments and traceback, that may not pickle, into text
        record.msg, record.args, record.exc_info = record.message, None, None
        if listing := _DEPLOYMENT.get():
            record.model = self._listings.get(listing.id, listing).settings.model_name  # it may have been renamed
        self._loop.call_soon_threadsafe(self._keep, record)

    def _keep(self, record: logging.LogRecord) -> None:
        self.revision.advance()
        self._logs.append((self.revision.number, record))
