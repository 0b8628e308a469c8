"""The Ray actor that owns the ranks and the desired state. It runs the operations, and publishes how things stand."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from shardline_cluster.keeper import Keeper
from shardline_cluster.move import FAULTS, Move, RankResults, blamed
from shardline_cluster.replica.life import WORK_SECONDS, Replica
from shardline_cluster.replica.placement import CorePlacement, GpuPlacement, Needs
from shardline_cluster.replica.ranks import Ranks
from shardline_cluster.state import ClusterState, Desired, Draining, OperationFailed, Progress
from shardline_workers.rpc import methods


class Supervisor:
    """An operation raises OperationFailed, or has happened on every replica."""

    def __init__(self, desired: Desired, replicas: int, needs: Needs, step_seconds: float) -> None:
        self._desired = desired
        self._asleep = False
        self._needs = needs
        self._step_seconds = step_seconds
        self._keepers = [Keeper(f"r{i}", self._new_life, self._settled, self._publish) for i in range(replicas)]
        self._placing, self._operating = asyncio.Lock(), asyncio.Lock()
        self._certain = asyncio.Event()  # clear while the desired state may be about to change
        self._certain.set()
        self._progress: Progress | None = None
        self._revision = 0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Does not return."""
        await asyncio.gather(*(keeper.run() for keeper in self._keepers))

    async def watch(self, seen: int) -> tuple[int, ClusterState]:
        """Waits for a revision after `seen`."""
        while self._revision <= seen:
            await self._changed.wait()
        spec, replicas = self._desired.spec, [keeper.describe(self._desired, self._asleep) for keeper in self._keepers]
        measured = [each.kv_cache_tokens for each in replicas if each.version == spec.version and each.kv_cache_tokens]
        return self._revision, ClusterState(
            epoch=self._desired.epoch,
            version=spec.version,
            quantize=spec.weights.scheme.name,
            dtype=spec.weights.dtype,
            vocab_size=spec.weights.architecture.vocab_size,
            max_model_len=spec.max_model_len,
            kv_cache_tokens=min(measured, default=spec.kv_cache_tokens),
            max_running=spec.max_running,
            replicas=tuple(replicas),
            asleep=self._asleep,
            progress=self._progress,
        )

    async def revision(self) -> int:
        return self._revision

    async def change(self, desired: Desired, draining: Draining) -> RankResults:
        """A cluster that sleeps only stages the weights, and starts them as it wakes."""
        async with self._operation() as replicas:
            return await self._move(replicas, desired, self._asleep, draining)

    async def sleep(self, draining: Draining, keep_weights: bool) -> RankResults:
        async with self._operation() as replicas:
            return [] if self._asleep else await self._move(replicas, self._desired, True, draining, keep_weights)

    async def wake(self, draining: Draining) -> RankResults:
        async with self._operation() as replicas:
            return await self._move(replicas, self._desired, False, draining) if self._asleep else []

    async def flush_cache(self) -> RankResults:
        async with self._operation() as replicas:
            return await self._each(replicas, methods.FlushCache())

    async def checksum(self) -> RankResults:
        async with self._operation() as replicas:
            return await self._each(self._serving(replicas), methods.Checksum())

    async def memory(self) -> RankResults:
        """Goes beside any other operation."""
        return await self._each(self._live(), methods.Memory())

    async def write_shards(self, write: methods.WriteShard) -> RankResults:
        async with self._operation() as replicas:
            return await self._each(self._serving(replicas)[:1], write)

    @contextlib.asynccontextmanager
    async def _operation(self) -> AsyncIterator[list[Replica]]:
        """Gives the replicas that are up, once any that are loading have finished. No other operation runs."""
        async with self._operating, contextlib.AsyncExitStack() as stack:
            stack.callback(self._note, None)
            self._note(Progress("waiting for replicas"))
            held: list[Replica] = []
            while waiting := [replica for replica in self._live() if replica not in held]:
                await stack.enter_async_context(waiting[0].lock)
                held.append(waiting[0])
            if not (replicas := self._live()):
                raise OperationFailed("No replica is running. Try again when one has started.", conflict=True)
            yield replicas

    async def _move(
        self, replicas: list[Replica], desired: Desired, asleep: bool, draining: Draining, keep_weights: bool = True
    ) -> RankResults:
        falling_asleep = asleep and not self._asleep
        move = Move(replicas, None if falling_asleep else desired, self._note)
        self._certain.clear()
        try:
            results = await move.prepare()
            if not (asleep and self._asleep):
                await move.commit(draining)
            self._desired, self._asleep = desired, asleep
            return results
        except Exception:
            self._certain.set()  # a replica that has died need not wait for the others to roll back
            keep_weights = not move.swapped  # a shard that has failed to start may be of no more use
            await move.undo()
            raise
        finally:
            self._certain.set()
            await asyncio.gather(*(self._settle(replica, keep_weights and self._asleep) for replica in replicas))

    async def _settle(self, replica: Replica, keep_standby: bool) -> None:
        try:
            await replica.settle(self._desired, keep_standby)
        except FAULTS as fault:
            replica.ranks.fail(f"it could not free its spare weights: {fault}")

    async def _each(self, replicas: list[Replica], method: methods.Method) -> RankResults:
        """Calls every rank. If some fail, the error still carries the others' results."""

        async def call(replica: Replica) -> RankResults:
            with blamed(replica):
                results = await replica.ranks.call(method, range(replica.ranks.whole), WORK_SECONDS, self._note)
            return [{"replica": replica.id, "rank": rank, "result": result} for rank, result in enumerate(results)]

        rows: RankResults = []
        failure = None
        for outcome in await asyncio.gather(*map(call, replicas), return_exceptions=True):
            if isinstance(outcome, OperationFailed):
                failure = failure or outcome
                rows += outcome.results
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                rows += outcome
        if failure:
            raise OperationFailed(failure.message, results=rows)
        return rows

    def _live(self) -> list[Replica]:
        return [
            keeper.replica for keeper in self._keepers if keeper.replica and not keeper.replica.ranks.failure.done()
        ]

    def _serving(self, replicas: list[Replica]) -> list[Replica]:
        if serving := [replica for replica in replicas if replica.current]:
            return serving
        message = "The server is asleep. Wake it first." if self._asleep else "No replica has loaded its weights."
        raise OperationFailed(message, conflict=True)

    def _new_life(self, name: str) -> Replica:
        placement: Any = GpuPlacement(self._needs, self._placing) if self._needs.gpus else CorePlacement(self._needs)
        return Replica(name, Ranks(placement, self._step_seconds), self._step_seconds, self._publish)

    async def _settled(self) -> tuple[Desired, bool]:
        while not self._certain.is_set():
            await self._certain.wait()
        return self._desired, self._asleep

    def _note(self, progress: Progress | None) -> None:
        self._progress = progress
        self._publish()

    def _publish(self) -> None:
        self._revision += 1
        self._changed.set()
        self._changed = asyncio.Event()
