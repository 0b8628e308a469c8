"""Sends JSON responses and server-sent events, for every protocol over HTTP."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256

import msgspec
from aiohttp import web

from shardline_core.errors import ApiError
from shardline_core.tokenizer.vocabulary import Vocabulary
from shardline_router.fleet.request_state import RequestState
from shardline_router.metrics.trace import current
from shardline_router.processing.event_ids import StreamHead
from shardline_router.processing.scores import ScoredToken
from shardline_router.protocols.cursor import END, StreamCursor
from shardline_router.protocols.pieces import json_pieces, paced
from shardline_router.protocols.validation import Json

logger = logging.getLogger("shardline_router.api.responses")  # the name that operators' log filters know

REPLICA_HEADER = "X-Shardline-Replica"
IMPOSSIBLE = -9999.0  # the logprob that stands for minus infinity, which JSON lacks
PING_SECONDS = 5.0  # the longest that a stream is silent, since clients and proxies give up on one that seems dead
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_JSON = "application/json"
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Reply(ABC):
    """Sends a running request's output over HTTP. Each protocol's subclass translates the deltas and the errors."""

    def __init__(self, state: RequestState) -> None:
        self.state = state
        self._origin = state.tokenized.head or StreamHead()
        self.created = self._origin.created

    @cached_property
    def cursor(self) -> StreamCursor:
        return StreamCursor(self.state)

    def id_of(self, part: str) -> str:
        """Returns a random id for the reply or one of its parts, which is the same if the stream is resumed."""
        return sha256(self._origin.nonce + f"{self.state.trace.key} {part}".encode()).hexdigest()[:32]

    @abstractmethod
    def events(self) -> AsyncIterator[bytes]:
        """Yields the reply as server-sent events."""

    @staticmethod
    @abstractmethod
    def error_json(error: ApiError) -> Json:
        """Returns an error in the protocol's shape."""

    def ping(self) -> bytes:
        """Returns what keeps a silent stream alive. Readers of server-sent events skip a comment.

        Many releases of OpenAI's Python client take a blank line after any id for an event, and fail to decode it.
        """
        return b": ping\n" if self.cursor.has_named else b": ping\n\n"

    def failure(self, error: ApiError) -> bytes:
        """Returns the end of a stream that fails after it has begun."""
        return event(self.error_json(error))

    async def send(self, request: web.Request, response: web.Response) -> web.Response:
        """Sends a whole response from within the handler, so that the request counts as open until it is read."""
        response.headers[REPLICA_HEADER] = self.state.replica
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
        return response

    async def send_json(self, request: web.Request, value: object) -> web.StreamResponse:
        return await send_json(request, value, {REPLICA_HEADER: self.state.replica})

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Sends the events. The headers wait for the first event or ping, so an early failure has its own status."""
        stream, ending = _EventStream(request, self), b""
        pings = asyncio.create_task(stream.keep_alive())
        try:
            async for data in self.events():
                await stream.write(data)
            await stream.write(b"")  # the headers, if it was resumed after its last event
        except ConnectionError:
            return stream.response
        except Exception as error:
            if not stream.response.prepared:
                raise
            ending = self.failure(as_api_error(error))
        finally:
            pings.cancel()
        with suppress(ConnectionError):
            await stream.response.write_eof(ending)
        return stream.response


class _EventStream:
    """Writes a reply's events, and its pings in the silences between them."""

    def __init__(self, request: web.Request, reply: Reply) -> None:
        self.response = web.StreamResponse(headers=_EVENT_HEADERS)
        self._request, self._reply = request, reply
        self._written = time.monotonic()
        self._turn = asyncio.Lock()
        self._within_event = False

    async def write(self, data: bytes, is_ping: bool = False) -> None:
        async with self._turn:
            self._written = time.monotonic()
            if is_ping and (self._within_event or not data):
                return
            self._within_event = not (is_ping or data.endswith(END))
            if not self.response.prepared:
                self.response.headers[REPLICA_HEADER] = self._reply.state.replica
                await self.response.prepare(self._request)
            await self.response.write(data)

    async def keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                if (left := self._written + PING_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await self.write(self._reply.ping(), is_ping=True)


async def send_json(request: web.Request, value: object, headers: Mapping[str, str]) -> web.StreamResponse:
    """Sends a value that may hold LazyArrays. A large one is written as it is made, with no Content-Length."""
    writes, headers = paced(json_pieces(value)), {"Content-Type": _JSON, **headers}
    first, second = await anext(writes), await anext(writes, None)
    response = web.StreamResponse(headers=headers) if second else web.Response(body=first, headers=headers)
    with suppress(ConnectionError):
        await response.prepare(request)
        if second:
            await response.write(first + second)
            async for data in writes:
                await response.write(data)
        await response.write_eof()
    return response


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, headers=headers, content_type=_JSON)


def event(value: object) -> bytes:
    """Encodes a value as one server-sent event."""
    return b"".join(event_pieces(value))


def event_pieces(value: object, ending: bytes = END) -> Iterator[bytes]:
    yield b"data: "
    for data in json_pieces(value):
        if not data.isascii():
            # Valid in JSON, but clients that split a stream with str.splitlines would take them for ends of lines.
            data = data.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028")
            data = data.replace(b"\xe2\x80\xa9", rb"\u2029")
        yield data
    yield ending


def token_logprobs(
    scored: list[ScoredToken], vocabulary: Vocabulary, label: Callable[[int], str] | None = None, top: int | None = None
) -> list[Json]:
    """Writes logprobs as OpenAI's chats and responses have them, with at most `top` other tokens beside each."""
    name = label or vocabulary.label

    def entry(token: int, logprob: float) -> Json:
        return {"token": name(token), "logprob": finite(logprob), "bytes": list(vocabulary.bytes_of(token))}

    return [
        entry(each.token, each.logprobs.chosen) | {"top_logprobs": [entry(*pair) for pair in each.logprobs.top[:top]]}
        for each in scored
        if each.logprobs
    ]


def finite(logprob: float) -> float:
    return logprob if logprob > float("-inf") else IMPOSSIBLE


def openai_error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def as_api_error(error: Exception) -> ApiError:
    """Records an error as the current request's outcome. An unexpected one is logged, and hidden from the client."""
    if not isinstance(error, ApiError):
        logger.error("A request failed unexpectedly", exc_info=error)
        error = ApiError(500, "internal_error", "The router failed unexpectedly. Its log has the cause.")
    if trace := current.get():
        trace.status, trace.code = error.status, error.code
    error.__traceback__ = error.__context__ = None  # its frames hold the body, in a cycle that is slow to collect
    return error
