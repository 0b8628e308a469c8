"""Answers a batch's lines from a frontend in this process, through each protocol's own translators."""

import msgspec

from shardline_router.api_keys.account import RateLimited
from shardline_router.frontend import INLINE_JSON_BYTES, Frontend, HeldBody
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.metrics.trace import Trace, current
from shardline_router.processing.request import Request
from shardline_router.protocols.batches.lines import CHAT, COMPLETIONS, RESPONSES, Answer
from shardline_router.protocols.body import parse_object, too_large
from shardline_router.protocols.openai.replies import ChatReply, CompletionReply
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody
from shardline_router.protocols.openai.translation import to_request
from shardline_router.protocols.pieces import json_pieces, paced
from shardline_router.protocols.pooling.routes import PoolingRoutes
from shardline_router.protocols.replies import as_api_error, openai_error
from shardline_router.protocols.responses.routes import ResponsesRoutes
from shardline_router.protocols.validation import validate


class FrontendBackend:
    """Sends lines as one key's background requests, which its limits count like any others."""

    def __init__(self, frontend: Frontend, responses: ResponsesRoutes, key: str = "", concurrency: int = 0) -> None:
        self._frontend, self._responses, self._pooling = frontend, responses, PoolingRoutes(frontend)
        self._key, self._concurrency = key, concurrency
        self._model: str | None = None  # that of the latest line

    @property
    def concurrency(self) -> int:
        """Gives enough for every place to have a successor queued, within the limits of the queues and of the key."""
        if self._concurrency:
            return self._concurrency
        key = self._frontend.keyring.accounts[self._key].key
        fleets = [each.fleet for each in self._frontend.deployments.all if self._model in (None, each.name)]
        wanted = (min(2 * each.state.max_running * max(1, len(each.state.replicas)), each.capacity) for each in fleets)
        return min(filter(None, [max(wanted, default=1), key.max_open_requests, key.max_sequences]))

    async def send(self, url: str, body: bytes) -> Answer:
        """Answers one body. It sets the current task's trace, so each line needs a task of its own."""
        current.set(trace := Trace.begin(url))
        trace.key, trace.background = self._key, True
        try:
            with self._frontend.limiter.admit(), HeldBody(self._frontend.limiter) as held:
                pieces = paced(json_pieces(await self._reply(url, body, held)))
                return Answer(200, b"".join([each async for each in pieces]), trace.id)
        except Exception as failure:
            error = as_api_error(failure)
            wait = error.retry_seconds if isinstance(error, RateLimited) else 0
            return Answer(error.status, msgspec.json.encode(openai_error(error)), trace.id, wait)
        finally:
            self._model = trace.model or self._model

    async def _reply(self, url: str, data: bytes, held: HeldBody) -> object:
        frontend = self._frontend
        if len(data) > (limit := frontend.chat_bytes if url in (CHAT, RESPONSES) else MAX_BODY_BYTES):
            raise too_large(f"has {len(data)} bytes", limit)
        held.grow(len(data))
        if url == RESPONSES:
            return await self._responses.answer(data, held)
        if url not in (CHAT, COMPLETIONS):
            return await self._pooling.answer(data, url)
        body, asked = await frontend.run(len(data) <= INLINE_JSON_BYTES, self._translate, data, url)
        with await frontend.submit(asked, name := frontend.resolve(body.model), len(data)) as state:
            held.release(len(data))
            reply = ChatReply(state, body, name) if isinstance(body, ChatBody) else CompletionReply(state, body, name)
            return await reply.whole()

    def _translate(self, data: bytes, url: str) -> tuple[CompletionBody | ChatBody, Request]:
        shape: type[CompletionBody | ChatBody] = ChatBody if url == CHAT else CompletionBody
        body = validate(parse_object(data), shape, self._frontend.lenient)
        return body, to_request(body, self._frontend.lenient)
