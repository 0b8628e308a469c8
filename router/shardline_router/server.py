"""Assembles the router: an HTTP server, and optionally a gRPC one, in front of every model's replicas."""

import asyncio
import logging
import secrets
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline_cluster.control.followers import Follower
from shardline_cluster.control.publisher import Listing, Publication
from shardline_core.errors import ApiError, SetupError, first_line, quote, shutting_down
from shardline_core.settings import ServeSettings
from shardline_core.wire import SECRET_BYTES, Address
from shardline_router.admin.autoscaling import autoscale, report_demand
from shardline_router.admin.routes import AdminRoutes
from shardline_router.admin.status import StatusRoutes
from shardline_router.admin.trainer import TrainerRoutes
from shardline_router.connections import Connection, IdleConnections, note_requests
from shardline_router.dashboard.routes import DashboardRoutes
from shardline_router.deployments import Deployment
from shardline_router.frontend import Frontend
from shardline_router.limits import HEADER_SECONDS, UNREAD_SECONDS
from shardline_router.logs import TextLines
from shardline_router.peers.hub import Hub
from shardline_router.protocols import openapi
from shardline_router.protocols.anthropic.routes import AnthropicRoutes
from shardline_router.protocols.batches.routes import BatchRoutes
from shardline_router.protocols.cors import allow_origins, parse_origins
from shardline_router.protocols.forwarding import CoordinatorPort, trust_routers
from shardline_router.protocols.kserve.http import TritonRoutes
from shardline_router.protocols.middleware import name_router, require_keys, shape_errors, take_turns, trace_requests
from shardline_router.protocols.openai.routes import OpenAIRoutes
from shardline_router.protocols.pooling.routes import PoolingRoutes
from shardline_router.protocols.responses.routes import ResponsesRoutes
from shardline_router.tallies import Counting
from shardline_router.tls import Tls, load_tls

if TYPE_CHECKING:
    from shardline_cluster.control.actor import ControllerActor
    from shardline_router.protocols.kserve.rpc import GrpcServer

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_READ_BYTES = 64 << 10  # aiohttp parses a sixteenth as many chunks of a body at a time
# The event loop waits this long for the GIL after each system call, while a thread works on a large body. Python's
# own 5 ms would add up to tens for each reply.
_SWITCH_SECONDS = 0.001
_DRAIN_POLL_SECONDS = 0.02
_LEAVE_SECONDS = 0.5
_SHUTDOWN_SECONDS = 0.4  # aiohttp waits this long twice: for handlers to end, then for those that it cancels


class Router:
    """Serves every route. Call its methods on the event loop that it serves on, and give it an admin key.

    Several routers have the numbers from 1, and each has the port of their `coordinator`, which is number 0.
    """

    def __init__(
        self,
        settings: ServeSettings,
        controller: "ControllerActor",
        number: int = 0,
        coordinator: CoordinatorPort | None = None,
    ) -> None:
        assert settings.admin_key
        self._settings, self._controller = settings, controller
        self._several, self._coordinator = settings.routers > 1, coordinator
        self._remote_state = coordinator if coordinator and coordinator.on_other_node else None
        self.follower = Follower(number, settings.routers + self._several)
        frontend = self._frontend = Frontend(settings)
        self.deployments, self.peers = frontend.deployments, frontend.peers
        self.peers.number = number
        self.hub = Hub(settings.routers, frontend.keyring) if self._several and not number else None
        self._app = web.Application(middlewares=[shape_errors, require_keys(frontend.keyring, settings.admin_key)])
        status, self._admin = StatusRoutes(frontend), AdminRoutes(settings, self.deployments, controller)
        self._responses = ResponsesRoutes(frontend, settings, self._remote_state)
        self._batches = BatchRoutes(frontend, self._responses, settings)
        for group in (
            OpenAIRoutes(frontend),
            self._responses,
            self._batches,
            AnthropicRoutes(frontend),
            PoolingRoutes(frontend),
            status,
            DashboardRoutes(status, controller),
            self._admin,
            TritonRoutes(frontend),
        ):
            self._app.add_routes(group.routes())
        self._app.add_routes(openapi.routes())
        if self._several:
            self._share(frontend.limiter.shared)
            self._app.middlewares.extend([*([coordinator.middleware()] if coordinator else []), take_turns(frontend)])
            name_router(self._app, number)
        allow_origins(self._app, parse_origins(settings.allowed_origins))
        trace_requests(self._app, frontend.meters)  # after the others, so that it sees what they refuse
        self._app.middlewares.insert(0, note_requests)
        self._grpc: GrpcServer | None = None
        self._trainer = TrainerRoutes(frontend, self._admin)
        self._runners: list[web.AppRunner] = []
        self._listeners: list[asyncio.Server] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._autoscalers: dict[Deployment, asyncio.Task[None]] = {}

    def add(self, listing: Listing, published: Publication) -> Deployment:
        """Begins to serve a model. The caller then passes each later publication to the result's `follow`."""
        self.deployments.add(deployment := Deployment(listing, published))
        self._frontend.meters.models[deployment.name] = deployment.fleet.meters
        TextLines.shows_models = self.deployments.several
        if self._several:
            self._share(deployment.shared)
            deployment.defaults.vary_seeds(self.follower.number)
        deployment.follow(published)
        if not self.follower.number:
            self._autoscalers[deployment] = asyncio.create_task(autoscale(deployment, self._controller, self.hub))
        return deployment

    def _share(self, topics: Mapping[str, Counting]) -> None:
        for topic, counting in topics.items():
            self.peers.tallies.join(topic, counting)

    async def remove(self, deployment: Deployment) -> None:
        """Stops serving a model, and ends any of its requests that are still open."""
        self.deployments.remove(deployment)
        del self._frontend.meters.models[deployment.name]
        if autoscaler := self._autoscalers.pop(deployment, None):
            autoscaler.cancel()
        for topic in deployment.shared if self._several else ():
            self.peers.tallies.leave(topic)
        message = f"An operator removed the model {quote(deployment.name)} before the reply was complete."
        await deployment.fleet.close(ApiError(503, "forced_change", message))

    async def start(
        self,
        sockets: list[socket.socket],
        grpc_sockets: Sequence[socket.socket] = (),
        trainer_sockets: Sequence[socket.socket] = (),
    ) -> None:
        """Serves on sockets that are already listening. Add the first models before it."""
        tls = load_tls(self._settings)
        if grpc_sockets:
            self._grpc = load_grpc()(self._frontend, shared_port=self._several)
            await self._grpc.start(grpc_sockets, tls)
        logger.addFilter(_is_not_malformed_http)
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._tasks = [
            asyncio.create_task(report_demand(self.deployments, self._controller, self.follower)),
            asyncio.create_task(self._frontend.keyring.follow_file()),
        ]
        if not self._remote_state:
            self._batches.jobs.start()
        await self._listen(self._app, sockets, tls)
        if trainer_sockets:
            await self._listen(self._trainer.application(), trainer_sockets, tls)

    async def coordinate(self, host: str) -> tuple[Address, Address]:
        """Opens the coordinator's two private ports: the hub's, and the one to which routers forward requests."""
        assert self.hub
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        state = Address(host, listener.getsockname()[1], secrets.token_bytes(SECRET_BYTES))
        checks = [trust_routers(state.secret, self._frontend.keyring), take_turns(self._frontend)]
        app = web.Application(middlewares=[note_requests, shape_errors, *checks])
        app.add_routes([*self._admin.routes(), *self._batches.routes(), self._responses.store_route()])
        await self._listen(app, [listener], None)
        return await self.hub.start(host), state

    async def _listen(self, app: web.Application, sockets: Sequence[socket.socket], tls: Tls | None) -> None:
        self._runners.append(
            runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
        )
        await runner.setup()
        assert runner.server
        options = {"auto_decompress": False, "access_log": None, "logger": logger, "read_bufsize": _READ_BYTES}
        connect = partial(Connection, runner.server, IdleConnections(), **options)
        secure: dict[str, Any] = {"ssl": tls.context, "ssl_handshake_timeout": HEADER_SECONDS} if tls else {}
        for listener in sockets:
            # Its connections inherit this, so the kernel ends one whose client has stopped reading.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
            self._listeners.append(
                await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=_BACKLOG, **secure)
            )

    async def ready(self) -> None:
        """Returns once every model's replicas are linked and ready. Until then, /health answers 503."""
        for each in self.deployments.all:
            await each.fleet.started.wait()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits that long for the open ones to end, or until no replica is left for them."""
        limiter, deadline = self._frontend.limiter, time.monotonic() + seconds
        limiter.closed = True
        await self._batches.jobs.stop()  # the next router goes on with them
        if not self.follower.number:  # the coordinator speaks for the other routers
            waiting = (
                f"Waiting up to {seconds:g} s for {limiter.open_requests} open request(s). Signal again to end them"
            )
            logger.info(waiting if limiter.open_requests else "Stopping")
        while self._has_requests_to_finish() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def leave(self, seconds: float) -> None:
        """Drains one of several routers. It first stops listening, so that the others get its clients."""
        for listener in self._listeners:
            listener.close()
        await asyncio.sleep(_LEAVE_SECONDS)  # for the requests of the connections that it has just accepted
        for server in filter(None, (each.server for each in self._runners)):
            server.pre_shutdown()  # closes each connection once it has no open request
        await self.drain(seconds)

    def _has_requests_to_finish(self) -> bool:
        down = [each for each in self.deployments.all if not each.fleet.healthy or each.fleet.published.paused]
        stuck = sum(each.requests.own for each in down)
        return len(down) < len(self.deployments.all) and self._frontend.limiter.requests.own > stuck

    async def close(self) -> None:
        """Ends open requests with an error and stops listening, within about a second."""
        for task in [*self._tasks, *self._autoscalers.values()]:
            task.cancel()
        await self._batches.jobs.stop()
        await asyncio.gather(*(each.fleet.close(shutting_down()) for each in self.deployments.all))
        self._admin.close()
        self._trainer.close()
        for listener in self._listeners:
            listener.close()
        closing = [runner.cleanup() for runner in self._runners]
        closing += [self._grpc.close(_SHUTDOWN_SECONDS)] if self._grpc else []
        closing += [self._coordinator.close()] if self._coordinator else []
        self._runners, self._grpc = [], None
        await asyncio.gather(*closing)
        self._responses.close()
        self._batches.close()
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
