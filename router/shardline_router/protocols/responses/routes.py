"""Handles the routes of the Responses API: it generates, counts tokens, and shows and deletes what is stored."""

import re
from functools import partial

import msgspec
from aiohttp import web
from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_core.settings import ServeSettings
from shardline_router.frontend import INLINE_JSON_BYTES, INLINE_TEXT_BYTES, Frontend, HeldBody
from shardline_router.limits import MAX_CHARACTERS_PER_TOKEN, SMALL_BODY_BYTES
from shardline_router.metrics.trace import current_key
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.chats import count_tokens
from shardline_router.protocols.cursor import stream_of
from shardline_router.protocols.database import state_dir
from shardline_router.protocols.forwarding import CoordinatorPort
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.responses.remote_store import STORE_PATH, RemoteResponseStore, answer_call
from shardline_router.protocols.responses.replies import ResponsesReply, listed_item
from shardline_router.protocols.responses.schema import Item, ResponsesBody
from shardline_router.protocols.responses.store import ResponseStore
from shardline_router.protocols.responses.translation import to_request
from shardline_router.protocols.validation import Json, unsupported, validate

_PAGE, MAX_PAGE = 20, 100


class ResponsesRoutes:
    """Serves /v1/responses."""

    def __init__(self, frontend: Frontend, settings: ServeSettings, coordinator: CoordinatorPort | None = None) -> None:
        self._frontend = frontend
        self._local = ResponseStore(state_dir(settings))
        self._store = RemoteResponseStore(coordinator) if coordinator else self._local

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/responses", self._create),
            web.get("/v1/responses", self._refuse_websocket),
            web.post("/v1/responses/input_tokens", self._count_tokens),
            web.get("/v1/responses/{id}", self._get),
            web.delete("/v1/responses/{id}", self._delete),
            web.get("/v1/responses/{id}/input_items", self._list_inputs),
        ]

    def store_route(self) -> web.RouteDef:
        """Gives the route by which routers on other nodes use this one's store. It is for a private port."""
        return web.post(STORE_PATH, partial(answer_call, self._local))

    def close(self) -> None:
        self._local.close()

    async def answer(self, data: bytes, held: HeldBody) -> Json:
        """Runs a body that came by another way than its route, and returns the whole reply."""
        reply = await self._submit(data, held)
        with reply.state:
            return await reply.whole()

    async def _create(self, request: web.Request) -> web.StreamResponse:
        with self._frontend.limiter.admit(), HeldBody(self._frontend.limiter) as held:
            self._frontend.check_room()
            reply = await self._submit(await read_body(request, held, self._frontend.chat_bytes), held, request)
            return await reply.respond(request)

    async def _submit(self, data: bytes, held: HeldBody, request: web.Request | None = None) -> ResponsesReply:
        """Starts a body's request. It is a function of its own so that the body is freed early."""
        frontend = self._frontend
        body, items, size = await self._read(data, held)
        asked, callees = await frontend.run(size <= INLINE_JSON_BYTES, to_request, body, items, frontend.lenient)
        name = frontend.resolve(body.model)
        stream = None if request is None else stream_of(request, body.stream, frontend.event_ids)
        state = await frontend.submit(replace(asked, stream=stream), name, size)
        # The reply keeps the items, to store them. What the prompt's limits do not cover stays on the budget.
        held.release(len(state.tokenized.prompts[0].tokens) * MAX_CHARACTERS_PER_TOKEN)
        return ResponsesReply(state, body, name, callees, self._store, self._owner(), items)

    async def _read(self, data: bytes, held: HeldBody) -> tuple[ResponsesBody, list[Item], int]:
        """Returns the body, the whole conversation's items, and the size of both in bytes."""
        limit = self._frontend.chat_bytes
        body = await self._frontend.run(len(data) <= INLINE_JSON_BYTES, self._validate, data)
        items, recalled = await self._store.recall(self._owner(), body.previous_response_id, body.items, limit)
        held.grow(size := len(data) + recalled)
        return body, items, size

    def _validate(self, data: bytes) -> ResponsesBody:
        body = validate(parse_object(data), ResponsesBody, self._frontend.lenient)
        self._frontend.resolve(body.model)
        if (size := len(msgspec.json.encode(body.metadata))) > SMALL_BODY_BYTES:  # every ping repeats it
            raise invalid("metadata", f"metadata has {size} bytes; the limit is {SMALL_BODY_BYTES}.")
        return body

    async def _count_tokens(self, request: web.Request) -> web.Response:
        frontend = self._frontend
        with frontend.limiter.admit(), HeldBody(frontend.limiter) as held:
            body, items, size = await self._read(await read_body(request, held, frontend.chat_bytes), held)
            asked, _ = await frontend.run(size <= INLINE_JSON_BYTES, to_request, body, items, frontend.lenient)
            count = await count_tokens(frontend, asked, frontend.resolve(body.model), size <= INLINE_TEXT_BYTES)
            return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _refuse_websocket(self, request: web.Request) -> web.Response:
        """Answers a WebSocket's handshake with 426, the one status on which Codex turns to HTTP without retrying."""
        if request.headers.get("Upgrade", "").lower() != "websocket":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        raise ApiError(
            426, "websocket_not_supported", "There is no WebSocket here. POST the request with stream: true."
        )

    async def _get(self, request: web.Request) -> web.Response:
        if request.query.get("stream", "false").lower() != "false":
            raise unsupported("stream", "A stored response cannot be streamed again. Leave out stream.")
        with self._frontend.limiter.admit():
            data = await self._store.get(self._owner(), request.match_info["id"])
        return web.Response(body=data, content_type="application/json")

    async def _delete(self, request: web.Request) -> web.Response:
        with self._frontend.limiter.admit():
            await self._store.delete(self._owner(), response_id := request.match_info["id"])
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _list_inputs(self, request: web.Request) -> web.Response:
        query = request.query
        limit, order, after = query.get("limit", str(_PAGE)), query.get("order", "desc"), query.get("after")
        if not re.fullmatch("[0-9]{1,3}", limit) or not 1 <= int(limit) <= MAX_PAGE:
            raise invalid("limit", f"limit must be from 1 to {MAX_PAGE}; got {quote(limit)}.")
        if order not in ("asc", "desc"):
            raise invalid("order", f"order must be asc or desc; got {quote(order)}.")
        with self._frontend.limiter.admit():
            items = (await self._store.inputs(self._owner(), request.match_info["id"]))[:: 1 if order == "asc" else -1]
        if after:
            if (start := {item.id: i + 1 for i, item in enumerate(items)}.get(after)) is None:
                raise invalid(
                    "after", f"after must be the id of one of the response's input items; got {quote(after)}."
                )
            items = items[start:]
        page = list(map(listed_item, items[: int(limit)]))
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        return json_response({"object": "list", "data": page, **ends, "has_more": len(items) > len(page)})

    def _owner(self) -> str:
        return self._frontend.keyring.owner(current_key())
