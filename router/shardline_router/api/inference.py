"""The routes that clients of the model call."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from shardline_router.api.body import parse_object, read_body
from shardline_router.api.door import Door
from shardline_router.api.formats import ChatFormat, CompletionFormat, Format, Json
from shardline_router.api.replies import Reply
from shardline_router.api.responses import json_response
from shardline_router.api.schema import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from shardline_router.api.translation import chat_request, completion_request, conversation
from shardline_router.api.validation import validate
from shardline_router.binding import Binder, BoundRequest, ServedModel
from shardline_router.errors import ApiError, invalid, quote
from shardline_router.fleet.fleet import Fleet
from shardline_router.generation import Generation
from shardline_router.request import Request

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=GenerationBody)
T = TypeVar("T")

# Work that takes about a millisecond, which no stream will notice, is done on the event loop. A thread would double it.
_INLINE_TEXT_BYTES = 4096
_INLINE_JSON_BYTES = 32 << 10


class InferenceRoutes:
    def __init__(self, model: str, fleet: Fleet, door: Door) -> None:
        self._door = door
        self._model = model
        self._fleet = fleet
        self._created = int(time.time())
        self._large_bodies = asyncio.Semaphore(2)  # tokenizing takes a hundred times a text's size in memory

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._chat),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{id:.+}", self._get_model),
        ]

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, completion_request, CompletionFormat)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody, chat_request, ChatFormat)

    async def _generate(
        self, request: web.Request, shape: type[G], translate: Callable[[G], Request], form: type[Format]
    ) -> web.StreamResponse:
        with self._door.entered():
            self._fleet.check_room()
            bound, streams, include_usage = await self._accept(request, shape, translate)
            logprobs = bound.prompts[0].sampling.logprobs is not None
            # aiohttp cancels this handler when the client disconnects, and leaving the block frees the sequences.
            with Generation(bound, self._fleet) as generation:
                reply = Reply(generation, form(bound.model.tokenizer.vocabulary, logprobs), self._model)
                return await (reply.stream(request, include_usage) if streams else reply.whole(request))

    async def _accept(
        self, request: web.Request, shape: type[G], translate: Callable[[G], Request]
    ) -> tuple[BoundRequest, bool, bool]:
        """The request, whether it streams, and whether with usage. Its body is not held beyond this."""
        with self._door.holding_body() as on_size:
            data = await read_body(request, on_size)
            small = len(data) <= _INLINE_JSON_BYTES
            body, asked = await self._run(small, lambda: (body := self._parse(data, shape), translate(body)))
            return await self._bind(asked, len(data)), body.stream, body.stream_options.include_usage

    async def _bind(self, request: Request, size: int) -> BoundRequest:
        """To a model that some replica takes at this very moment, since it may have changed during tokenizing."""
        sequences, bound = len(request.prompts) * request.choices, None
        only_ids = not request.echo and all(isinstance(prompt, list) for prompt in request.prompts)
        small = size <= (_INLINE_JSON_BYTES if only_ids else _INLINE_TEXT_BYTES)
        while bound is None or not self._fleet.takes(bound.model, sequences):
            model = await self._fleet.next_model(sequences)
            if bound is None or bound.model is not model:
                bound = await self._run(small, partial(Binder(model).bind, request))
        return bound

    async def _tokenize(self, request: web.Request) -> web.Response:
        def answer(body: TokenizeBody, model: ServedModel) -> Json:
            binder, vocabulary = Binder(model), model.tokenizer.vocabulary
            if body.prompt is not None and body.messages is None:
                tokens = binder.tokenize(body.prompt, "prompt", body.add_special_tokens is not False)
            elif body.messages is not None and body.prompt is None:
                chat = conversation(body.messages, body.add_generation_prompt)
                tokens = binder.tokenize(chat, "messages", body.add_special_tokens is True)
            else:
                raise invalid("prompt", "Send either prompt or messages.")
            return {
                "count": len(tokens),
                "max_model_len": model.max_model_len,
                "tokens": tokens,
                "token_strs": list(map(vocabulary.label, tokens)) if body.return_token_strs else None,
            }

        return json_response(await self._read(request, TokenizeBody, answer))

    async def _detokenize(self, request: web.Request) -> web.Response:
        text = await self._read(
            request, DetokenizeBody, lambda body, model: Binder(model).detokenize(body.tokens, "tokens")
        )
        return json_response({"prompt": text})

    async def _list_models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["id"])
        return json_response(self._describe_model())

    async def _read(self, request: web.Request, shape: type[B], use: Callable[[B, ServedModel], T]) -> T:
        with self._door.entered(), self._door.holding_body() as on_size:
            data, model = await read_body(request, on_size), self._fleet.model
            return await self._run(len(data) <= _INLINE_TEXT_BYTES, lambda: use(self._parse(data, shape), model))

    def _parse(self, data: bytes, shape: type[B]) -> B:
        body = validate(parse_object(data), shape)
        if body.model:
            self._check_model(body.model)
        return body

    async def _run(self, small: bool, work: Callable[[], T]) -> T:
        """Off the event loop, if it is work on a large body."""
        if small:
            return work()
        async with self._large_bodies:
            return await asyncio.to_thread(work)

    def _check_model(self, model: str) -> None:
        if model != self._model:
            message = f"The model {quote(model)} does not exist. This server has {self._model!r}."
            raise ApiError(404, "model_not_found", message, "model")

    def _describe_model(self) -> Json:
        return {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "shardline",
            "max_model_len": self._fleet.state.max_model_len,
        }
