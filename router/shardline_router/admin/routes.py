"""Serves POST /admin/COMMAND, and the operations that it begins."""

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from shardline_cluster.state import ReplicaLimits
from shardline_core.admin.commands import (
    COMMANDS,
    RPC_METHODS,
    AddModel,
    Command,
    RemoveAdapter,
    RemoveModel,
    Rpc,
    Scale,
    Submission,
    UpdateWeights,
)
from shardline_core.admin.record import USER_HEADER, Operation
from shardline_core.deployments import added_model
from shardline_core.errors import ApiError, SetupError, invalid, quote, shorten
from shardline_core.settings import ServeSettings
from shardline_router.admin.weights import BroadcastReceiver, receive_weights
from shardline_router.deployments import Deployments
from shardline_router.limits import MAX_ADMIN_BODY_BYTES
from shardline_router.metrics.trace import current
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.validation import validate

if TYPE_CHECKING:  # it imports Ray
    from shardline_cluster.control.actor import ControllerActor

_TIMING = ("drain_seconds", "force", "timeout_seconds")  # of an operation, and not of the model that it adds
_LONG_POLL_SECONDS = 5
_FLAGS = {"": True, "true": True, "1": True, "false": False, "0": False}


class AdminRoutes:
    """Validates admin commands and forwards them to the controller."""

    def __init__(self, settings: ServeSettings, deployments: Deployments, controller: "ControllerActor") -> None:
        self._settings, self._deployments, self._controller = settings, deployments, controller
        self._waits: set[asyncio.Future[Any]] = set()
        self._receiver = BroadcastReceiver()

    def close(self) -> None:
        self._receiver.close()
        for ending in self._waits:
            ending.cancel()

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(f"/admin/{shape.route}", partial(self._begin, shape)) for shape in COMMANDS),
            web.post("/admin/weights", self._update),
            web.post("/admin/weights/receiver", self._receiver.open),
            web.post("/admin/models", partial(self._begin, AddModel)),
            web.delete("/admin/models/{name:.+}", partial(self._begin, RemoveModel)),
            web.delete("/admin/adapters/{name:.+}", partial(self._begin, RemoveAdapter)),
            web.get("/admin/operations", self._list),
            web.get("/admin/operations/{id}", self._show),
            web.delete("/admin/operations/{id}", self._cancel),
        ]

    async def _begin(self, shape: type[Command], request: web.Request) -> web.Response:
        wait = _waits(request)
        fields = _fields(await read_body(request), request)
        command = self._add_model(fields) if shape is AddModel else _parse(fields, shape)
        if isinstance(command, RemoveAdapter) and not command.model:
            owners = (each.name for each in self._deployments.all if command.name in each.fleet.model.adapters)
            command = replace(command, model=next(owners, None))
        return await self._answer(await self._submit(command, request), wait)

    async def _update(self, request: web.Request) -> web.Response:
        """Begins an update once its tensors have arrived, and keeps them until the operation has ended."""
        wait = _waits(request)
        command = validate(_query_fields(request), UpdateWeights)
        self._deployments.find(command.model)
        with contextlib.ExitStack() as held:
            memory = held.enter_context(await receive_weights(request, command.memory))
            operation = await self._submit(replace(command, memory=memory.handle), request)
            self._waits.add(ending := asyncio.ensure_future(self._controller.wait.remote(operation.id)))
            ending.add_done_callback(self._waits.discard)
            ending.add_done_callback(lambda _: memory.close())
            held.pop_all()
        return await self._answer(operation, wait)

    async def _submit(self, command: Command, request: web.Request) -> Operation:
        request_id = trace.id if (trace := current.get()) else ""
        submission = Submission(command, _user(request), request.remote, request_id)
        operation: Operation = await self._controller.submit.remote(submission)
        if trace:
            trace.model = operation.model
        return operation

    async def _answer(self, operation: Operation, wait: bool) -> web.Response:
        if not wait:
            return _accepted(operation)
        operation, status = await self._until_ended(operation)
        if (trace := current.get()) and operation.error:
            trace.code = operation.error.code
        return json_response(operation, status)

    async def perform(self, command: Command, user: str, request: web.Request) -> Operation:
        """Runs a command for another route, and returns once it is done. Raises ApiError if it fails."""
        submission = Submission(command, user, request.remote, trace.id if (trace := current.get()) else "")
        operation, status = await self._until_ended(await self._controller.submit.remote(submission))
        if operation.error:
            raise ApiError(status, operation.error.code, operation.error.message)
        return operation

    def _add_model(self, fields: dict[str, Any]) -> Command:
        """Gathers the settings that stand beside `name` and `source`, and checks them before anything is queued."""
        timing: dict[str, Any] = {key: fields.pop(key) for key in _TIMING if key in fields}
        added = added_model(self._settings, fields)
        _check_replicas(added.replicas)
        try:
            RequestDefaults(added)
        except SetupError as error:
            raise invalid("override_generation_config", str(error)) from None
        own = {key: value for key, value in fields.items() if key not in ("name", "source", "settings")}
        own = (fields.get("settings") or {}) | own
        return validate({"name": added.model_name, "source": added.model, "settings": own, **timing}, AddModel)

    async def _cancel(self, request: web.Request) -> web.Response:
        wait = _waits(request)
        operation = await self._controller.cancel.remote(request.match_info["id"], _user(request), request.remote)
        if operation.state == "running":
            if not wait:
                return _accepted(operation)
            operation, _ = await self._until_ended(operation)
        if operation.state == "done":
            raise ApiError(409, "conflict", f"{operation.id} took effect before it could be cancelled.")
        return json_response(operation)

    async def _until_ended(self, operation: Operation) -> tuple[Operation, int]:
        self._waits.add(ending := asyncio.ensure_future(self._controller.wait.remote(operation.id)))
        ending.add_done_callback(self._waits.discard)
        await asyncio.wait([ending])
        if ending.cancelled():
            raise ApiError(503, "shutting_down", "The server shut down before the operation ended.")
        ended: tuple[Operation, int] = ending.result()
        return ended

    async def _list(self, _: web.Request) -> web.Response:
        return json_response({"operations": await self._controller.operations.remote()})

    async def _show(self, request: web.Request) -> web.Response:
        """Describes an operation. With `wait`, it first gives the operation a few seconds to end."""
        operation = await self._controller.operation.remote(request.match_info["id"])
        if _waits(request) and operation.state == "running":
            with contextlib.suppress(TimeoutError):
                operation, _ = await asyncio.wait_for(self._until_ended(operation), _LONG_POLL_SECONDS)
        return json_response(operation)


def _waits(request: web.Request) -> bool:
    wait = request.query.get("wait", "false")
    if wait.lower() not in _FLAGS:
        raise invalid("wait", f"wait must be true or false; got {quote(wait)}.")
    return _FLAGS[wait.lower()]


def _user(request: web.Request) -> str | None:
    return shorten(request.headers.get(USER_HEADER, "").encode("ascii", "replace").decode()) or None


def _accepted(operation: Operation) -> web.Response:
    return json_response(operation, 202, {"Location": f"/admin/operations/{operation.id}"})


def _fields(body: bytes, request: web.Request) -> dict[str, Any]:
    """Returns a command's fields. `?model=` is one too, since ignoring it would change the wrong model."""
    if len(body) > MAX_ADMIN_BODY_BYTES:
        message = f"The request's body has {len(body)} bytes; the limit for /admin is {MAX_ADMIN_BODY_BYTES}."
        raise ApiError(413, "body_too_large", message)
    fields = (parse_object(body) if body.strip() else {}) | dict(request.match_info)
    if (model := request.query.get("model")) is not None:
        if fields.get("model") not in (None, model):
            raise invalid("model", f"The URL names the model {quote(model)}, and the body {quote(fields['model'])}.")
        fields["model"] = model
    return fields


def _query_fields(request: web.Request) -> dict[str, Any]:
    """Returns a command's fields from the query. Those that are not text are written as in JSON."""
    fields: dict[str, Any] = {name: value for name, value in request.query.items() if name != "wait"}
    for name in fields.keys() & _TIMING:
        with contextlib.suppress(msgspec.DecodeError):  # the validation names it
            fields[name] = msgspec.json.decode(fields[name].lower(), type=bool | float)
    return fields


def _parse(fields: dict[str, Any], shape: type[Command]) -> Command:
    command = validate(fields, shape)
    if isinstance(command, Rpc) and command.method not in RPC_METHODS:
        raise invalid("method", f"No method {quote(command.method)} is registered. Use {' or '.join(RPC_METHODS)}.")
    if isinstance(command, Rpc) and command.args:
        raise invalid("args", f"{command.method} takes no args; got {quote(command.args)}.")
    if isinstance(command, Scale):
        _check_replicas(command.replicas)
    return command


def _check_replicas(replicas: int | str) -> None:
    try:
        ReplicaLimits.parse(replicas)
    except ValueError as error:
        raise invalid("replicas", f"Invalid replicas: {error}; got {quote(replicas)}.") from None
