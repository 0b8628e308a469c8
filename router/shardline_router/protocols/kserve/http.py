"""Handles Triton's HTTP routes, under /v2."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct, field

from shardline_core.body import Shape
from shardline_core.errors import invalid, quote
from shardline_router.frontend import INLINE_JSON_BYTES, Frontend, HeldBody
from shardline_router.processing.event_ids import bad_id
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.cursor import last_event_id
from shardline_router.protocols.kserve.model import (
    check_generates,
    model_config,
    model_metadata,
    repository_index,
    resolve,
    server_metadata,
)
from shardline_router.protocols.kserve.replies import Call, TritonReply, submit
from shardline_router.protocols.kserve.tensors import MAX_TENSORS, Tensor, bad_input, check_elements, read_tensor
from shardline_router.protocols.kserve.translation import Inputs, gather
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.validation import Count, validate

JSON_LENGTH = "Inference-Header-Content-Length"

_ACTIONS = ("generate", "generate_stream", "infer")
# A name may hold slashes. It does not swallow an action, so that the wrong method on one gets a 405.
_NAME = "{name:.+(?<!/generate)(?<!/generate_stream)(?<!/infer)}"


class TensorParameters(Struct, frozen=True):
    """Says whether a tensor travels as raw bytes after the JSON."""

    binary_data_size: Count | None = None  # of an input
    binary_data: bool | None = None  # for an output


class OutputTensor(Struct, frozen=True, kw_only=True):
    """Names an output that the client wants."""

    name: str
    parameters: TensorParameters = TensorParameters()


class InputTensor(OutputTensor, frozen=True, kw_only=True):
    """Holds one input, unless its bytes follow the JSON."""

    datatype: str
    shape: list[int]
    data: list[Any] = field(default_factory=list)


class InferBody(Shape, frozen=True, kw_only=True):
    """Asks for inference in KServe's tensors."""

    id: str = ""
    inputs: Annotated[list[InputTensor], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[OutputTensor], Meta(max_length=MAX_TENSORS)] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)


class Encoding(Struct, frozen=True):
    """Says which outputs the client wants as raw bytes."""

    chosen: dict[str, bool]
    default: bool

    def response(self, heading: Mapping[str, str], tensors: list[Tensor]) -> web.Response:
        """Builds the reply to /infer: JSON, followed by any raw tensors."""
        outputs, raws = [], []
        for tensor in tensors:
            outputs.append(output := msgspec.structs.asdict(tensor))
            if self.chosen.get(tensor.name, self.default):
                raws.append(tensor.raw())
                output["parameters"] = {"binary_data_size": len(raws[-1])}
                del output["data"]
        text = msgspec.json.encode({**heading, "outputs": outputs})
        if not raws:
            return web.Response(body=text, content_type="application/json")
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
        return web.Response(body=b"".join([text, *raws]), headers=headers)


def read_infer(model: str, data: bytes, json_length: str | None) -> tuple[Call, Encoding]:
    """Reads the body of /infer: JSON of the given length, followed by any raw tensors."""
    end = len(data)
    if json_length is not None:
        if not (json_length.isascii() and json_length.isdigit() and len(json_length) < 12 and int(json_length) <= end):
            raise invalid(None, f"{JSON_LENGTH} must be from 0 to the body's size, {end}; got {quote(json_length)}.")
        end = int(json_length)
    body, tensors = validate(parse_object(data[:end]), InferBody), []
    for each in body.inputs:
        contents: bytes | list[Any] = _flatten(each.data)
        if (size := each.parameters.binary_data_size) is not None:
            if size > len(data) - end:
                raise bad_input(
                    each.name, f"has a binary_data_size of {quote(size)}, and {len(data) - end} bytes are left"
                )
            contents, end = data[end : end + size], end + size
        tensors.append(read_tensor(each.name, each.datatype, each.shape, contents))
        check_elements(tensors)
    if end < len(data):
        raise invalid(None, f"The request's body ends with {len(data) - end} bytes that belong to no input.")
    call = Call.of_tensors(model, body.id, tensors, body.parameters, tuple(each.name for each in body.outputs))
    chosen = {each.name: raw for each in body.outputs if (raw := each.parameters.binary_data) is not None}
    return call, Encoding(chosen, body.parameters.get("binary_data_output") is True)


def _flatten(data: list[Any]) -> list[Any]:
    while data and all(isinstance(row, list) for row in data):
        data = [value for row in data for value in row]
    return data


class GenerateBody(Inputs, frozen=True, kw_only=True):
    """Asks for a continuation of a text, with the inputs as plain JSON."""

    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)


class TritonRoutes:
    """Serves inference, readiness and metadata."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[web.RouteDef]:
        models = (f"/v2/models/{_NAME}/versions/{{version}}", f"/v2/models/{_NAME}")
        return [
            web.get("/v2", self._server),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.post("/v2/repository/index", self._index),
            *(web.post(f"{model}/{each}", partial(self._generate, each)) for each in _ACTIONS for model in models),
            *(web.get(f"{model}/ready", self._ready) for model in models),
            *(web.get(f"{model}/config", self._config) for model in models),
            *(web.get(model, self._metadata) for model in models),
        ]

    async def _server(self, _: web.Request) -> web.Response:
        return json_response(server_metadata())

    async def _live(self, _: web.Request) -> web.Response:
        return json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        name = self._name(request)
        self._frontend.check_ready(name and resolve(self._frontend, name))
        return json_response({"ready": True})

    async def _index(self, _: web.Request) -> web.Response:
        return json_response(repository_index(self._frontend))

    async def _config(self, request: web.Request) -> web.Response:
        check_generates(self._frontend, name := self._name(request))
        return json_response(model_config(name))

    async def _metadata(self, request: web.Request) -> web.Response:
        check_generates(self._frontend, name := self._name(request))
        return json_response(model_metadata(name))

    async def _generate(self, action: str, request: web.Request) -> web.StreamResponse:
        if last_event_id(request):
            raise bad_id("Triton's streams have no event ids, and cannot be resumed. Use /v1/completions for that.")
        with self._frontend.limiter.admit():
            reply, encoding = await self._submit(request, action == "infer")
            with reply.state:
                if action == "generate_stream":
                    return await reply.stream(request)
                tensors = await reply.whole()
                response = (
                    encoding.response(reply.heading, tensors) if encoding else json_response(reply.as_json(tensors))
                )
                return await reply.send(request, response)

    async def _submit(self, request: web.Request, infer: bool) -> tuple[TritonReply, Encoding | None]:
        """Reads the body and starts its request. It is a function of its own so that the body is freed early."""
        frontend, name, encoding = self._frontend, self._name(request), None
        frontend.deployments.find(resolve(frontend, name)).fleet.check_room()
        with HeldBody(frontend.limiter) as held:
            data = await read_body(request, held)
            small = len(data) <= INLINE_JSON_BYTES
            if infer:
                call, encoding = await frontend.run(small, read_infer, name, data, request.headers.get(JSON_LENGTH))
            else:
                call = await frontend.run(small, _read_generate, name, data)
            return await submit(frontend, call, len(data)), encoding

    def _name(self, request: web.Request) -> str:
        name = request.match_info.get("name", "")
        resolve(self._frontend, name, request.match_info.get("version", ""))
        return name


def _read_generate(model: str, data: bytes) -> Call:
    fields = parse_object(data)
    parameters = fields.get("parameters")
    body = validate(gather(fields, parameters if isinstance(parameters, dict) else {}), GenerateBody)
    return Call(model, body.id, body)
