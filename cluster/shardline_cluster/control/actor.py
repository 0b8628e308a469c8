"""Hosts the controllers and supervisors in a Ray actor. Import it only once `connection.connect` has run."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray.exceptions import RayError

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.deployments import Deployments
from shardline_cluster.control.followers import Follower
from shardline_cluster.control.publisher import Catalog, Demand, Publication, RouterReport
from shardline_cluster.liveness import NODE_LOST, register_actor, watch_actor
from shardline_cluster.priority import restore_priority
from shardline_cluster.rolling_update import RankResults
from shardline_cluster.service import CONTROLLER, ROUTER, Service, was_restarted
from shardline_core.admin.commands import Submission
from shardline_core.admin.record import Operation
from shardline_core.errors import SetupError, first_line

logger = logging.getLogger("shardline_cluster.cluster")  # the name that operators' log filters know

MOST_CALLS = 100_000  # at once: a long poll for each deployment and router, and every wait for an operation
SOURCE_VARIABLES = ("HF_", "HUGGING", "AWS_", "S3_", "SHARDLINE_STORAGE_")


class ControllerActor:
    """Serves the routers' calls. Ray restarts the actor when it dies, and retries the calls that were open.

    The ranks go on serving meanwhile, and the restarted actor adopts them from the ledger.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        register_actor(service, CONTROLLER)
        # A foreground server reads models with its own shell's settings alone, and not with those of the node's Ray.
        self._variables = {name for name in os.environ if name.startswith(SOURCE_VARIABLES) and service.in_foreground}
        self._enter_shell()  # before the libraries that read those variables are imported
        restore_priority()
        self._deployments = Deployments(service)
        logging.basicConfig(handlers=[self._deployments.catalog], force=True)
        for name in ("shardline", "shardline_router"):
            logging.getLogger(name).setLevel(logging.INFO)
        if was_restarted():
            cause = service.read("crash") or "it died"
            logger.error("The supervisor was lost: %s. Another is taking over the replicas", cause)
            service.write("crash", None)
        self._deployments.start()
        self._supervising = asyncio.create_task(self._supervise())
        if not service.in_foreground:  # Ctrl-Z may stop a command
            self._watching = asyncio.create_task(watch_actor(service, ROUTER))

    @ray.method
    async def catalog(self, seen: int, router: Follower) -> Catalog:
        if not seen:  # a new router, which --replace may have started from another shell and with other settings
            self._enter_shell()
            self._deployments.adopt_settings()
        return await self._deployments.catalog.watch(seen, router)

    @ray.method
    async def watch(self, deployment_id: str, report: RouterReport, router: Follower) -> Publication | None:
        return await self._deployments.watch(deployment_id, report, router)

    @ray.method
    async def note_demand(self, demands: dict[str, Demand], router: Follower) -> None:
        self._deployments.note_demand(demands, router)

    @ray.method
    async def note_serving(self) -> None:
        await self._deployments.note_serving()

    @ray.method
    async def submit(self, submission: Submission) -> Operation:
        return self._deployments.route(submission)

    @ray.method
    async def cancel(self, operation_id: str, user: str | None, address: str | None) -> Operation:
        return self._deployments.record_of(operation_id).cancel(operation_id, user, address)

    @ray.method
    async def wait(self, operation_id: str) -> tuple[Operation, int]:
        return await self._deployments.record_of(operation_id).wait(operation_id)

    @ray.method
    async def operation(self, operation_id: str) -> Operation:
        return self._deployments.record_of(operation_id).find(operation_id)

    @ray.method
    async def operations(self) -> list[Operation]:
        return self._deployments.every_operation()

    @ray.method
    async def memory(self, deployment_id: str) -> RankResults:
        """Asks a deployment's ranks for their memory use, without recording an operation."""
        deployment = self._deployments.with_id(deployment_id)
        return await deployment.controller.supervisor.memory() if deployment else []

    def _enter_shell(self) -> None:
        """Adopts the working folder and environment of the router's shell, so that sources resolve as they do there."""
        folder, environment = self._service.read("shell")
        for name in self._variables - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment)
        self._variables = set(environment)
        with contextlib.suppress(OSError):
            os.chdir(folder)

    async def _supervise(self) -> None:
        """Runs the deployments, and exits if they raise. Ray restarts the actor if the server has ever served."""
        try:
            await self._deployments.run()
        except Exception as error:
            self._service.write("crash", first_line(error))
            if not self._deployments.catalog.has_served:
                self._service.end(CONTROLLER)
            os._exit(1)


def find_or_start_controller(service: Service, folder: str, environment: dict[str, str]) -> ControllerActor:
    """Returns the controller's handle, typed as the actor so that go-to-definition crosses each remote call."""
    service.write("shell", (folder, environment))
    actor_class: Any = ray.remote(ControllerActor)
    options = actor_class.options(
        **service.options(CONTROLLER), get_if_exists=True, max_task_retries=-1, max_concurrency=MOST_CALLS
    )
    handle: ControllerActor = options.remote(service)
    return handle


async def next_catalog(controller: ControllerActor, service: Service, seen: int, router: Follower) -> Catalog:
    """Long-polls the controller. Raises SetupError if Ray will not restart it."""
    async with _explaining_loss(service):
        return await controller.catalog.remote(seen, router)


async def next_publication(
    controller: ControllerActor, service: Service, deployment_id: str, report: RouterReport, router: Follower
) -> Publication | None:
    """Long-polls the controller for one deployment, as `next_catalog` does. It gives None once that is removed."""
    async with _explaining_loss(service):
        return await controller.watch.remote(deployment_id, report, router)


@contextlib.asynccontextmanager
async def _explaining_loss(service: Service) -> AsyncIterator[None]:
    try:
        yield
    except RayError as error:
        if "its owner has died" in str(error):  # the owner is this process, so it is its node that Ray has given up on
            raise SetupError(NODE_LOST) from error
        cause = await off_loop(service.read, "crash") or str(error).strip().splitlines()[-1]
        raise SetupError(f"The supervisor was lost, and another did not start: {cause}") from error
