"""Bounds the HTTP connections that carry no request. aiohttp would keep any number of them for an hour."""

import asyncio
import resource
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from shardline_router import limits

_LARGE_HEADERS_SECONDS = 1


class IdleConnections:
    """Closes the connection that has been idle longest when there are too many."""

    def __init__(self) -> None:
        self._unused: dict[Connection, None] = {}
        self._used: dict[Connection, None] = {}
        self._limit = min(limits.MAX_IDLE_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def add(self, connection: "Connection", used: bool) -> None:
        (self._used if used else self._unused)[connection] = None
        if len(self._unused) + len(self._used) > self._limit:
            # It is of the more numerous kind, so that a flood of silent ones spares those that clients reuse.
            oldest = next(iter(self._unused if len(self._unused) >= len(self._used) else self._used))
            self.discard(oldest)
            oldest.force_close()

    def discard(self, connection: "Connection") -> None:
        self._unused.pop(connection, None)
        self._used.pop(connection, None)


class Connection(web.RequestHandler):
    """Gives a request's headers a deadline: from the connection's start, or from their first byte if it is reused."""

    def __init__(self, server: web.Server, idle: IdleConnections, **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self._idle = idle
        self._open_requests = 0
        self._header_bytes = 0
        self._last_body: StreamReader | None = None  # the rest of a refused request's may still be coming
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._close_after(limits.HEADER_SECONDS)
        self._idle.add(self, used=False)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._close_after(None)
        self._idle.discard(self)
        self._last_body = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if data and not self._open_requests and (self._last_body is None or self._last_body.is_eof()):
            before, self._header_bytes = self._header_bytes, self._header_bytes + len(data)
            if before <= limits.LARGE_HEADER_BYTES < self._header_bytes:  # unless it is a body, whose request will open
                self._close_after(_LARGE_HEADERS_SECONDS)
            elif self._deadline is None:
                self._close_after(limits.HEADER_SECONDS)
        super().data_received(data)

    def open_request(self, request: web.Request) -> None:
        """Counts a request as open until the task that calls this, which also sends the reply, has ended."""
        self._open_requests += 1
        self._header_bytes, self._last_body = 0, request.content
        self._close_after(None)
        self._idle.discard(self)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(self._end_request)

    def _end_request(self, _: object) -> None:
        self._open_requests -= 1
        if not self._open_requests and self.transport:
            self._idle.add(self, used=True)

    def _close_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.force_close)


@web.middleware
async def note_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Tells a connection that its headers have come. It must be the outermost middleware."""
    assert isinstance(request.protocol, Connection)
    request.protocol.open_request(request)
    return await handler(request)
