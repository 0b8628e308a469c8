"""Handles Anthropic's routes: it reads a body, submits its request, and sends the reply."""

from typing import TypeVar

from aiohttp import web
from msgspec.structs import replace

from shardline_router.frontend import INLINE_JSON_BYTES, INLINE_TEXT_BYTES, Frontend, HeldBody
from shardline_router.processing.request import Request
from shardline_router.protocols.anthropic.replies import AnthropicReply
from shardline_router.protocols.anthropic.schema import CountTokensBody, MessagesBody
from shardline_router.protocols.anthropic.translation import to_request
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.chats import count_tokens
from shardline_router.protocols.cursor import stream_of
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.validation import validate

B = TypeVar("B", bound=CountTokensBody)


class AnthropicRoutes:
    """Serves messages, and counts their tokens."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._create), web.post("/v1/messages/count_tokens", self._count_tokens)]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        with self._frontend.limiter.admit():
            self._frontend.check_room()
            reply = await self._submit(request)
            return await reply.respond(request)

    async def _submit(self, request: web.Request) -> AnthropicReply:
        """Reads the body and starts its request. It is a function of its own so that the body is freed early."""
        frontend = self._frontend
        with HeldBody(frontend.limiter) as held:
            data = await read_body(request, held, frontend.chat_bytes)
            body, asked = await frontend.run(len(data) <= INLINE_JSON_BYTES, self._translate, data, MessagesBody)
            name = frontend.resolve(body.model)
            asked = replace(asked, stream=stream_of(request, body.stream, frontend.event_ids))
            return AnthropicReply(await frontend.submit(asked, name, len(data)), body, name)

    def _translate(self, data: bytes, shape: type[B]) -> tuple[B, Request]:
        body = validate(parse_object(data), shape, self._frontend.lenient)
        self._frontend.resolve(body.model)
        return body, to_request(body)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        frontend = self._frontend
        with frontend.limiter.admit(), HeldBody(frontend.limiter) as held:
            data = await read_body(request, held, frontend.chat_bytes)
            body, asked = await frontend.run(len(data) <= INLINE_JSON_BYTES, self._translate, data, CountTokensBody)
            count = await count_tokens(frontend, asked, frontend.resolve(body.model), len(data) <= INLINE_TEXT_BYTES)
            return json_response({"input_tokens": count})
