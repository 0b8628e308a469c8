"""Runs a router: it follows the controller and serves, until it is drained or cancelled."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Coroutine
from typing import Any

from shardline_cluster.blocking import off_loop, uninterrupted
from shardline_cluster.control.actor import find_or_start_controller, next_catalog, next_publication
from shardline_cluster.control.publisher import Catalog, Publication, RouterReport
from shardline_cluster.liveness import watch_actor, watch_cluster, watch_embedded_ray
from shardline_cluster.service import CONTROLLER, Service, node_address
from shardline_core.admin.commands import Submission, TakeOver
from shardline_core.errors import ApiError, SetupError
from shardline_core.settings import ServeSettings
from shardline_router.deployments import Deployment
from shardline_router.hosting.replica_log import ProgressBars, ReplicaLog, SharedBars
from shardline_router.hosting.sockets import Sockets, is_loopback, url_of
from shardline_router.metrics.meters import RouterState
from shardline_router.metrics.trace import followed_model
from shardline_router.processing.tools.round_trip import check_tool_calls
from shardline_router.protocols.forwarding import CoordinatorPort
from shardline_router.server import Router

log = logging.getLogger("shardline")

START_SECONDS = 300  # for the controller's first answer


class Session:
    """Connects one router to its service's controller. With several routers, each process runs a subclass."""

    def __init__(
        self,
        settings: ServeSettings,
        service: Service,
        folder: str,
        environment: dict[str, str],
        number: int = 0,
        coordinator: CoordinatorPort | None = None,
    ) -> None:
        self._settings, self._service = settings, service
        self._controller = find_or_start_controller(service, folder, environment)
        self._router = Router(settings, self._controller, number, coordinator)
        self._router.peers.node, self._follower = node_address(), self._router.follower
        self.serving = False
        self.draining = asyncio.Event()  # set it, and `run` returns once the open requests have ended

    @property
    def deployments(self) -> tuple[Deployment, ...]:
        return self._router.deployments.all

    @property
    def routers(self) -> list[RouterState]:
        """Describes the routers that this process coordinates, if there are several."""
        return self._router.hub.routers() if self._router.hub else []

    async def run(self, sockets: Sockets, bars: ProgressBars | None = None) -> None:
        """Serves until it is drained.

        It raises SetupError if the first replicas cannot start, if no controller can, or if Ray has died. Open requests
        then end with an error.
        """
        ray_lost = (
            watch_cluster(not self._service.in_foreground) if self._settings.ray_address else watch_embedded_ray()
        )
        try:
            await until_one_ends(self._serve(sockets, bars), ray_lost, watch_actor(self._service, CONTROLLER))
        except SetupError:
            if not self.draining.is_set():  # or else the signal went to Ray's processes too
                raise

    async def _serve(self, sockets: Sockets, bars: ProgressBars | None) -> None:
        router = self._router
        try:
            try:
                async with asyncio.timeout(START_SECONDS):
                    catalog = await next_catalog(self._controller, self._service, 0, self._follower)
                    await self._apply(catalog)
            except TimeoutError:
                raise SetupError(f"The controller gave no answer in {START_SECONDS} s.") from None
            for each in self.deployments if catalog.has_served and not self._follower.number else ():
                with contextlib.suppress(ApiError):  # it has just been removed
                    await self._controller.submit.remote(Submission(TakeOver(model=each.name), "router"))
            await router.start(*self._listening(sockets))
            await until_one_ends(self._follow(catalog, bars), self._drain(), self._announce(sockets))
        finally:
            await uninterrupted(router.close())

    def _listening(self, sockets: Sockets) -> Sockets:
        """Gives the sockets on which this process takes clients."""
        return sockets

    async def _follow(self, catalog: Catalog, bars: ProgressBars | None) -> None:
        """Follows the list of models, and each model in a task of its own, so that a slow one holds up no other."""
        followed: list[Deployment] = []
        shared_bars = SharedBars(bars) if bars else None
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    for each in self.deployments:
                        if each not in followed:
                            tasks.create_task(self._follow_model(each, shared_bars))
                    followed = list(self.deployments)
                    catalog = await next_catalog(self._controller, self._service, catalog.revision, self._follower)
                    await self._apply(catalog)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _apply(self, catalog: Catalog) -> None:
        """Removes the models that the catalog no longer has, adds its new ones, and writes the controller's log."""
        listings = {each.id: each for each in catalog.deployments}
        for deployment in self.deployments:
            if listings.pop(deployment.id, None) is None:
                await self._router.remove(deployment)
        for listing in listings.values():
            if published := await self._next(listing.id, RouterReport()):
                self._router.add(listing, published)
        for record in catalog.logs:
            logging.getLogger(record.name).handle(record)

    async def _follow_model(self, deployment: Deployment, bars: SharedBars | None) -> None:
        """Applies each publication of one model, until the model has been removed."""
        followed_model.set(deployment.name)
        published: Publication | None = deployment.fleet.published
        replica_log = ReplicaLog(deployment.fleet.state, bars, not deployment.fleet.model.pooling)
        while published and self._follower.number:  # the coordinator tells of the replicas
            published = await self._next(deployment.id, deployment.follow(published))
        while published:
            must_start = not (self.serving or published.has_served) and published.state.min_replicas
            for replica in published.state.replicas if must_start else ():
                for why in filter(None, [replica.error, *replica.unusable_adapters.values()]):
                    whose = f" of {deployment.name}" if len(self.deployments) > 1 else ""
                    raise SetupError(f"Replica {replica.id}{whose} could not start: {why}")
            replica_log.show(published.state)
            published = await self._next(deployment.id, deployment.follow(published))
        if bars:
            bars.show({})

    async def _next(self, deployment_id: str, report: RouterReport) -> Publication | None:
        published = await next_publication(self._controller, self._service, deployment_id, report, self._follower)
        models = published.models if published else ()
        for tokenizer in {each.tokenizer for model in models for each in (model, *model.adapters.values())}:
            await off_loop(tokenizer.warm_up)
            await off_loop(check_tool_calls, tokenizer)
        return published

    async def _drain(self) -> None:
        await self.draining.wait()
        await self._router.drain(self._settings.shutdown_seconds)

    async def _ready(self) -> None:
        await self._router.ready()

    async def _announce(self, sockets: Sockets) -> None:
        await self._ready()
        for each in self.deployments:
            followed_model.set(each.name)
            each.defaults.announce(each.fleet.model)
        followed_model.set("")
        await self._controller.note_serving.remote()
        gc.freeze()  # so that a collection does not walk every imported library between two tokens
        url = url_of(sockets.http[0].getsockname()[0], sockets.port, bool(self._settings.ssl_certfile))
        if sockets.trainer:
            host, port = sockets.trainer[0].getsockname()[:2]
            log.info("The trainer routes are at %s", url_of(host, port, bool(self._settings.ssl_certfile)))
            if not is_loopback(sockets.trainer):
                log.warning("They take no key, so any machine that can reach that port can replace the weights")
        log.info("The dashboard is at %s/dashboard", url)
        log.info("Serving %s at %s", ", ".join(each.name for each in self.deployments), url)
        self.serving = True
        await asyncio.Event().wait()


async def until_one_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` concurrently until one part returns or raises, and then cancels the others."""
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
