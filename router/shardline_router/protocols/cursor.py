"""Gives each event of a stream its id, and leaves out the events that a client which resumes already has."""

import math
from collections.abc import AsyncIterator

from aiohttp import web

from shardline_core.errors import invalid
from shardline_router.fleet.request_state import RequestState
from shardline_router.processing.event_ids import HEADER, EventId, Position, Stream, bad_id
from shardline_router.processing.output import Delta
from shardline_router.processing.resumption import TOKENS_FIELD, ResumedRequest, diverged

END = b"\n\n"  # of an event


def last_event_id(request: web.Request) -> str:
    return request.headers.get(HEADER, "").strip()


def stream_of(request: web.Request, streams: bool, with_ids: bool, tokens: tuple[list[int], ...] = ()) -> Stream | None:
    """Reads where a request wants its stream to begin. It gives None if the reply is to have no ids."""
    if not (last := last_event_id(request)):
        if tokens:
            raise invalid(TOKENS_FIELD, f"{TOKENS_FIELD} needs the header {HEADER}, with the id of their last event.")
        return Stream(request.path) if streams and with_ids else None
    if not streams:
        raise bad_id(f"{HEADER} resumes a stream, and the request does not ask for one. Set stream to true.")
    return Stream(request.path, EventId.parse(last), tokens)


class StreamCursor:
    """Follows a reply as it is written. A reply calls `read` with each delta, and then `next_event` for each event.

    A resumed reply is written from its start in the same way, so that it ends in the same state, and the cursor says
    which events to drop.
    """

    def __init__(self, state: RequestState) -> None:
        tokenized = state.tokenized
        self._state, self._position = state, Position(len(state.outputs))
        self._head = tokenized.head.encode() if tokenized.head else b""
        self._after = after = tokenized.after if isinstance(tokenized, ResumedRequest) else None
        self.sent = after.sent if after else 0  # events, with those of earlier connections
        self._choice = self._part = 0
        self._place = b"%b.%x" % (after.place, after.check) if after else b""  # how the latest id ended
        self._seen: float = 0  # how many of the latest delta's events the client has
        self._last_seen: Delta | None = None  # the delta of the event that it resumes after, once that is known
        if after:
            self._seen = math.inf if any(after.marks) else after.part

    @property
    def has_named(self) -> bool:
        """Says whether the client has been sent an id."""
        return bool(self._place)

    def batches(self) -> AsyncIterator[list[Delta]]:
        return self._catch_up(self._after) if self._after else self._state.batches()

    def read(self, delta: Delta) -> None:
        if not self._head:
            return
        self._position.advance(delta.index, delta.tokens, delta.finish is not None)
        self._choice, self._part = delta.index, 0
        if self._after and delta is self._last_seen:
            self._seen = self._after.part
        elif self._seen != math.inf:
            self._seen = 0

    def next_event(self) -> bytes | None:
        """Returns the bytes that end the next event, with its id, or None if the client has that event."""
        self._part += 1
        if self._part <= self._seen:
            return None
        if self._head:
            self._place = self._position.encode(self._choice, self._part)
        return self.extra_event()

    def extra_event(self) -> bytes:
        """Returns the end of a ping or an error, which a resumed stream does not repeat."""
        self.sent += 1
        return b"\nid: %b.%d.%b\n\n" % (self._head, self.sent, self._place) if self._place else END

    async def _catch_up(self, after: EventId) -> AsyncIterator[list[Delta]]:
        """Yields the deltas that the client has before any others, and raises ApiError unless they are the same."""
        position, batches = Position(len(after.marks)), self._state.batches()
        ahead: list[Delta] = []
        while position.marks != after.marks:
            seen = []
            for delta in await anext(batches):
                index, finished = delta.index, delta.finish is not None
                if position.marks[index] == after.marks[index]:
                    ahead.append(delta)
                    continue
                position.advance(index, delta.tokens, finished)
                if position.marks[index] != after.marks[index]:
                    if finished or position.marks[index] > after.marks[index]:
                        raise diverged()
                elif index == after.choice:
                    ahead.insert(0, delta)
                    self._last_seen = delta
                    continue
                seen.append(delta)
            yield seen
        if not position.reached(after) or (any(after.marks) and not self._last_seen):
            raise diverged()
        if ahead:
            yield ahead
        async for batch in batches:
            yield batch
