"""Serves one model in this process with no Ray: the router's own frontend, in front of an engine on a thread."""

import asyncio
import contextlib
import queue
import secrets
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from typing import Any

from shardline.llm import LAST_WRITES_SECONDS, local_engine
from shardline_cluster.control.publisher import Listing, Publication
from shardline_cluster.control.startup import first_plan, pin_model
from shardline_cluster.model.specs import local_node
from shardline_cluster.state import ClusterState, ReplicaLimits, ReplicaState
from shardline_core import wire
from shardline_core.errors import SetupError, shutting_down
from shardline_core.messages import Cancel, Command, Load, Report, Submit
from shardline_core.settings import ServeSettings
from shardline_router.deployments import Deployment
from shardline_router.frontend import Frontend
from shardline_router.processing.tools.round_trip import check_tool_calls
from shardline_router.protocols.batches.backend import FrontendBackend
from shardline_router.protocols.responses.routes import ResponsesRoutes
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.rank.local import LocalReplica

HOST = "127.0.0.1"


class EngineThread:
    """Stands in for a replica's rank 0. It takes the frontend's link, and steps an engine while that has work."""

    def __init__(self, spec: ReplicaSpec, epoch: int) -> None:
        self._loop, self._epoch = asyncio.get_running_loop(), epoch
        self._commands = queue.SimpleQueue[Submit | Cancel | None]()
        self._stopping = threading.Event()
        self._loaded = Future[ReplicaSpec]()
        self.ended = asyncio.create_task(asyncio.to_thread(self._run, spec))

    async def start(self, stack: contextlib.AsyncExitStack) -> tuple[ReplicaSpec, wire.Address]:
        """Waits for the model, and returns its final sizes and where to link to it."""
        either: list[asyncio.Future[Any]] = [asyncio.wrap_future(self._loaded), self.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            self.ended.result()
        stack.callback((server := await asyncio.start_server(self._read, HOST, 0)).close)
        self._address = wire.Address(HOST, server.sockets[0].getsockname()[1], secrets.token_bytes(wire.SECRET_BYTES))
        return self._loaded.result(), self._address

    async def stop(self) -> None:
        self._stopping.set()
        self._commands.put(None)
        await asyncio.gather(self.ended, return_exceptions=True)

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            if not secrets.compare_digest(await reader.readexactly(wire.GREETING_BYTES), self._greeting):
                return
            self._writer, decoder = writer, wire.Decoder[Command](Command)
            writer.write(wire.encode(Report(Load(), epoch=self._epoch)))
            while data := await reader.read(1 << 20):
                for command in decoder.feed(data):
                    if isinstance(command, Submit | Cancel):
                        self._commands.put(command)

    @property
    def _greeting(self) -> bytes:
        return self._address.greeting(wire.ROUTER)

    def _run(self, spec: ReplicaSpec) -> None:
        with LocalReplica(spec, on_progress=self._check_stop) as replica, contextlib.ExitStack() as stack:
            for why in replica.runners[0].unusable_adapters.values():
                raise SetupError(why)
            stack.callback((backing := Backing(replica.spec)).close)
            stack.callback((engine := local_engine(replica, backing)).close, LAST_WRITES_SECONDS)
            self._loaded.set_result(replica.spec)
            while True:
                while engine.idle or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    engine.handle(command)
                self._loop.call_soon_threadsafe(self._send, wire.encode(engine.step()))

    def _send(self, report: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(report)

    def _check_stop(self, *_: object) -> None:
        if self._stopping.is_set():
            raise CancelledError


class LocalModel:
    """Plans a model, which needs an event loop of its own, and then loads it in `serve`."""

    def __init__(self, settings: ServeSettings) -> None:
        self._settings, nodes = settings, [local_node(settings.device, settings.tp * settings.pp)]
        _, self._plan = first_plan(settings, ReplicaLimits(1, 1), pin_model(settings), nodes)

    @contextlib.asynccontextmanager
    async def serve(self, concurrency: int) -> AsyncIterator[tuple[FrontendBackend, "asyncio.Task[None]"]]:
        """Gives a backend, and a task that ends only if the engine fails."""
        settings, served = self._settings, self._plan.served
        async with contextlib.AsyncExitStack() as stack:
            stack.callback((frontend := Frontend(settings)).close)
            stack.callback((responses := ResponsesRoutes(frontend, settings)).close)
            stack.push_async_callback((engine := EngineThread(self._plan.desired.spec, served.epoch)).stop)
            served.tokenizer.warm_up()
            check_tool_calls(served.tokenizer)
            spec, address = await engine.start(stack)
            replica = ReplicaState(
                id="r0", state="ready", version=spec.version, tp=settings.tp, pp=settings.pp, address=address
            )
            state = ClusterState(
                epoch=served.epoch,
                version=spec.version,
                quantize=settings.quantize,
                dtype=settings.dtype,
                vocab_size=served.vocab_size,
                max_model_len=spec.max_model_len,
                kv_cache_tokens=spec.kv_cache_tokens,
                max_running=spec.max_running,
                replicas=(replica,),
            )
            published = Publication(state=state, models=(served.shortened(spec.max_model_len),))
            frontend.deployments.add(deployment := Deployment(Listing(settings.model_name, settings), published))
            stack.push_async_callback(deployment.fleet.close, shutting_down())
            deployment.follow(published)
            await deployment.fleet.started.wait()
            yield FrontendBackend(frontend, responses, concurrency=concurrency), engine.ended
