"""Starts and stops one deployment on demand, and gets its operations room beside the other deployments."""

import asyncio
import logging
import math
import time
from typing import TYPE_CHECKING

from shardline_cluster.control.keeper import NO_RESTART
from shardline_cluster.control.publisher import Demand, Listing, Publisher
from shardline_cluster.replica.placement import PLACEMENT_SECONDS
from shardline_cluster.sizing.budget import Footprint, Need
from shardline_cluster.sizing.residency import Resident
from shardline_cluster.state import OperationFailed, ReplicaLimits
from shardline_core.admin.record import Progress
from shardline_core.errors import quote
from shardline_workers.engine.spec import ReplicaSpec

if TYPE_CHECKING:
    from shardline_cluster.control.host import Host

log = logging.getLogger("shardline")

START_ATTEMPTS = 2  # before the requests that wait for a start fail
REFUSING_SECONDS = 1.0  # for so long after that, new requests fail too
SPARE_DELAY_SECONDS = 1.0  # a new spare's imports leave the cores to a model that has just started


class Tenant:
    """Holds one deployment's place on the host: the room that it has or wants, and its latest demand."""

    def __init__(self, listing: Listing, publisher: Publisher, host: "Host") -> None:
        self.listing, self.publisher, self.supervisor = listing, publisher, publisher.supervisor
        self._host = host
        self.demand = Demand()
        self.last_used = self.started = time.monotonic()
        self._ready_since = math.inf
        self._claim = self._granted = Footprint()  # by the running operation, for all of its replicas
        self._counted: tuple[ReplicaSpec | None, Footprint] = None, Footprint()
        self._wanted_since: float | None = None
        self._stopping: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.listing.settings.model_name

    @property
    def on_demand(self) -> bool:
        return not self.supervisor.limits.least

    @property
    def replica(self) -> Footprint:
        """Gives what one replica takes."""
        if (spec := self.supervisor.desired.spec) is not self._counted[0]:
            self._counted = spec, Footprint.of_replica(spec)
        return self._counted[1]

    @property
    def _least(self) -> Footprint:
        """Gives what its replicas take when it runs with the fewest."""
        limits = self.supervisor.limits
        return self.replica * limits.with_prefill(max(limits.least, 1))

    @property
    def taken(self) -> Footprint:
        return self.replica * len(self.supervisor.monitors) | self._granted

    @property
    def need(self) -> Need:
        if self.on_demand:
            return Need(self.name, self._least, True)
        return Need(self.name, self._least | self.taken | self._claim, False)

    @property
    def is_starting(self) -> bool:
        """Says whether requests may be waiting for it to start in spare ranks, or have only just stopped waiting."""
        supervisor = self.supervisor
        restarts = self.publisher.has_served and supervisor.limits.spare_ranks(supervisor.desired.spec)
        up = (self.on_demand or restarts) and supervisor.monitors and not supervisor.asleep
        return bool(up) and self._ready_since + SPARE_DELAY_SECONDS > time.monotonic()

    def note(self, demand: Demand) -> None:
        if demand != self.demand or demand.open or demand.waiting:
            self.last_used = time.monotonic()
        self.demand = demand

    async def claim(self, spec: ReplicaSpec, replicas: int, limits: ReplicaLimits, seconds: float) -> None:
        """Gets room for so many decoding replicas of `spec`, until `release`. Other models may have to stop for it.

        It raises SetupError if they can never fit, and OperationFailed if no room was made within `seconds`.
        """
        await self.settle()
        one = Footprint.of_replica(spec)
        self._host.check(self, Need(self.name, one * limits.with_prefill(max(replicas, 1)), not limits.least))
        self._claim = one * limits.with_prefill(replicas)
        self._host.review()
        if not self._claim.beyond(self.taken):
            return
        self.supervisor.show_progress(Progress("waiting for other models to make room"))
        try:
            async with asyncio.timeout(seconds):
                await self.supervisor.revision.until(lambda: not self._claim.beyond(self.taken))
        except TimeoutError:
            message = (
                f"Other models still had open requests after drain_seconds, {seconds:g} s, and it needs their room."
            )
            raise OperationFailed(message, conflict=True) from None
        finally:
            self.supervisor.show_progress(None)

    def release(self) -> None:
        self._claim = self._granted = Footprint()
        self.last_used = time.monotonic()

    async def require_replica(self, seconds: float) -> None:
        """Starts a replica for an operation, if there is none. One that fails to load stays for a `load`."""
        await self.settle()
        if not self.supervisor.monitors:
            await self.claim(self.supervisor.desired.spec, 1, self.supervisor.limits, seconds)
        if not self.supervisor.monitors:
            self._start()
        if self.on_demand and self._ready_since == math.inf:
            first, asleep = self.supervisor.monitors[0], self.supervisor.asleep
            await self.supervisor.revision.until(lambda: first.serves or first.error or (asleep and first.replica))

    async def settle(self) -> None:
        """Waits for a stop that is under way. No other begins while an operation is open."""
        if self._stopping:
            await asyncio.wait([self._stopping])

    def observe(self, now: float) -> Resident:
        """Describes the deployment for a decision, after noting whether a start has succeeded or failed."""
        supervisor, monitors = self.supervisor, self.supervisor.monitors
        free = not (self.publisher.busy or self.publisher.closed) and self.publisher.has_served
        if any(each.serves for each in monitors):
            if self._ready_since == math.inf:
                self._ready_since = self.last_used = now
        elif self.on_demand and free and monitors and all(each.failed_starts >= START_ATTEMPTS for each in monitors):
            self._stopping = self._stopping or asyncio.create_task(self._give_up(monitors[0].error or "it died"))
        elif not self.on_demand:
            self._ready_since = math.inf
        asked = (self.demand.open or self.demand.waiting) and not (supervisor.asleep or self.publisher.closed)
        wanted = self._claim | self._least * bool(asked and self.on_demand and not monitors and not self._stopping)
        wanted = wanted.beyond(self.taken)
        self._wanted_since = (self._wanted_since or now) if wanted else None
        if asked and self.on_demand and not monitors and not wanted and not self._stopping:
            self._start()  # in room that an operation has claimed
        return Resident(
            id=self.listing.id,
            taken=self.taken,
            wanted=wanted,
            wanted_since=self._wanted_since or now,
            on_demand=self.on_demand,
            # Weights whose source has gone could not be loaded again.
            stoppable=free and not any(each.startswith(NO_RESTART) for each in supervisor.source_faults),
            open=self.demand.open,
            waiting=self.demand.waiting,
            held=self.publisher.held,
            last_used=self.last_used,
            ready_since=self._ready_since,
            start_seconds=max(0.0, self._ready_since - self.started),
            idle_seconds=self.listing.settings.scale_down_seconds,
        )

    def grant(self) -> None:
        self._granted, self._wanted_since = self._claim, None
        if self.on_demand and not self.supervisor.monitors and (self.demand.open or self.demand.waiting):
            log.info("Starting %s for its first request", self.name)
            self._start()
        self.supervisor.revision.advance()

    def hold(self, held: bool) -> None:
        if held != self.publisher.held and not self._stopping:
            if held:
                log.info("New requests for %s will wait, since another model needs its room", self.name)
            self.publisher.held = held
            self.publisher.revision.advance()

    def stop(self, for_room: bool) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop(for_room))

    def _start(self) -> None:
        self.started, self._ready_since = time.monotonic(), math.inf
        self.supervisor.start(1, PLACEMENT_SECONDS)

    async def _stop(self, for_room: bool) -> None:
        """Stops the replicas, if the router has no open request for them once it has stopped sending any."""
        was_held, self.publisher.held = self.publisher.held, True
        try:
            self.note(demand := (await self.publisher.sync()).demand)
            if not (demand.open or self.publisher.busy or (demand.waiting and not for_room)):
                why = "to make room for another model" if for_room else "as it is idle"
                log.info("Stopping %s %s. Its next request will start it", self.name, why)
                await self.supervisor.stop()
                was_held = False
        finally:
            self.publisher.held, self._stopping = was_held, None
            self.publisher.revision.advance()
            self._host.review_soon()

    async def _give_up(self, cause: str) -> None:
        """Fails the requests that wait for a start. A later request tries again."""
        log.error("%s could not start: %s", self.name, cause)
        self.publisher.start_error = f"The model {quote(self.name)} could not start: {cause}"
        try:
            await self.supervisor.stop()
            await self.publisher.sync()
            await asyncio.sleep(REFUSING_SECONDS)
            self.note((await self.publisher.sync()).demand)
        finally:
            self.publisher.start_error, self._stopping = "", None
            self.publisher.revision.advance()
