"""Assembles the router: an HTTP server, and optionally a gRPC one, in front of the replicas."""

import asyncio
import logging
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline_cluster.control.publisher import Publication, RouterReport
from shardline_core.errors import SetupError, first_line
from shardline_core.settings import ServeSettings
from shardline_router.admin.autoscaling import autoscale
from shardline_router.admin.routes import AdminRoutes
from shardline_router.admin.status import StatusRoutes
from shardline_router.connections import Connection, IdleConnections, note_requests
from shardline_router.dashboard.routes import DashboardRoutes
from shardline_router.frontend import Frontend
from shardline_router.limits import HEADER_SECONDS, UNREAD_SECONDS
from shardline_router.protocols import openapi
from shardline_router.protocols.anthropic.routes import AnthropicRoutes
from shardline_router.protocols.cors import allow_origins, parse_origins
from shardline_router.protocols.kserve.http import TritonRoutes
from shardline_router.protocols.middleware import require_keys, shape_errors, trace_requests
from shardline_router.protocols.openai.routes import OpenAIRoutes
from shardline_router.protocols.responses.routes import ResponsesRoutes
from shardline_router.tls import load_tls

if TYPE_CHECKING:
    from shardline_cluster.control.actor import ControllerActor
    from shardline_router.protocols.kserve.rpc import GrpcServer

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_READ_BYTES = 64 << 10  # aiohttp parses a sixteenth as many chunks of a body at a time
# The event loop waits this long for the GIL after each system call, while a thread works on a large body. Python's
# own 5 ms would add up to tens for each reply.
_SWITCH_SECONDS = 0.001
_SHUTDOWN_SECONDS = 0.4  # aiohttp waits this long twice: for handlers to end, then for those that it cancels


class Router:
    """Serves every route. Call its methods on the event loop that it serves on, and give it an admin key."""

    def __init__(self, settings: ServeSettings, published: Publication, controller: "ControllerActor") -> None:
        assert settings.admin_key
        self._settings, self._controller = settings, controller
        frontend = self._frontend = Frontend(settings, published)
        fleet = self._fleet = frontend.fleet
        self._app = web.Application(middlewares=[shape_errors, require_keys(frontend.keyring, settings.admin_key)])
        status, self._admin = StatusRoutes(settings, frontend), AdminRoutes(controller)
        self._responses = ResponsesRoutes(frontend, settings)
        for group in (
            OpenAIRoutes(frontend),
            self._responses,
            AnthropicRoutes(frontend),
            status,
            DashboardRoutes(status, controller),
            self._admin,
            TritonRoutes(frontend),
        ):
            self._app.add_routes(group.routes())
        self._app.add_routes(openapi.routes())
        allow_origins(self._app, parse_origins(settings.allowed_origins))
        trace_requests(self._app, fleet.meters)  # after the others, so that it sees what they refuse
        self._app.middlewares.insert(0, note_requests)
        self._grpc: GrpcServer | None = None
        self._runner: web.AppRunner | None = None
        self._listeners: list[asyncio.Server] = []
        self._tasks: list[asyncio.Task[None]] = []
        if published.has_served:  # it takes over from another router, and need not wait for every replica
            fleet.started.set()

    def follow(self, published: Publication) -> RouterReport:
        """Applies what the controller has published, and returns what the controller must know in turn."""
        self._fleet.follow(published)
        stranded = frozenset(request.epoch for request in self._fleet.stranded())
        adapters = frozenset(request.adapter for request in self._fleet.on_unlisted_adapters())
        return RouterReport(
            published.revision, self._settings.model_names, stranded, adapters, self._fleet.open_epochs()
        )

    async def start(self, sockets: list[socket.socket], grpc_sockets: Sequence[socket.socket] = ()) -> None:
        """Serves on sockets that are already listening."""
        tls = load_tls(self._settings)
        if grpc_sockets:
            self._grpc = load_grpc()(self._frontend)
            await self._grpc.start(grpc_sockets, tls)
        self._fleet.update(self._fleet.state)
        logger.addFilter(_is_not_malformed_http)
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._runner = web.AppRunner(self._app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
        await self._runner.setup()
        self._tasks = [
            asyncio.create_task(autoscale(self._fleet, self._controller, self._settings.scale_down_seconds)),
            asyncio.create_task(self._frontend.keyring.follow_file()),
        ]
        assert self._runner.server
        options = {"auto_decompress": False, "access_log": None, "logger": logger, "read_bufsize": _READ_BYTES}
        connect = partial(Connection, self._runner.server, IdleConnections(), **options)
        secure: dict[str, Any] = {"ssl": tls.context, "ssl_handshake_timeout": HEADER_SECONDS} if tls else {}
        for listener in sockets:
            # Its connections inherit this, so the kernel ends one whose client has stopped reading.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
            self._listeners.append(
                await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=_BACKLOG, **secure)
            )

    async def ready(self) -> None:
        """Returns once every replica is linked and ready. Until then, inference and /health answer 503."""
        await self._fleet.started.wait()
        self._frontend.defaults.announce(self._fleet.model)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits that long for the open ones to end, or until no replica is left for them."""
        limiter = self._frontend.limiter
        if count := limiter.open_requests:
            logger.info("Waiting up to %g s for %d open request(s). Signal again to end them", seconds, count)
        else:
            logger.info("Stopping")
        ends = [asyncio.create_task(limiter.close()), asyncio.create_task(self._fleet.until_none_up())]
        try:
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()

    async def close(self) -> None:
        """Ends open requests with an error and stops listening, within about a second."""
        for task in self._tasks:
            task.cancel()
        await self._fleet.close()
        self._admin.close()
        for listener in self._listeners:
            listener.close()
        closing = [self._runner.cleanup()] if self._runner else []
        closing += [self._grpc.close(_SHUTDOWN_SECONDS)] if self._grpc else []
        self._runner = self._grpc = None
        await asyncio.gather(*closing)
        self._responses.close()
        self._frontend.close()


def load_grpc() -> type["GrpcServer"]:
    try:
        from shardline_router.protocols.kserve.rpc import GrpcServer
    except (ImportError, RuntimeError) as error:  # tritonclient raises the second if grpcio is missing
        cause = first_line(error.__cause__ or error)
        raise SetupError(f"--grpc-port needs the grpc extra ({cause}). Run: pip install 'shardline[grpc]'") from None
    return GrpcServer


def _is_not_malformed_http(record: logging.LogRecord) -> bool:
    """Drops aiohttp's log of bytes that it could not parse, which may hold a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
