"""Bounds what the requests inside the router hold, apart from their sequences, and lets a shutdown wait for them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from shardline_router.errors import overloaded, shutting_down
from shardline_router.limits import MAX_HELD_BODY_BYTES, SMALL_BODY_BYTES


class Door:
    """A request is inside from its headers until its reply has been sent, however slowly its client reads."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._body_bytes = 0
        self._empty = asyncio.Event()
        self._empty.set()
        self.inside = 0
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise shutting_down()

    async def close(self) -> None:
        """Returns once the last request has left."""
        self.closed = True
        await self._empty.wait()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.check_open()
        if self.inside >= (limit := self._limit()):
            raise overloaded(f"{limit} requests are open")
        self.inside += 1
        self._empty.clear()
        try:
            yield
        finally:
            self.inside -= 1
            if not self.inside:
                self._empty.set()

    @contextlib.contextmanager
    def holding_body(self) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the body's size as it grows. A small body is never refused."""
        held = 0

        def grow(size: int) -> None:
            nonlocal held
            if size > max(held, SMALL_BODY_BYTES):
                if self._body_bytes + size - held > MAX_HELD_BODY_BYTES:
                    raise overloaded(f"it holds {MAX_HELD_BODY_BYTES} bytes of bodies that it has yet to read")
                self._body_bytes, held = self._body_bytes + size - held, size

        try:
            yield grow
        finally:
            self._body_bytes -= held
