"""Implements either end of the TCP link between a router and its coordinator."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from itertools import count

from shardline_core import wire
from shardline_router.peers.messages import Answer, Ask, Message, News
from shardline_router.tallies import Change, Sums

NEWS_SECONDS = 0.004  # the least time between two messages of news, unless something is urgent or asked


class Channel:
    """Sends without ever waiting. Changes are summed for a moment, and go ahead of any other message."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._loop = reader, writer, asyncio.get_running_loop()
        wire.keep_alive(writer.get_extra_info("socket"))
        self._held, self._spent = Sums(), Sums()
        self._flushing: asyncio.Handle | None = None
        self._flushed, self._urgent = 0.0, False
        self._ids = count()
        self._asked: dict[int, asyncio.Future[Answer | None]] = {}
        self._late = False  # the other end has let a question time out, and has said nothing since

    def tell(self, held: Iterable[Change] = (), spent: Iterable[Change] = (), urgent: bool = False) -> None:
        self._held.add(held)
        self._spent.add(spent)
        if urgent and not self._urgent:
            if self._flushing:
                self._flushing.cancel()
            self._urgent, self._flushing = True, self._loop.call_soon(self._flush)
        elif not self._flushing:
            seconds = max(0, self._flushed + NEWS_SECONDS - self._loop.time())
            self._flushing = self._loop.call_later(seconds, self._flush)

    def send(self, message: Message) -> None:
        self._flush()
        self._write(message)

    async def ask(self, totals: bool, seconds: float) -> Answer | None:
        """Returns the answer, or None if there is none in time. An end that has hung is waited for only once."""
        if self._writer.is_closing():
            return None
        self.send(Ask(number := next(self._ids), totals))
        if self._late:
            return None
        self._asked[number] = self._loop.create_future()
        try:
            async with asyncio.timeout(seconds):
                return await self._asked[number]
        except TimeoutError:
            self._late = True
            return None
        finally:
            del self._asked[number]

    async def messages(self) -> AsyncIterator[Message]:
        """Yields what arrives until the link ends. Whoever awaits an answer runs before the next message is read."""
        decoder = wire.Decoder[Message](Message)
        with contextlib.suppress(OSError):
            while data := await self._reader.read(1 << 18):
                self._late = False
                for message in decoder.feed(data):
                    yield message
                    if isinstance(message, Answer) and (asked := self._asked.get(message.id)) and not asked.done():
                        asked.set_result(message)
                        await asyncio.sleep(0)

    def close(self) -> None:
        self._writer.close()
        for asked in self._asked.values():
            if not asked.done():
                asked.set_result(None)

    def _flush(self) -> None:
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        if self._held or self._spent:
            self._write(News(list(self._held.items()), list(self._spent.items()), self._urgent))
            self._held, self._spent, self._flushed = Sums(), Sums(), self._loop.time()
        self._urgent = False

    def _write(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))
