"""Holds the Ray actor around a detached router, or the coordinator of several. Ray restarts it whenever it ends."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import uvloop

from shardline_cluster.blocking import off_loop
from shardline_cluster.liveness import register_actor
from shardline_cluster.priority import restore_priority
from shardline_cluster.service import ROUTER, Service, node_address, was_restarted
from shardline_core.errors import SetupError, first_line
from shardline_core.settings import GC_THRESHOLD
from shardline_router.hosting.launch import Launch, ServiceReport, State
from shardline_router.hosting.sockets import listen_for
from shardline_router.logs import configure_logs

if TYPE_CHECKING:
    from shardline_router.hosting.session import Session

log = logging.getLogger("shardline")

LEDGER_SECONDS = 60  # the command that starts a service first takes its name, and then writes its plan
RETRY_SECONDS = 5


class DetachedRouter:
    """Runs the router on a thread, because Ray gives up on an actor whose constructor raises."""

    def __init__(self, launch: bytes) -> None:
        restore_priority()
        # A head that has restarted may have another address.
        self._launch = msgspec.structs.replace(msgspec.json.decode(launch, type=Launch), node=node_address())
        self._service = Service(self._launch.name)
        self._session: Session | None = None
        self._stopping = threading.Event()
        self._stays_down = False
        self._ended = False
        self._error: str | None = None
        signal.signal(signal.SIGTERM, lambda *_: self._stopping.set())  # it drains, and Ray starts another
        threading.Thread(target=self._run, daemon=True).start()

    def report(self) -> bytes:
        routers = msgspec.to_builtins(self._session.routers if self._session else [])
        report = ServiceReport(
            launch=self._launch, state=self._state(), pid=os.getpid(), error=self._error, routers=routers
        )
        if deployments := self._session.deployments if self._session else ():
            several, states = len(deployments) > 1, {each.name: each.fleet.state for each in deployments}
            report = msgspec.structs.replace(
                report,
                models={each.name: each.status for each in deployments},
                version=deployments[0].fleet.state.version,
                replicas={
                    f"{name}/{each.id}" if several else each.id: each.state
                    for name, state in states.items()
                    for each in state.replicas
                },
                node_faults=list({str(fault): None for state in states.values() for fault in state.node_faults}),
            )
        return msgspec.json.encode(report)

    def drain(self) -> bytes:
        """Begins to stop, and reports. It may be called repeatedly, until the report says that it has stopped."""
        self._stays_down = True
        self._stopping.set()
        return self.report()

    def _state(self) -> State:
        if self._ended:
            return "failed" if self._error else "stopped"
        if self._stopping.is_set():
            return "stopping"
        if self._error:
            return "recovering"
        if not (self._session and self._session.serving):
            return "starting"
        fleets = [each.fleet for each in self._session.deployments]
        if all(each.state.asleep for each in fleets):
            return "asleep"
        routing = not self._session.routers or any(each.up for each in self._session.routers)
        return "serving" if routing and any(each.healthy for each in fleets) else "recovering"

    def _run(self) -> None:
        """Serves until it is stopped. After a failure, only a service that has served is tried again."""
        try:
            self._serve()
        except Exception as error:
            self._error = (
                str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {first_line(error)}"
            )
            log.error("The router has ended: %s", self._error, exc_info=not isinstance(error, SetupError))
            with contextlib.suppress(Exception):
                if not self._service.read("has_served"):
                    self._service.free_ranks()
                    self._stays_down = True
            self._stopping.wait(0 if self._stays_down else RETRY_SECONDS)
        if not self._stays_down:
            os._exit(1)
        self._ended = True

    def _serve(self) -> None:
        launch, settings = self._launch, self._launch.serve_settings()
        gc.set_threshold(GC_THRESHOLD)
        configure_logs(settings.log_format, settings.log_requests, Path(launch.log_file))
        if was_restarted():
            log.warning("The router had ended, and Ray has started it again")
        sockets = listen_for(settings, "hold" if settings.routers > 1 else "own")
        with contextlib.closing(sockets):  # first, so that clients wait and are not refused
            from shardline_router.hosting.coordinator import open_session

            deadline = time.monotonic() + LEDGER_SECONDS
            while not self._service.read("deployments"):
                if time.monotonic() > deadline:
                    raise SetupError("The command that started the service ended before it had given the plan.")
                time.sleep(0.1)
            register_actor(self._service, ROUTER)
            session = self._session = open_session(settings, self._service, launch.folder, launch.environment)

            async def run() -> None:  # an async method would make Ray build the actor off the main thread
                stopping = asyncio.create_task(off_loop(self._stopping.wait))
                stopping.add_done_callback(lambda _: session.draining.set())
                await session.run(sockets)

            uvloop.run(run())
