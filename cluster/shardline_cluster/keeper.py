"""Keeps one replica running, through as many lives as that takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from shardline_cluster.move import FAULTS
from shardline_cluster.replica.calls import CallFailed
from shardline_cluster.replica.life import Replica
from shardline_cluster.state import Desired, Progress, ReplicaState

LONGEST_BACKOFF_SECONDS = 60.0  # a replica that lived this long is restarted at once
HANDOVER_SECONDS = 2.0  # a restart leaves the cores this long to the replicas that recompute its streams


class Keeper:
    """`settled` waits until no change is under way, and gives the desired state and whether the cluster sleeps."""

    def __init__(
        self,
        name: str,
        new_life: Callable[[str], Replica],
        settled: Callable[[], Awaitable[tuple[Desired, bool]]],
        others_serve: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self._new_life = new_life
        self._settled = settled
        self._others_serve = others_serve
        self._on_change = on_change
        self._progress: Progress | None = None
        self._failed = False
        self._restarts = 0
        self._backoff = 0.0
        self.error: str | None = None  # why it last failed
        self.leaving = False
        self.patience: float | None = None  # how long it waits for room, the first time
        self.replica: Replica | None = None  # while its rank 0 runs

    @property
    def serves(self) -> bool:
        return bool(self.replica and self.replica.accepting and not self.replica.ranks.failure.done())

    async def run(self) -> None:
        """Does not return."""
        while True:
            began, replica = time.monotonic(), self._new_life(self.name)
            try:
                await self._live(replica)
            except FAULTS as fault:
                cause = str(fault)
            finally:
                self.replica = None
                replica.ranks.end()
            if time.monotonic() - began > LONGEST_BACKOFF_SECONDS:
                self._backoff = 0.0
            await self._rest(cause, HANDOVER_SECONDS * self._others_serve())

    def describe(self, desired: Desired, asleep: bool) -> ReplicaState:
        state = ReplicaState(
            id=self.name,
            state="failed" if self._failed else "starting",
            version=desired.spec.version,
            tp=desired.spec.weights.tp,
            progress=self._progress,
            error=self.error,
            restarts=self._restarts,
            leaving=self.leaving,
        )
        return self.replica.describe(state, asleep) if self.replica else state

    async def _live(self, replica: Replica) -> None:
        desired, _ = await self._settled()
        self._note(Progress("waiting for a place"))
        await replica.ranks.grow(desired.spec.weights.tp, self.patience)
        self.replica, self.patience, self._progress = replica, None, None
        self._on_change()
        # Ranks whose source cannot be read stay up, so that an operator can load another into them.
        while cause := await replica.ranks.unless_failed(self._fill(replica)):
            await replica.ranks.unless_failed(self._rest(cause))
        await replica.ranks.unless_failed(asyncio.Event().wait())

    async def _fill(self, replica: Replica) -> str | None:
        """Returns why the weights could not be read, if so."""
        async with replica.lock:
            desired, asleep = await self._settled()
            if asleep or replica.current:
                return None
            replica.has_served = False
            try:
                await replica.stage(desired, self._note, direct=True)
            except CallFailed as fault:
                await replica.settle(desired)
                return str(fault)
            self._note(Progress("warming up"))
            await replica.swap()
            await replica.settle(desired)
            await replica.resume()
            self._progress = None
            return None

    async def _rest(self, cause: str, least_seconds: float = 0) -> None:
        self._failed, self.error, self._progress = True, cause, None
        self._on_change()
        await asyncio.sleep(max(self._backoff, least_seconds))
        self._backoff = min(2 * self._backoff + 0.5, LONGEST_BACKOFF_SECONDS)
        self._failed, self._restarts = False, self._restarts + 1
        self._on_change()

    def _note(self, progress: Progress) -> None:
        self._progress = progress
        self._on_change()
