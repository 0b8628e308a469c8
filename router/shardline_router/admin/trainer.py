"""Serves the routes that TRL and prime-rl call on vLLM. Each one that changes anything is an admin operation.

TRL cannot send a key, so these routes have an application and a port of their own.
"""

from importlib.metadata import version
from types import MappingProxyType
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from shardline_core.admin import commands
from shardline_core.admin.commands import Name
from shardline_core.admin.record import Operation
from shardline_core.admin.vllm_transfer import InitInfo, UpdateInfo
from shardline_core.body import Shape
from shardline_core.errors import ApiError, missing, quote
from shardline_router.admin.routes import AdminRoutes
from shardline_router.admin.vllm_transfer import VllmTransfer, has_gpu
from shardline_router.connections import note_requests
from shardline_router.deployments import Deployment
from shardline_router.frontend import Frontend
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.middleware import shape_errors, trace_requests
from shardline_router.protocols.openai.routes import OpenAIRoutes
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.validation import unsupported, validate

S = TypeVar("S", bound=Shape)

_ADAPTER_LIMITS = {"max_loras": 256, "max_lora_rank": 1024}  # as in shardline_workers.lora.adapter, which needs torch


class AdapterBody(Shape, frozen=True, kw_only=True):
    """Names an adapter, and to load it, says where it is."""

    ignored = ("load_inplace", "lora_int_id")

    lora_name: Name
    lora_path: Name | None = None


class UpdateBody(Shape, frozen=True, kw_only=True):
    """Says where prime-rl has written its weights, or which tensors TRL is about to broadcast."""

    ignored = ("weight_version", "skip_prefix_cache_reset")
    nested = MappingProxyType({"update_info": UpdateInfo})

    weight_dir: Name | None = None
    update_info: UpdateInfo | None = None


class InitBody(Shape, frozen=True, kw_only=True):
    """Says how to join a trainer's NCCL group."""

    nested = MappingProxyType({"init_info": InitInfo})

    init_info: InitInfo


class TrainerRoutes:
    """Generates with any model. The other routes are for the first, unless `?model=` names another."""

    def __init__(self, frontend: Frontend, admin: AdminRoutes) -> None:
        self._frontend, self._admin = frontend, admin
        self._transfer = VllmTransfer()

    def close(self) -> None:
        self._transfer.close()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[shape_errors, _refuse_browsers])
        app.add_routes(OpenAIRoutes(self._frontend, for_trainers=True).routes())
        app.add_routes(self._routes())
        trace_requests(app, self._frontend.meters)
        app.middlewares.insert(0, note_requests)
        return app

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/server_info", self._server_info),
            web.get("/get_world_size", self._world_size),
            web.get("/weight_info", self._weight_info),
            web.get("/is_paused", self._is_paused),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post("/reset_prefix_cache", self._flush_cache),
            web.post("/reset_encoder_cache", self._flush_cache),
            web.post("/load_lora_adapter", self._load_adapter),
            web.post("/v1/load_lora_adapter", self._load_adapter),
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
            web.post("/init_weight_transfer_engine", self._init_transfer),
            web.post("/start_weight_update", self._start_update),
            web.post("/update_weights", self._update_weights),
            web.post("/finish_weight_update", self._finish_update),
            web.post("/shutdown_weight_transfer_engine", self._end_transfer),
            web.post("/init_broadcaster", self._refuse_broadcaster),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        self._frontend.check_ready(request.query.get("model", ""))
        return json_response({"status": "ok"})

    async def _version(self, _: web.Request) -> web.Response:
        return json_response({"version": version("shardline")})

    async def _server_info(self, request: web.Request) -> web.Response:
        """Gives the part of vLLM's config that trainers read. Each value is the one that has them do what works."""
        deployment = self._deployment(request)
        state = deployment.fleet.state
        model = {
            "model": deployment.name,
            "dtype": f"torch.{state.dtype}",
            "max_model_len": state.max_model_len,
            "quantization": None,  # TRL refuses any other, since vLLM cannot quantize an update on its way in
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": False,
        }
        config = {
            "model_config": model,
            "parallel_config": {"data_parallel_size": 1},  # one call reaches every replica
            "lora_config": _ADAPTER_LIMITS if state.model_impl == "shardline" else None,
            "weight_transfer_config": {"backend": "nccl"} if has_gpu() else None,
        }
        return json_response({"vllm_config": config})

    async def _world_size(self, _: web.Request) -> web.Response:
        return json_response({"world_size": 1})  # one process receives for all the ranks

    async def _weight_info(self, request: web.Request) -> web.Response:
        return json_response({"weight_version": self._deployment(request).fleet.state.version})

    async def _is_paused(self, request: web.Request) -> web.Response:
        return json_response({"is_paused": self._deployment(request).fleet.published.paused})

    async def _pause(self, request: web.Request) -> web.Response:
        if (mode := request.query.get("mode", "keep")).lower() != "keep":
            raise unsupported(
                "mode", f"A pause always keeps the open requests, so mode must be keep; got {quote(mode)}."
            )
        await self._perform(request, commands.Pause())
        return json_response({"status": "paused"})

    async def _resume(self, request: web.Request) -> web.Response:
        await self._perform(request, commands.Resume())
        return json_response({"status": "resumed"})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        await self._perform(request, commands.FlushCache())
        return json_response({"success": True})

    async def _load_adapter(self, request: web.Request) -> web.Response:
        """Adds or replaces an adapter. As in vLLM, it does not wait for the requests of the one that it replaces."""
        body = await _body(request, AdapterBody)
        if body.lora_path is None:
            raise missing("lora_path")
        await self._perform(request, commands.AddAdapter(name=body.lora_name, source=body.lora_path, drain_seconds=0))
        return json_response({"status": "ok"})

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = (await _body(request, AdapterBody)).lora_name
        if name not in self._deployment(request).fleet.model.adapters:  # TRL asks at each step, so keep no record
            raise ApiError(404, "adapter_not_found", f"There is no adapter {quote(name)}. /v1/models lists them.")
        await self._perform(request, commands.RemoveAdapter(name=name, drain_seconds=0))
        return json_response({"status": "ok"})

    async def _update_weights(self, request: web.Request) -> web.Response:
        body = await _body(request, UpdateBody)
        if body.update_info:
            await self._transfer.receive(body.update_info)
            return json_response({"status": "ok"})
        if body.weight_dir is None:
            raise missing("weight_dir")
        loaded = await self._perform(request, commands.LoadModel(source=body.weight_dir, in_flight="continue"))
        return json_response({"status": "ok", "weight_version": loaded.version})

    async def _init_transfer(self, request: web.Request) -> web.Response:
        await self._transfer.join((await _body(request, InitBody)).init_info)
        return json_response({"status": "ok"})

    async def _start_update(self, _: web.Request) -> web.Response:
        await self._transfer.start()
        return json_response({"status": "ok"})

    async def _finish_update(self, request: web.Request) -> web.Response:
        command = commands.UpdateWeights(memory=await self._transfer.finish(), in_flight="continue")
        return json_response({"status": "ok", "weight_version": (await self._perform(request, command)).version})

    async def _end_transfer(self, _: web.Request) -> web.Response:
        self._transfer.close()
        return json_response({"status": "ok"})

    async def _refuse_broadcaster(self, _: web.Request) -> web.Response:
        message = "prime-rl's broadcasts hold pickles, which are never read. Set weight_broadcast.type to filesystem."
        raise ApiError(400, "refused", message)

    def _deployment(self, request: web.Request) -> Deployment:
        return self._frontend.deployments.for_request(request.query.get("model"))

    async def _perform(self, request: web.Request, command: commands.Command) -> Operation:
        return await self._admin.perform(replace(command, model=self._deployment(request).name), "trainer", request)


async def _body(request: web.Request, shape: type[S]) -> S:
    data = await read_body(request)
    return validate(parse_object(data) if data.strip() else {}, shape, lenient=True)


@web.middleware
async def _refuse_browsers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Keeps out web pages, which can post to a loopback port, and for which a browser always sends this header."""
    if "Origin" in request.headers:
        raise ApiError(403, "forbidden", "The trainer routes take no key, so they refuse requests from web pages.")
    return await handler(request)
