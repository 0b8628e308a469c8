"""Sends a generation to its client, as one JSON object or as server-sent events."""

import secrets
import time
from contextlib import suppress

import msgspec
from aiohttp import web

from shardline_router.api.formats import Envelope, Format, usage_json
from shardline_router.api.responses import as_api_error, error_json, json_response
from shardline_router.generation import Generation
from shardline_router.transcript import Delta

REPLICA_HEADER = "X-Shardline-Replica"
_DONE = b"data: [DONE]\n\n"


class Reply:
    def __init__(self, generation: Generation, form: Format, model: str) -> None:
        self._generation = generation
        self._form = form
        self._envelope = Envelope(
            id=form.id_prefix + secrets.token_hex(16),
            object=form.whole_object,
            created=int(time.time()),
            model=model,
            system_fingerprint=generation.request.model.version,
            choices=[],
        )

    async def whole(self, request: web.Request) -> web.Response:
        self._envelope.choices = [self._form.whole(choice) for choice in await self._generation.whole_choices()]
        self._envelope.usage = usage_json(self._generation.usage())
        response = json_response(self._envelope, headers={REPLICA_HEADER: self._generation.replica})
        with suppress(ConnectionError):  # sent here, so that the request counts as open until it has been read
            await response.prepare(request)
            await response.write_eof()
        return response

    async def stream(self, request: web.Request, include_usage: bool) -> web.StreamResponse:
        self._envelope.object = self._form.chunk_object
        if include_usage:
            self._envelope.usage = None
        batches = self._generation.batches()
        # The headers wait for the first delta, so that a failure until then still has a status of its own.
        first = self._events(await anext(batches))
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream; charset=utf-8",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
                REPLICA_HEADER: self._generation.replica,
            }
        )
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                await response.write(first)
                async for batch in batches:
                    await response.write(self._events(batch))
                ending = self._usage_event() + _DONE if include_usage else _DONE
            except ConnectionError:
                raise
            except Exception as error:
                ending = _event(error_json(as_api_error(error)))
            await response.write_eof(ending)
        return response

    def _events(self, deltas: list[Delta]) -> bytes:
        events = []
        for delta in deltas:
            for chunk in self._form.chunks(delta):
                self._envelope.choices = [chunk]
                events.append(_event(self._envelope))
        return b"".join(events)

    def _usage_event(self) -> bytes:
        self._envelope.choices = []
        self._envelope.usage = usage_json(self._generation.usage())
        return _event(self._envelope)


def _event(value: object) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():
        # Valid in JSON, but clients that split a stream with str.splitlines would take them for ends of lines.
        data = data.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028")
        data = data.replace(b"\xe2\x80\xa9", rb"\u2029")
    return b"data: %b\n\n" % data
