"""Runs the coordinator of several routers: a router that takes no clients, and keeps the others running."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from msgspec.structs import replace

from shardline_cluster.blocking import off_loop, uninterrupted
from shardline_cluster.replica.process import Process
from shardline_cluster.routers import placements, start_router
from shardline_cluster.service import Service, node_address, router_part
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_router.hosting.launch import MEMBERS, MemberLaunch
from shardline_router.hosting.member import RETRY_SECONDS, MemberActor
from shardline_router.hosting.replica_log import ProgressBars
from shardline_router.hosting.session import Session, until_one_ends
from shardline_router.hosting.sockets import EVERYWHERE, Sockets
from shardline_router.peers.hub import BEAT_SECONDS, Hub, Member
from shardline_router.protocols.database import state_dir

log = logging.getLogger("shardline")

STOPPED_BEATS, HUNG_BEATS = 3, 15  # of silence, after which a router that is stopped, or any, is killed
START_BEATS = 120  # for a router to link, after which it is killed too
LATE_SECONDS = 30  # after the replicas and --wait-for-nodes, the server starts without the routers that are missing
CLOSE_SECONDS = 1.5
_POLL_SECONDS = 0.02


def open_session(settings: ServeSettings, service: Service, folder: str, environment: dict[str, str]) -> Session:
    return (CoordinatorSession if settings.routers > 1 else Session)(settings, service, folder, environment)


class CoordinatorSession(Session):
    """Follows the controller and the replicas as any router does, and runs the hub.

    The routers do not need it to serve. While it is down, each goes by its own counts.
    """

    def __init__(self, settings: ServeSettings, service: Service, folder: str, environment: dict[str, str]) -> None:
        super().__init__(settings, service, folder, environment)
        self._shell = folder, environment
        assert self._router.hub
        self._hub: Hub = self._router.hub
        self._members = self._hub.members[1:]
        self._handles: dict[int, object] = {}

    async def _serve(self, sockets: Sockets, bars: ProgressBars | None) -> None:
        hub, http = await self._router.coordinate(node_address())
        settings = replace(self._settings, state_dir=str(state_dir(self._settings)), trainer_routes=False)
        settings = replace(settings, **sockets.ports)
        await off_loop(self._service.write, MEMBERS, MemberLaunch(settings, *self._shell, hub, http))
        places = await off_loop(placements, settings.routers, settings.host in EVERYWHERE)
        keeping = [self._keep(number, place) for number, place in enumerate(places, 1)]
        try:
            await until_one_ends(super()._serve(sockets, bars), self._stay_linked(), *keeping)
        finally:
            if self._service.in_foreground or self.draining.is_set():  # or else they serve on, for the next coordinator
                await uninterrupted(self._stop_routers())
            self._hub.close()

    def _listening(self, sockets: Sockets) -> Sockets:
        """Keeps the trainer routes, since a trainer's broadcasts go to one process."""
        return Sockets([], [], sockets.trainer)

    async def _ready(self) -> None:
        """Waits for every router. One that Ray has no room for is waited for only as long as nodes are."""
        await super()._ready()
        deadline = time.monotonic() + self._settings.wait_for_nodes + LATE_SECONDS
        while not all(up := [each.serving for each in self._members]):
            if any(up) and time.monotonic() > deadline:
                log.warning(
                    "Only %d of %d routers have started. Has the cluster room for the others?", sum(up), len(up)
                )
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _drain(self) -> None:
        await self.draining.wait()
        self._hub.stop(drain=True)
        seconds = self._settings.shutdown_seconds
        await asyncio.gather(self._router.drain(seconds), self._until_unlinked(seconds + CLOSE_SECONDS))

    async def _stay_linked(self) -> None:
        while True:
            await self._router.peers.follow(self._hub.address)
            await asyncio.sleep(BEAT_SECONDS)

    async def _stop_routers(self) -> None:
        self._hub.stop(drain=False)
        await self._until_unlinked(CLOSE_SECONDS)
        if not self._service.in_foreground:
            await off_loop(self._service.end_routers)

    async def _until_unlinked(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(each.channel for each in self._members) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep(self, number: int, placement: dict[str, Any]) -> None:
        """Keeps one router running. Ray restarts a dead one, and a silent one is killed so that Ray will."""
        member, was_serving = self._hub.members[number], False
        await off_loop(self._service.write, f"{router_part(number)} error", None)
        while True:
            failure = None
            with contextlib.suppress(
                Exception
            ):  # Ray's head may be restarting. The session ends if it is gone for good
                if member.silent_beats > STOPPED_BEATS:
                    await self._kill_if_hung(number, member)
                if not (member.channel or self.draining.is_set()):
                    failure = await off_loop(self._start_or_explain, number, placement)
            if failure and not (self.serving or any(each.fleet.published.has_served for each in self.deployments)):
                raise SetupError(failure)
            if failure:
                log.error("%s. Starting it on the coordinator's node", failure.rstrip("."))
                placement = {}
                await asyncio.sleep(RETRY_SECONDS)
            if member.serving != was_serving and not self.draining.is_set():
                if was_serving:
                    log.error("Router %d has ended with any requests that it had open, and will be replaced", number)
                elif member.restarts > 0:
                    log.info("Router %d is serving again", number)
            was_serving = member.serving
            await asyncio.sleep(BEAT_SECONDS)

    def _start_or_explain(self, number: int, placement: dict[str, Any]) -> str | None:
        """Starts a router that has no actor, or else ends one that has failed and says why it did."""
        service, part = self._service, router_part(number)
        if failure := service.read(f"{part} error"):
            service.write(f"{part} error", None)
            service.end(part)
        elif not service.has(part):
            if number not in self._handles:
                self._handles[number] = start_router(service, MemberActor, number, placement)
                return None
            failure = f"Ray has given up on router {number}. Has its node the same Shardline?"
        if failure:
            self._handles.pop(number, None)
        return str(failure) if failure else None

    async def _kill_if_hung(self, number: int, member: Member) -> None:
        """Kills a silent router if it is stopped, or has been silent for long. One that is starting gets longer."""
        process: Process | None = await off_loop(self._service.read, f"{router_part(number)} process")
        state, beats = process and await process.process_state(), member.silent_beats
        if state in (None, "gone"):
            if not member.channel:  # its replacement has yet to get a node, and that time is not held against it
                member.silent_beats = 0
        elif process and (state == "stopped" or beats > (HUNG_BEATS if member.channel else START_BEATS)):
            log.error("Router %d (pid %d) has not answered for %d s. Killing it", number, process.pid, beats)
            await process.kill()
