"""Handles the routes for embeddings, reranking and scores: it reads a body, runs its texts, and sends the reply."""

from functools import partial

from aiohttp import web

from shardline_router.fleet.request_state import RequestState
from shardline_router.frontend import INLINE_JSON_BYTES, Frontend, HeldBody
from shardline_router.processing.request import PoolingRequest
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.pooling.replies import embedding_reply, rerank_reply, score_reply
from shardline_router.protocols.pooling.schema import EmbeddingBody, RerankBody, ScoreBody
from shardline_router.protocols.pooling.translation import embedding_request, rerank_request, score_request
from shardline_router.protocols.replies import REPLICA_HEADER, send_json
from shardline_router.protocols.validation import Json, validate

RERANK_PATHS = ("/v1/rerank", "/rerank", "/v2/rerank")
SCORE_PATHS = ("/v1/score", "/score")
Body = EmbeddingBody | RerankBody | ScoreBody
SHAPES: dict[str, type[Body]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(RERANK_PATHS, RerankBody),
    **dict.fromkeys(SCORE_PATHS, ScoreBody),
}


class PoolingRoutes:
    """Serves the models that embed or rerank."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, partial(self._pool, shape)) for path, shape in SHAPES.items()]

    async def answer(self, data: bytes, path: str) -> Json:
        """Runs a body that came by another way than its route, and returns the whole reply."""
        small = len(data) <= INLINE_JSON_BYTES
        body, name, asked = await self._frontend.run(small, self._translate, data, SHAPES[path])
        with await self._frontend.submit(asked, name, len(data)) as state:
            return await _whole(state, body, name, asked.task)

    async def _pool(self, shape: type[Body], request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with frontend.limiter.admit(), HeldBody(frontend.limiter) as held:
            frontend.check_room()
            size = len(data := await read_body(request, held))
            body, name, asked = await frontend.run(size <= INLINE_JSON_BYTES, self._translate, data, shape)
            del data
            # aiohttp cancels this handler when the client disconnects, and leaving the block frees the sequences.
            # The body counts against its model's budget until the end, since a reply may repeat its documents.
            deployment = frontend.deployments.find(name)
            with await frontend.submit(asked, name, size) as state, frontend.limiter.hold_body(deployment, size):
                reply = await _whole(state, body, name, asked.task)
                return await send_json(request, reply, {REPLICA_HEADER: state.replica})

    def _translate(self, data: bytes, shape: type[Body]) -> tuple[Body, str, PoolingRequest]:
        frontend = self._frontend
        body = validate(parse_object(data), shape, frontend.lenient)
        name = frontend.resolve(body.model, "embed" if shape is EmbeddingBody else "rerank")
        if isinstance(body, EmbeddingBody):
            return body, name, embedding_request(body)
        if isinstance(body, RerankBody):
            return body, name, rerank_request(body)
        if frontend.pick(name).task == "generate":
            name = frontend.resolve(body.model, "embed")
        return body, name, score_request(body, frontend.pick(name).task)


async def _whole(state: RequestState, body: Body, name: str, task: str) -> Json:
    tokens = sum(len(prompt.tokens) for prompt in state.tokenized.prompts)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return _reply(body, await state.vectors(), task) | {"model": name, "usage": usage}


def _reply(body: Body, vectors: list[bytes], task: str) -> Json:
    if isinstance(body, EmbeddingBody):
        return embedding_reply(body, vectors)
    return rerank_reply(body, vectors) if isinstance(body, RerankBody) else score_reply(body, vectors, task)
