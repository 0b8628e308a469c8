"""Hosts the controller and its supervisor in a Ray actor. Import it only once `connection.connect` has run."""

import asyncio
import contextlib
import logging
import os
from typing import Any

import ray
from ray.exceptions import RayError

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.controller import Controller
from shardline_cluster.control.operations import OperationQueue
from shardline_cluster.control.publisher import Publication, RouterReport
from shardline_cluster.liveness import NODE_LOST, holder_here, register_actor, watch_actor
from shardline_cluster.priority import restore_priority
from shardline_cluster.rolling_update import RankResults
from shardline_cluster.service import CONTROLLER, ROUTER, Service, was_restarted
from shardline_core.admin.commands import Submission
from shardline_core.admin.record import Operation
from shardline_core.errors import SetupError, first_line

logger = logging.getLogger("shardline_cluster.cluster")  # the name that operators' log filters know

SOURCE_VARIABLES = ("HF_", "HUGGING", "AWS_", "S3_", "SHARDLINE_STORAGE_")


class ControllerActor:
    """Serves a router's calls. Ray restarts the actor when it dies, and retries the calls that were open.

    The ranks end with it, and the restarted actor loads them again from the desired state in the ledger.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        register_actor(service, CONTROLLER)
        # A foreground server reads models with its own shell's settings alone, and not with those of the node's Ray.
        self._variables = {name for name in os.environ if name.startswith(SOURCE_VARIABLES) and service.in_foreground}
        self._enter_shell()  # before the libraries that read those variables are imported
        restore_priority()
        self._controller = Controller(service)
        logging.basicConfig(handlers=[self._controller.publisher], force=True)
        for name in ("shardline", "shardline_router"):
            logging.getLogger(name).setLevel(logging.INFO)
        if was_restarted():
            cause = service.read("crash") or "it died"
            logger.error("The supervisor was lost: %s. Another will start the replicas again", cause)
            service.write("crash", None)
        self._queue = OperationQueue(self._controller, service)
        self._supervising = asyncio.create_task(self._supervise())
        watched = [holder_here()] if service.in_foreground else [holder_here(), ROUTER]  # Ctrl-Z may stop a command
        self._watching = [asyncio.create_task(watch_actor(service, part)) for part in watched]

    @ray.method
    async def watch(self, report: RouterReport) -> Publication:
        if not report.seen:  # a new router, which --replace may have started from another shell
            self._enter_shell()
        return await self._controller.publisher.watch(report)

    @ray.method
    async def note_serving(self) -> None:
        """Records that every replica has served once. Operations wait until then."""
        await self._controller.keeper.hold()
        await off_loop(self._service.write, "has_served", True)
        self._controller.publisher.has_served = True
        self._controller.publisher.revision.advance()

    @ray.method
    async def submit(self, submission: Submission) -> Operation:
        return self._queue.submit(submission)

    @ray.method
    async def cancel(self, operation_id: str, user: str | None, address: str | None) -> Operation:
        return self._queue.cancel(operation_id, user, address)

    @ray.method
    async def wait(self, operation_id: str) -> tuple[Operation, int]:
        return await self._queue.wait(operation_id)

    @ray.method
    async def operation(self, operation_id: str) -> Operation:
        return self._queue.find(operation_id)

    @ray.method
    async def operations(self) -> list[Operation]:
        return self._queue.all()

    @ray.method
    async def memory(self) -> RankResults:
        """Asks every rank for its memory use, without recording an operation."""
        return await self._controller.supervisor.memory()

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
        """Runs the supervisor, and exits if it raises. Ray restarts the actor if the server has ever served."""
        try:
            controller = self._controller
            await asyncio.gather(controller.supervisor.run(), controller.keeper.run(), controller.retirement.run())
        except Exception as error:
            self._service.write("crash", first_line(error))
            if not self._controller.publisher.has_served:
                self._service.end(CONTROLLER)
            os._exit(1)


def find_or_start_controller(service: Service, folder: str, environment: dict[str, str]) -> ControllerActor:
    """Returns the controller's handle, typed as the actor so that go-to-definition crosses each remote call."""
    service.write("shell", (folder, environment))
    actor_class: Any = ray.remote(ControllerActor)
    options = actor_class.options(**service.options(CONTROLLER), get_if_exists=True, max_task_retries=-1)
    handle: ControllerActor = options.remote(service)
    return handle


async def next_publication(controller: ControllerActor, service: Service, report: RouterReport) -> Publication:
    """Long-polls the controller. Raises SetupError if Ray will not restart it."""
    try:
        return await controller.watch.remote(report)
    except RayError as error:
        if "its owner has died" in str(error):  # the owner is this process, so it is its node that Ray has given up on
            raise SetupError(NODE_LOST) from error
        cause = await off_loop(service.read, "crash") or str(error).strip().splitlines()[-1]
        raise SetupError(f"The supervisor was lost, and another did not start: {cause}") from error
