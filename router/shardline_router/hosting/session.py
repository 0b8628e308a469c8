"""Runs a router: it follows the controller and serves, until it is drained or cancelled."""

import asyncio
import gc
import logging
from collections.abc import Coroutine
from typing import Any

from shardline_cluster.blocking import off_loop, uninterrupted
from shardline_cluster.control.actor import find_or_start_controller, next_publication
from shardline_cluster.control.publisher import Publication, RouterReport
from shardline_cluster.liveness import watch_actor, watch_cluster, watch_embedded_ray
from shardline_cluster.service import CONTROLLER, Service
from shardline_cluster.state import ClusterState
from shardline_core.admin.commands import Submission, TakeOver
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_router.hosting.replica_log import ProgressBars, ReplicaLog
from shardline_router.hosting.sockets import Sockets, url_of
from shardline_router.processing.tools.round_trip import check_tool_calls
from shardline_router.server import Router

log = logging.getLogger("shardline")

START_SECONDS = 300  # for the controller's first answer


class Session:
    """Connects one router to its service's controller."""

    def __init__(self, settings: ServeSettings, service: Service, folder: str, environment: dict[str, str]) -> None:
        self._settings, self._service = settings, service
        self._controller = find_or_start_controller(service, folder, environment)
        self.state: ClusterState | None = None
        self.serving = False
        self.draining = asyncio.Event()  # set it, and `run` returns once the open requests have ended

    async def run(self, sockets: Sockets, bars: ProgressBars | None = None) -> None:
        """Serves until it is drained.

        It raises SetupError if the first replicas cannot start, if no controller can, or if Ray has died. Open requests
        then end with an error.
        """
        ray_lost = watch_cluster() if self._settings.ray_address else watch_embedded_ray()
        try:
            await _until_one_ends(self._serve(sockets, bars), ray_lost, watch_actor(self._service, CONTROLLER))
        except SetupError:
            if not self.draining.is_set():  # or else the signal went to Ray's processes too
                raise

    async def _serve(self, sockets: Sockets, bars: ProgressBars | None) -> None:
        try:
            published = await asyncio.wait_for(self._next(RouterReport()), START_SECONDS)
        except TimeoutError:
            raise SetupError(f"The controller gave no answer in {START_SECONDS} s.") from None
        router = Router(self._settings, published, self._controller)
        if published.has_served:
            await self._controller.submit.remote(Submission(TakeOver(), "router"))
        try:
            await router.start(sockets.http, sockets.grpc)
            work = self._follow(router, published, bars), self._drain(router), self._announce(router, sockets)
            await _until_one_ends(*work)
        finally:
            await uninterrupted(router.close())

    async def _follow(self, router: Router, published: Publication, bars: ProgressBars | None) -> None:
        replica_log = ReplicaLog(published.state, bars)
        while True:
            self.state = published.state
            for replica in () if self.serving or published.has_served else self.state.replicas:
                for why in filter(None, [replica.error, *replica.unusable_adapters.values()]):
                    raise SetupError(f"Replica {replica.id} could not start: {why}")
            replica_log.show(self.state)
            published = await self._next(router.follow(published))

    async def _next(self, report: RouterReport) -> Publication:
        published = await next_publication(self._controller, self._service, report)
        for record in published.logs:
            logging.getLogger(record.name).handle(record)
        for tokenizer in {each.tokenizer for model in published.models for each in (model, *model.adapters.values())}:
            await off_loop(tokenizer.warm_up)
            await off_loop(check_tool_calls, tokenizer)
        return published

    async def _drain(self, router: Router) -> None:
        await self.draining.wait()
        await router.drain(self._settings.shutdown_seconds)

    async def _announce(self, router: Router, sockets: Sockets) -> None:
        await router.ready()
        await self._controller.note_serving.remote()
        gc.freeze()  # so that a collection does not walk every imported library between two tokens
        url = url_of(sockets.http[0].getsockname()[0], sockets.port, bool(self._settings.ssl_certfile))
        log.info("The dashboard is at %s/dashboard", url)
        log.info("Serving %s at %s", self._settings.model_name, url)
        self.serving = True
        await asyncio.Event().wait()


async def _until_one_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` concurrently until one part returns or raises, and then cancels the others."""
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
