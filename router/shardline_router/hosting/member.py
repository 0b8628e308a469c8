"""Holds the Ray actor around one of several routers. Ray restarts it whenever it ends."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import time

import uvloop

from shardline_cluster.blocking import off_loop
from shardline_cluster.liveness import register_actor
from shardline_cluster.priority import restore_priority
from shardline_cluster.service import Service, node_address, router_part
from shardline_core.errors import SetupError, first_line
from shardline_core.settings import GC_THRESHOLD
from shardline_router.hosting.launch import MEMBERS, MemberLaunch
from shardline_router.hosting.session import Session, until_one_ends
from shardline_router.hosting.sockets import Sockets, claim_port, listen_for
from shardline_router.logs import configure_logs
from shardline_router.peers.peers import ForwardedLog
from shardline_router.protocols.forwarding import CoordinatorPort

RELINK_SECONDS = 0.5
RETRY_SECONDS = 5  # from a failure to the next try


class MemberActor:
    """Runs the router on a thread, because Ray gives up on an actor whose constructor raises."""

    def __init__(self, service: Service, number: int) -> None:
        restore_priority()
        self._service, self._number = service, number
        self._signalled = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._signalled.set())  # it drains, and Ray starts another
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        part = router_part(self._number)
        try:
            register_actor(self._service, part)
            launch: MemberLaunch = self._service.read(MEMBERS)
            os.environ.update(launch.environment)
            gc.set_threshold(GC_THRESHOLD)
            uvloop.run(MemberSession(launch, self._service, self._number).run_member(self._signalled))
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {first_line(error)}"
            self._service.write(f"{part} error", f"Router {self._number} has failed on node {node_address()}: {cause}")
        finally:
            time.sleep(0 if self._signalled.is_set() else RETRY_SECONDS)
            os._exit(1)


class MemberSession(Session):
    """Serves clients. The coordinator watches Ray, logs what the replicas do, and announces the server."""

    def __init__(self, launch: MemberLaunch, service: Service, number: int) -> None:
        self._launch = launch
        self._coordinator = CoordinatorPort(launch.http, on_other_node=node_address() != launch.http.host)
        super().__init__(launch.settings, service, launch.folder, launch.environment, number, self._coordinator)

    async def run_member(self, signalled: threading.Event) -> None:
        peers = self._router.peers
        configure_logs(requests=self._settings.log_requests)
        logging.basicConfig(handlers=[ForwardedLog(peers)], force=True)
        self.draining = peers.draining
        linking = asyncio.create_task(self._keep_linked())  # it outlasts the serving, to carry the last log lines
        try:
            sockets = Sockets([], [], [])
            await until_one_ends(self._serve(sockets, None), self._leave_when(signalled), self._until_stopped())
        finally:
            await asyncio.sleep(0)
            linking.cancel()

    def _listening(self, sockets: Sockets) -> Sockets:
        """Listens only once it can serve, since the kernel gives a share of the connections to every listener."""
        self._claim = claim_port(self._settings.port, self._service.name)
        return listen_for(self._settings, "share")

    async def _keep_linked(self) -> None:
        while True:
            await self._router.peers.follow(self._launch.hub)
            await asyncio.sleep(RELINK_SECONDS)
            with contextlib.suppress(Exception):  # Ray's head may be down too
                self._launch = await off_loop(self._service.read, MEMBERS) or self._launch
            self._coordinator.address = self._launch.http

    async def _leave_when(self, signalled: threading.Event) -> None:
        await off_loop(signalled.wait)
        await self._router.leave(self._settings.shutdown_seconds)

    async def _until_stopped(self) -> None:
        await self._router.peers.stopping.wait()

    async def _announce(self, sockets: Sockets) -> None:
        await self._router.ready()
        gc.freeze()
        self._router.peers.note_serving()
        await asyncio.Event().wait()
