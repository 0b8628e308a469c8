"""Handles OpenAI's routes: it reads a body, submits its request, and sends the reply."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from shardline_core.errors import invalid
from shardline_core.tokenizer.conversation import Conversation
from shardline_router.frontend import INLINE_JSON_BYTES, INLINE_TEXT_BYTES, Frontend, HeldBody
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.request import Request
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.cursor import stream_of
from shardline_router.protocols.openai.replies import ChatReply, CompletionReply, OpenAIReply
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from shardline_router.protocols.openai.tokens import TokensBody, TokensReply, as_completion
from shardline_router.protocols.openai.translation import conversation, to_request
from shardline_router.protocols.pieces import LazyArray, in_runs
from shardline_router.protocols.replies import json_response, send_json
from shardline_router.protocols.validation import Json, validate

DASHBOARD_CHAT = "/admin/chat"  # the dashboard has only the admin key
_RUN_TOKENS = 1024
GenerationShape = type[CompletionBody | ChatBody | TokensBody]


class OpenAIRoutes:
    """Serves completions, chat completions, the list of models, and vLLM's tokenizer routes."""

    def __init__(self, frontend: Frontend, for_trainers: bool = False) -> None:
        """Trainers also get /inference/v1/generate, and by default the logprobs that each token was drawn with."""
        self._frontend, self._for_trainers = frontend, for_trainers
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", partial(self._generate, CompletionBody)),
            web.post("/v1/chat/completions", partial(self._generate, ChatBody)),
            web.post("/inference/v1/generate", partial(self._generate, TokensBody))
            if self._for_trainers
            else web.post(DASHBOARD_CHAT, partial(self._generate, ChatBody)),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{id:.+}", self._get_model),
        ]

    async def _generate(self, shape: GenerationShape, request: web.Request) -> web.StreamResponse:
        with self._frontend.limiter.admit():
            self._frontend.check_room()
            reply = await self._submit(request, shape)
            reply.names_replica = request.path == DASHBOARD_CHAT
            # aiohttp cancels this handler when the client disconnects, and leaving the block frees the sequences.
            with reply.state:
                if reply.streams:
                    return await reply.stream(request)
                return await reply.send_json(request, await reply.whole())

    async def _submit(self, request: web.Request, shape: GenerationShape) -> OpenAIReply:
        """Reads the body and starts its request. It is a function of its own so that the body is freed early."""
        frontend = self._frontend
        with HeldBody(frontend.limiter) as held:
            data = await read_body(request, held, frontend.chat_bytes if shape is ChatBody else MAX_BODY_BYTES)
            body, asked = await frontend.run(len(data) <= INLINE_JSON_BYTES, self._translate, data, shape)
            name = frontend.resolve(body.model)
            stream = stream_of(request, body.stream, frontend.event_ids, body.resume_token_ids)
            state = await frontend.submit(replace(asked, stream=stream), name, len(data))
            if isinstance(body, ChatBody):
                return ChatReply(state, body, name)
            return (TokensReply if shape is TokensBody else CompletionReply)(state, body, name)

    def _translate(self, data: bytes, shape: GenerationShape) -> tuple[CompletionBody | ChatBody, Request]:
        fields, lenient = parse_object(data), self._frontend.lenient
        body = as_completion(fields, lenient) if issubclass(shape, TokensBody) else validate(fields, shape, lenient)
        self._frontend.resolve(body.model)
        if self._for_trainers:
            body = replace(body, logprobs_mode=body.logprobs_mode or "processed_logprobs")
        request = to_request(body, lenient)
        return body, replace(request, prompt_param="token_ids") if shape is TokensBody else request

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with frontend.limiter.admit(), HeldBody(frontend.limiter) as held:
            data = await read_body(request, held)
            return await send_json(request, await frontend.run(len(data) <= INLINE_TEXT_BYTES, self._text, data), {})

    def _text(self, data: bytes) -> Json:
        body = validate(parse_object(data), DetokenizeBody, self._frontend.lenient)
        model = self._frontend.pick(self._frontend.resolve(body.model))
        return {"prompt": InputProcessor(model).detokenize(body.tokens, "tokens")}

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with frontend.limiter.admit(), HeldBody(frontend.limiter) as held, ExitStack() as held_images:
            data = await read_body(request, held, frontend.chat_bytes)
            body, prompt = await frontend.run(small := len(data) <= INLINE_TEXT_BYTES, self._prompt, data)
            if isinstance(prompt, Conversation) and prompt.images:
                prompt, small = await frontend.load_images(prompt, frontend.resolve(body.model), held_images), False
            return await send_json(request, await frontend.run(small, self._tokens, body, prompt), {})

    def _prompt(self, data: bytes) -> tuple[TokenizeBody, str | Conversation]:
        body = validate(parse_object(data), TokenizeBody, self._frontend.lenient)
        defaults = self._frontend.deployments.for_request(body.model, "generate").defaults
        if (body.prompt is None) == (body.messages is None):
            raise invalid("prompt", "Send either prompt or messages.")
        return body, defaults.conversation(conversation(body)) if body.prompt is None else body.prompt

    def _tokens(self, body: TokenizeBody, prompt: str | Conversation) -> Json:
        model, is_text = self._frontend.pick(self._frontend.resolve(body.model)), isinstance(prompt, str)
        special = is_text if body.add_special_tokens is None else body.add_special_tokens
        tokens = InputProcessor(model).tokenize(prompt, "prompt" if is_text else "messages", special)
        labels = (list(map(model.tokenizer.vocabulary.label, run)) for run in in_runs(tokens, _RUN_TOKENS))
        return {
            "count": len(tokens),
            "max_model_len": model.max_model_len,
            "tokens": LazyArray(in_runs(tokens, _RUN_TOKENS)),
            "token_strs": LazyArray(labels) if body.return_token_strs else None,
        }

    async def _list_models(self, _: web.Request) -> web.Response:
        names = self._frontend.deployments.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}  # for Anthropic's clients
        return json_response({"object": "list", "data": list(map(self._describe_model, names))} | page)

    async def _get_model(self, request: web.Request) -> web.Response:
        return json_response(self._describe_model(request.match_info["id"]))

    def _describe_model(self, name: str) -> Json:
        deployment = self._frontend.deployments.find(name)
        context = deployment.fleet.state.max_model_len
        root = {"root": deployment.settings.public_model} if self._for_trainers else {}  # prime-rl looks for its model
        return root | {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "shardline",
            "parent": deployment.name if deployment.pick(name).adapter else None,
            "max_model_len": context,
            "task": deployment.fleet.model.task,
            "status": deployment.status,
            # Anthropic's clients read these.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }
