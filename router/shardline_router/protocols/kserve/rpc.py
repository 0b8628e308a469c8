"""Serves KServe's gRPC service. It needs the grpc extra."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

from shardline_core.errors import ApiError, SetupError, invalid, overloaded
from shardline_core.served import ALIASES
from shardline_router.api_keys.account import retry_seconds
from shardline_router.fleet.shares import Shares
from shardline_router.frontend import INLINE_JSON_BYTES, Frontend, HeldBody
from shardline_router.limits import (
    BODY_SECONDS,
    HEADER_SECONDS,
    MAX_BODY_BYTES,
    MAX_IDLE_CONNECTIONS,
    SMALL_BODY_BYTES,
    UNREAD_SECONDS,
)
from shardline_router.metrics.trace import CANCELLED, REQUEST_ID_HEADER, Trace
from shardline_router.protocols.kserve.messages import Message, StreamEnvelope, parse, read_call, response
from shardline_router.protocols.kserve.model import (
    check_generates,
    is_ready,
    model_config,
    model_metadata,
    repository_index,
    server_metadata,
)
from shardline_router.protocols.kserve.replies import TritonReply, submit, triton_message
from shardline_router.protocols.replies import REPLICA_HEADER, as_api_error
from shardline_router.protocols.validation import Json
from shardline_router.tls import Tls

Context = Any  # grpc.aio.ServicerContext
logger = logging.getLogger("shardline_router.triton.rpc")  # the name that operators' log filters know

MAX_OPEN_CALLS = 16384  # a stream with no request in it does not count as an open request
_METHODS = {
    "inference.GRPCInferenceService": (
        *("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"),
        *("ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer", "ModelStreamInfer"),
    ),
    "grpc.health.v1.Health": ("Check",),
}
_PROBES = ("ServerLive", "ServerReady", "Check")  # these need no key
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_BODY_BYTES,
    "grpc.keepalive_permit_without_calls": 1,  # by default, a client that pings often is cut off
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.server_handshake_timeout_ms": HEADER_SECONDS * 1000,
    "grpc.max_connection_idle_ms": UNREAD_SECONDS * 1000,  # with no call open. A client's channel connects again itself
    "grpc.keepalive_time_ms": 60_000,  # a peer that is gone, or has stopped within a frame, cannot answer a ping
    "grpc.keepalive_timeout_ms": UNREAD_SECONDS * 1000,
    "grpc.max_allowed_incoming_connections": MAX_IDLE_CONNECTIONS + MAX_OPEN_CALLS,
}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class Exchange:
    """Serves one gRPC call. gRPC cancels its task when the client cancels, which frees its sequences."""

    def __init__(self, frontend: Frontend, context: Context) -> None:
        self._frontend = frontend
        self._context = context
        self._writing = asyncio.Lock()
        self._running: set[TritonReply] = set()
        self.trailers: dict[str, str] = {}

    def header(self, name: str) -> str:
        return next((value for key, value in self._context.invocation_metadata() or () if key == name), "")

    def identify(self) -> str:
        """Returns the name of the call's API key, or raises ApiError."""
        return self._frontend.keyring.identify(self.header("authorization"), self.header("x-api-key"))

    def tracing(self, method: str, routine: bool = False) -> AbstractContextManager[Trace]:
        return self._frontend.meters.tracing(f"grpc/{method}", self.header(REQUEST_ID_HEADER.lower()), routine)

    async def read_one(self, limit: int) -> bytes:
        seconds = BODY_SECONDS if limit > SMALL_BODY_BYTES else HEADER_SECONDS  # a probe needs no key
        try:
            async with asyncio.timeout(seconds):
                data = await self._context.read()
        except TimeoutError:
            raise ApiError(408, "body_timeout", f"The request did not arrive within {seconds} s.") from None
        if not isinstance(data, bytes):
            raise invalid(None, "The call ended with no request.")
        if len(data) > limit:
            raise ApiError(413, "body_too_large", f"The message has {len(data)} bytes; this call's limit is {limit}.")
        return data

    async def write(self, data: bytes) -> None:
        """Sends a message. Raises ConnectionError if the client has gone, or has stopped reading."""
        try:
            async with self._writing, asyncio.timeout(UNREAD_SECONDS):
                await self._context.write(data)
        except (TimeoutError, asyncio.InvalidStateError, grpc.aio.BaseError):
            raise ConnectionError from None

    async def serve(self, method: str) -> None:
        if method == "ModelInfer":
            await self.infer()
        elif method == "ModelStreamInfer":
            await self.infer_stream()
        elif method == "Check":  # the standard health check, whose reply is field 1: SERVING or NOT_SERVING
            await self.read_one(SMALL_BODY_BYTES)
            await self.write(b"\x08\x01" if is_ready(self._frontend) else b"\x08\x02")
        else:
            fields = self._describe(method, parse(f"{method}Request", await self.read_one(SMALL_BODY_BYTES)))
            await self.write(ParseDict(fields, getattr(service_pb2, f"{method}Response")()).SerializeToString())

    def _describe(self, method: str, asked: Message) -> Json:
        """Answers a call that asks about the server or a model."""
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": is_ready(self._frontend)}
            case "ServerMetadata":
                return server_metadata()
            case "RepositoryIndex":
                return {"models": repository_index(self._frontend)}
            case "ModelReady":
                return {"ready": is_ready(self._frontend, asked.name, asked.version)}
        check_generates(self._frontend, asked.name, asked.version)
        name = asked.name or ALIASES[0]
        return model_metadata(name) if method == "ModelMetadata" else {"config": model_config(name)}

    async def infer(self) -> None:
        await self._frontend.take_turn()
        with self._frontend.limiter.admit():
            self._frontend.check_room()
            reply = await self._submit(await self.read_one(MAX_BODY_BYTES), StreamEnvelope())
            if reply is None:
                raise invalid("stop", "The input 'stop' works only in ModelStreamInfer. Cancel the call instead.")
            with reply.state:
                message = response(reply.heading, await reply.whole())
                self.trailers[REPLICA_HEADER] = reply.state.replica
                await self.write(message.SerializeToString())

    async def infer_stream(self) -> None:
        """Runs a stream's requests side by side. Only they count as open, so an idle stream delays no shutdown."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while isinstance(data := await self._context.read(), bytes):
                    # The next is read once this one runs or has been refused, so a client cannot pile them up.
                    taken = asyncio.Event()
                    tasks.create_task(self._serve_request(data, taken))
                    del data
                    await taken.wait()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _serve_request(self, data: bytes, taken: asyncio.Event) -> None:
        envelope = StreamEnvelope()
        with self.tracing("ModelStreamInfer") as trace, ExitStack() as stack:
            stack.callback(taken.set)
            trace.key = self.identify()  # again, so that a stream ends once its key has been removed
            try:
                reply = await self._submit(data, envelope, stack)
                del data
                if reply is None:
                    await self._stop(envelope)
                else:
                    with reply.state:
                        taken.set()
                        await self._relay(reply, envelope)
            except ConnectionError:
                trace.abandon()
                raise
            except Exception as failure:
                error = as_api_error(failure)
                if error.status != CANCELLED and self.header("triton_grpc_error").lower() == "true":
                    raise error from None
                await self.write(envelope.last("" if error.status == CANCELLED else triton_message(error)))

    async def _submit(
        self, data: bytes, envelope: StreamEnvelope, stack: ExitStack | None = None
    ) -> TritonReply | None:
        """Starts a request, or returns None for a stop. A stream's is admitted here, so that a refusal has its id."""
        frontend = self._frontend
        with HeldBody(frontend.limiter) as held:
            held.grow(len(data))
            call = await frontend.run(len(data) <= INLINE_JSON_BYTES, read_call, data, envelope)
            if call is None:
                return None
            if stack is not None:
                await frontend.take_turn()
                stack.enter_context(frontend.limiter.admit())
                frontend.check_room()
            return await submit(frontend, call, len(data))

    async def _relay(self, reply: TritonReply, envelope: StreamEnvelope) -> None:
        self._running.add(reply)
        try:
            async for tensors, last in reply.responses(reply.streams is True):
                await self.write(envelope.wrap(response(reply.heading, tensors), last and not envelope.empty_final))
        finally:
            self._running.remove(reply)
        if envelope.empty_final:
            await self.write(envelope.last())

    async def _stop(self, envelope: StreamEnvelope) -> None:
        """Ends each request that has the envelope's id with an empty response, or sends one if there is none."""
        stopped = [reply for reply in self._running if reply.heading.get("id", "") == envelope.id]
        for reply in stopped:
            reply.state.fail(ApiError(CANCELLED, "cancelled", "The client stopped the request."))
        if not stopped:
            await self.write(envelope.last())


class GrpcServer:
    """Listens for gRPC calls, checks their keys, and turns their errors into status codes."""

    def __init__(self, frontend: Frontend, shared_port: bool) -> None:
        self._frontend = frontend
        self._open_calls = Shares()
        # gRPC's default would let two servers share a port, and its clients.
        self._server = grpc.aio.server(options=[*_OPTIONS.items(), ("grpc.so_reuseport", int(shared_port))])
        for service, names in _METHODS.items():
            # Each is served as a stream, which is the same on the wire, so that the key is checked before any read.
            handlers = {name: grpc.stream_stream_rpc_method_handler(partial(self._serve, name)) for name in names}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def start(self, sockets: Sequence[socket.socket], tls: Tls | None) -> None:
        """Listens on the sockets' addresses. It closes the sockets first, because gRPC cannot adopt one."""
        addresses = [each.getsockname()[:2] for each in sockets]
        for each in sockets:
            each.close()
        everywhere = [each for each in addresses if ipaddress.ip_address(each[0]).is_unspecified]
        for host, port in everywhere[:1] or addresses:  # to gRPC, 0.0.0.0 and :: each mean both
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            try:
                if tls:
                    self._server.add_secure_port(address, grpc.ssl_server_credentials([(tls.key, tls.chain)]))
                else:
                    self._server.add_insecure_port(address)
            except RuntimeError:
                raise SetupError(f"gRPC cannot listen on {address}. Choose another --grpc-port.") from None
            logger.info("gRPC listens on %s", address)
        await self._server.start()

    async def close(self, seconds: float) -> None:
        await self._server.stop(seconds)

    async def _serve(self, name: str, _: object, context: Context) -> None:
        exchange = Exchange(self._frontend, context)
        with exchange.tracing(name, routine=name != "ModelInfer") as trace:  # a stream's requests have their own
            try:
                with nullcontext() if name in _PROBES else self._admit(exchange, trace):
                    await exchange.serve(name)
            except ConnectionError:
                trace.abandon()
                context.set_code(grpc.StatusCode.CANCELLED)
            except Exception as failure:
                error = as_api_error(failure)
                context.set_code(_CODES.get(error.status, grpc.StatusCode.INTERNAL))
                context.set_details(triton_message(error))
                if error.status in (429, 503):
                    exchange.trailers["Retry-After"] = str(retry_seconds(error))
            trailers = exchange.trailers | trace.headers
            context.set_trailing_metadata([(key.lower(), value) for key, value in trailers.items()])

    @contextmanager
    def _admit(self, exchange: Exchange, trace: Trace) -> Iterator[None]:
        key = trace.key = exchange.identify()
        if not self._open_calls.allows(key, 1, MAX_OPEN_CALLS):
            raise overloaded(f"{MAX_OPEN_CALLS} gRPC calls are open")
        self._open_calls.add(key, 1)
        try:
            yield
        finally:
            self._open_calls.add(key, -1)
