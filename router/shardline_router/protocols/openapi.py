"""Serves GET /openapi.json, whose schemas come from the types that validate the requests.

The document leaves out null, and the parameters that are accepted only with a value that has no effect.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from shardline_core.admin.commands import COMMANDS, AddModel, UpdateWeights
from shardline_core.admin.record import Failure, Operation
from shardline_core.served import ALIASES
from shardline_router.protocols.anthropic.schema import CountTokensBody, MessagesBody
from shardline_router.protocols.batches.routes import MAX_BATCHES_PAGE, MAX_FILES_PAGE
from shardline_router.protocols.batches.schema import Batch, BatchBody, File
from shardline_router.protocols.keys import key_for
from shardline_router.protocols.kserve.http import GenerateBody, InferBody
from shardline_router.protocols.kserve.model import VERSION
from shardline_router.protocols.middleware import is_anthropic, is_triton
from shardline_router.protocols.openai.replies import Envelope
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from shardline_router.protocols.pooling.routes import RERANK_PATHS, SCORE_PATHS
from shardline_router.protocols.pooling.schema import EmbeddingBody, RerankBody, ScoreBody
from shardline_router.protocols.responses.routes import MAX_PAGE
from shardline_router.protocols.responses.schema import ResponsesBody
from shardline_router.protocols.validation import Json

_JSON = "application/json"
_EVENTS = "text/event-stream"
_ABOUT = "OpenAI's, Anthropic's and Triton's APIs, and the admin routes. A null in a request counts as left out."
_PATH_EXAMPLES = {"name": ALIASES[0], "version": VERSION}
_RELEASED_NAMES = {"LoadModel": "Load", "Progress": "Stage"}  # generated clients know these components by them
_WAIT = {"name": "wait", "in": "query", "description": "Answer once it has ended.", "schema": {"type": "boolean"}}
_UPLOAD = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}},
}


class Error(Struct):
    """Represents an error in OpenAI's shape."""

    error: Failure


class TritonError(Struct):
    """Represents an error in Triton's shape."""

    error: str


class AnthropicError(Struct):
    """Represents an error in Anthropic's shape."""

    type: str
    error: Json
    request_id: str | None


class Generated(Struct):
    """Holds the generated text. Any other outputs that were asked for are beside these fields."""

    model_name: str
    model_version: str
    text_output: str | list[str]


class Route(Struct, frozen=True):
    """Describes one route for the document."""

    call: str  # the method and the path
    summary: str
    body: Any = None
    example: Json | None = None
    reply: Any = Json
    media: tuple[str, ...] = (_JSON,)
    query: Json = {}  # each parameter's schema
    form: Json | None = None  # the schema of a multipart body


def routes() -> list[web.RouteDef]:
    async def get(_: web.Request) -> web.Response:
        return web.Response(body=_document(), content_type=_JSON)

    return [web.get("/openapi.json", get)]


def _paging(most: int) -> Json:
    limit = {"type": "integer", "minimum": 1, "maximum": most}
    return {"limit": limit, "order": {"enum": ["asc", "desc"]}, "after": {"type": "string"}}


def _described() -> Iterator[Route]:
    chat, both = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}, (_JSON, _EVENTS)
    yield Route("POST /v1/chat/completions", "The assistant's next message", ChatBody, chat, Envelope, both)
    yield Route("POST /v1/completions", "Continue each prompt", CompletionBody, {"prompt": "Hello"}, Envelope, both)
    asked = {"input": "Hello", "max_output_tokens": 8}
    yield Route("POST /v1/responses", "The model's next items", ResponsesBody, asked, media=both)
    yield Route("GET /v1/responses", "426 for a WebSocket, so that its client turns to POST")
    yield Route("POST /v1/responses/input_tokens", "The number of tokens in the input", ResponsesBody, asked)
    yield Route("GET /v1/responses/{id}", "A stored response")
    yield Route("DELETE /v1/responses/{id}", "Delete a stored response")
    paging = _paging(MAX_PAGE)
    yield Route("GET /v1/responses/{id}/input_items", "The items that a stored response followed", query=paging)
    yield Route("POST /v1/messages", "The assistant's next message, for Anthropic", MessagesBody, chat, media=both)
    turns = {"messages": chat["messages"]}
    yield Route("POST /v1/messages/count_tokens", "The number of tokens in the messages", CountTokensBody, turns)
    yield Route("POST /v1/embeddings", "An embedding of each input", EmbeddingBody, {"input": ["Hello"]})
    for path in RERANK_PATHS:
        yield Route(f"POST {path}", "Documents by relevance", RerankBody, {"query": "Hello", "documents": ["Hi"]})
    for path in SCORE_PATHS:
        yield Route(f"POST {path}", "A score for each pair of texts", ScoreBody, {"text_1": "Hello", "text_2": ["Hi"]})
    yield Route("POST /v1/files", "Upload a batch's lines", reply=File, form=_UPLOAD)
    yield Route("GET /v1/files", "The key's files", query=_paging(MAX_FILES_PAGE) | {"purpose": {"type": "string"}})
    yield Route("GET /v1/files/{id}", "One file", reply=File)
    yield Route("GET /v1/files/{id}/content", "A file's bytes", media=("application/octet-stream",))
    yield Route("DELETE /v1/files/{id}", "Delete a file")
    job = {"input_file_id": "file-0", "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    yield Route("POST /v1/batches", "Run a file's lines in the background", BatchBody, job, Batch)
    yield Route("GET /v1/batches", "The key's batches", query=_paging(MAX_BATCHES_PAGE))
    yield Route("GET /v1/batches/{id}", "One batch", reply=Batch)
    yield Route("POST /v1/batches/{id}/cancel", "End a batch, and keep its results so far", reply=Batch)
    yield Route("GET /v1/models", "The served models and their adapters")
    yield Route("GET /v1/models/{id}", "One model or adapter")
    yield Route("POST /tokenize", "The tokens of a prompt or of messages", TokenizeBody, {"prompt": "Hello"})
    yield Route("POST /detokenize", "The text of tokens", DetokenizeBody, {"tokens": [0, 1]})
    yield Route("GET /live", "200 while the router is up")
    yield Route("GET /health", "200 while some replica can make progress", query={"model": {"type": "string"}})
    yield Route("GET /metrics", "Prometheus's metrics", media=("text/plain",))
    yield Route("GET /openapi.json", "This description")

    yield Route("GET /v2", "The server's name, version and extensions")
    yield Route("GET /v2/health/live", "200 while the router is up")
    yield Route("GET /v2/health/ready", "200 while some replica can make progress")
    yield Route("POST /v2/repository/index", "The names that the model answers to", reply=list[Json])
    text = {"text_input": "Hello", "max_tokens": 8}
    tensors = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hello"]}]}
    for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
        yield Route(f"POST {model}/generate", "Continue a text", GenerateBody, text, Generated)
        yield Route(f"POST {model}/generate_stream", "Continue a text, as events", GenerateBody, text, media=(_EVENTS,))
        media = (_JSON, "application/octet-stream")
        yield Route(f"POST {model}/infer", "Continue a text, in KServe's tensors", InferBody, tensors, media=media)
        yield Route(f"GET {model}", "The model's inputs and outputs")
        yield Route(f"GET {model}/config", "The model's configuration")
        yield Route(f"GET {model}/ready", "200 while some replica can make progress")

    yield Route("GET /admin/status", "The model, the settings, and each replica's state and load")
    yield Route("GET /admin/dashboard", "What the dashboard shows")
    yield Route("GET /admin/dashboard/ranks", "Each rank's memory and CPU time")
    yield Route("POST /admin/chat", "A chat completion, with the admin key", ChatBody, chat, Envelope, both)
    yield Route("GET /admin/operations", "The recent operations", reply=dict[str, list[Operation]])
    yield Route("GET /admin/operations/{id}", "One operation", reply=Operation, query={"wait": {"type": "boolean"}})
    yield Route("DELETE /admin/operations/{id}", "Cancel an operation", reply=Operation)
    yield Route("DELETE /admin/adapters/{name}", "Remove an adapter", reply=Operation)
    added = {"name": "embedder", "source": "sentence-transformers/all-MiniLM-L6-v2", "settings": {"quantize": "int8"}}
    yield Route("GET /admin/models", "Each model, as in /admin/status")
    yield Route("POST /admin/models", "Add a model", AddModel, added, Operation)
    yield Route("DELETE /admin/models/{name}", "Remove a model", reply=Operation)
    query = {name: {"type": "string"} for name in UpdateWeights.__struct_fields__}
    yield Route("POST /admin/weights", "Serve the body's safetensors", reply=Operation, query=query)
    query = {name: {"type": "string"} for name in ("device", "store")}
    yield Route("POST /admin/weights/receiver", "Start a receiver of a trainer's broadcasts", query=query)
    for command in COMMANDS:
        yield Route(f"POST /admin/{command.route}", f"Begin the operation {command.route}", command, reply=Operation)


@cache
def _document() -> bytes:
    described = list(_described())
    types = list(
        dict.fromkeys(
            [Error, TritonError, AnthropicError, *(kind for each in described for kind in (each.body, each.reply))]
        )
    )
    made, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas, paths = dict(zip(types, made, strict=True)), dict[str, Json]()
    for route in described:
        method, path = route.call.split()
        paths.setdefault(path, {})[method.lower()] = _operation(route, path, schemas)
    keys = {name: {"type": "http", "scheme": "bearer"} for name in ("api_key", "admin_key")}
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": version("shardline"), "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": _portable(components), "securitySchemes": keys},
    }
    text = msgspec.json.encode(document).decode()
    return re.sub(rf'(?<=["/])({"|".join(_RELEASED_NAMES)})(?=")', lambda name: _RELEASED_NAMES[name[0]], text).encode()


def _operation(route: Route, path: str, schemas: dict[Any, Json]) -> Json:
    key, error = (
        key_for(path),
        schemas[TritonError if is_triton(path) else AnthropicError if is_anthropic(path) else Error],
    )
    content = {kind: {"schema": schemas[route.reply] if kind == _JSON else {}} for kind in route.media}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        | ({"example": _PATH_EXAMPLES[name]} if is_triton(path) else {})
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in route.query.items()]
    responses = {"200": {"description": "Done", "content": content}}
    if route.reply is Operation and not route.call.startswith("GET"):
        parameters.append(_WAIT)
        responses["202"] = {"description": "Begun; follow it at /admin/operations/{id}", "content": content}
    responses["default"] = {"description": "Refused or failed", "content": {_JSON: {"schema": error}}}
    operation = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", route.call.lower())),
        "summary": route.summary,
        "tags": ["admin" if key == "admin key" else "triton" if is_triton(path) else "api"],
        "security": {"admin key": [{"admin_key": []}], "API key": [{"api_key": []}, {}], None: []}[key],
        "parameters": parameters,
        "responses": responses,
    }
    if route.body:
        body = {"schema": schemas[route.body]} | ({"example": route.example} if route.example else {})
        required = any(field.required for field in msgspec.structs.fields(route.body))
        operation["requestBody"] = {"required": required or key != "admin key", "content": {_JSON: body}}
    if route.form:
        operation["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": route.form}}}
    return operation


def _portable(schema: Any) -> Any:
    """Rewrites the anchors in a schema's patterns from Python's to JavaScript's, which JSON Schema uses."""
    if isinstance(schema, list):
        return list(map(_portable, schema))
    if not isinstance(schema, dict):
        return schema
    if isinstance(pattern := schema.get("pattern"), str):
        return schema | {"pattern": pattern.replace(r"\A", "^").replace(r"\Z", "$")}
    return {name: _portable(value) for name, value in schema.items()}
