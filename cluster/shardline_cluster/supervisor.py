"""Keeps the replicas running in the desired state, and changes them as the controller asks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from shardline_cluster.blocking import uninterrupted
from shardline_cluster.replica.placement import Commons, ReplicaConfig
from shardline_cluster.replica.record import ReplicaRecord
from shardline_cluster.replica.replica import FAULTS, Replica
from shardline_cluster.replica_set import ReplicaMonitor, ReplicaSet
from shardline_cluster.retired import RetiredEpochs
from shardline_cluster.revision import ProgressTracker, Revision
from shardline_cluster.rolling_update import RankResults, RollingUpdate, call_every_rank, change_adapters, fits_beside
from shardline_cluster.state import ClusterState, DrainPolicy, EpochSpec, OperationFailed, ReplicaLimits
from shardline_core.admin.record import Progress
from shardline_workers.lora.adapter import Adapter
from shardline_workers.rank import rpc

RESTART_SECONDS = 60
ASLEEP = "The server is asleep. Wake it first."
LEAST_HANDOVER_SECONDS = 1.0  # even with no time to drain, the router must hear that a replica is leaving


class Router(Protocol):
    """Gives the supervisor what it needs to know from the router."""

    async def await_unused(self, replicas: set[str]) -> None:
        """Returns once the router has applied the present state, and no sequence runs on or fetches from these."""

    async def needs_present_weights(self) -> bool:
        """Says whether any open request is to finish on the weights that a change replaces."""


class Supervisor:
    """Runs one operation at a time on the replicas. Each succeeds on all of them, or raises OperationFailed.

    One that is cancelled is undone first. If it has already taken effect, it returns as usual.
    """

    def __init__(
        self, desired: EpochSpec, limits: ReplicaLimits, asleep: bool, config: ReplicaConfig, commons: Commons
    ) -> None:
        self.revision = Revision()  # advances whenever `describe` may have changed
        self._set = ReplicaSet(desired, asleep, config, commons, self.revision)
        self.retired = RetiredEpochs(self._set)
        self.limits, self._config = limits, config
        self._progress = ProgressTracker(self.revision)
        self.source_faults: tuple[str, ...] = ()  # the controller's SourceKeeper sets them

    @property
    def monitors(self) -> list[ReplicaMonitor]:
        return list(self._set)

    @property
    def decoders(self) -> int:
        """Counts the replicas that `limits` bound, which leaves the prefill replicas out."""
        return len(self._set.of_role("decode"))

    @property
    def desired(self) -> EpochSpec:
        return self._set.desired

    @property
    def asleep(self) -> bool:
        return self._set.asleep

    def start(self, replicas: int, placement_seconds: float | None) -> None:
        """Starts replicas, and does not wait for them. With None, they wait for room for as long as it takes."""
        for monitor in self._set.grow_to(self.limits.by_role(replicas)):
            monitor.placement_seconds = placement_seconds
        self.revision.advance()

    def adopt(self, records: list[ReplicaRecord], replicas: int, pending: EpochSpec | None) -> None:
        """Takes over a dead supervisor's replicas, until so many decode. It was changing them to `pending`, if any."""
        self._set.adopt(records, self.limits.by_role(replicas), [*self.retired.weights, *filter(None, [pending])])

    async def until_adopted(self) -> None:
        """Waits until each adopted replica has answered or failed, and retires any other weights that they run."""
        await self.revision.until(lambda: not any(monitor.adopting for monitor in self._set))
        self.retired.add(*(weights for replica in self._set.live() for weights in replica.retired.values()))

    async def stop(self) -> None:
        """Ends every replica at once. The caller has seen to their requests."""
        await uninterrupted(asyncio.gather(*map(self._set.remove, self._set)))
        self.revision.advance()

    async def run(self) -> None:
        """Watches the replicas and the nodes. It ends only by raising."""
        await asyncio.gather(self._set.watch(), self._set.checker.watch("GPU" if self._config.gpus else "CPU"))

    def show_progress(self, progress: Progress | None) -> None:
        """Reports the progress of an operation that has not reached the replicas yet."""
        self._progress.set(progress)

    def describe(self) -> ClusterState:
        spec, replicas = self._set.desired.spec, [monitor.describe() for monitor in self._set]
        measured = [each.kv_cache_tokens for each in replicas if each.version == spec.version and each.kv_cache_tokens]
        return ClusterState(
            epoch=self._set.desired.epoch,
            version=spec.version,
            source=spec.weights.source.describe(),
            quantize=spec.weights.scheme.name,
            calibrated=spec.weights.scheme.calibrated,
            dtype=spec.weights.dtype,
            kv_dtype=spec.weights.kv_dtype,
            model_impl=spec.weights.architecture.model_impl,
            lacks=spec.weights.architecture.lacks,
            vocab_size=spec.weights.architecture.vocab_size,
            max_model_len=min([spec.max_model_len, *measured]),
            kv_cache_tokens=min(measured, default=spec.context_tokens),
            window=spec.window,
            max_running=spec.max_running,
            replicas=tuple(replicas),
            min_replicas=self.limits.least,
            max_replicas=self.limits.most,
            prefill_replicas=self.limits.prefill,
            asleep=self._set.asleep,
            progress=self._progress.current,
            retired=self.retired.describe(),
            node_faults=tuple(self._set.checker.faults.values()),
            source_faults=self.source_faults,
        )

    async def change(self, desired: EpochSpec, draining: DrainPolicy, router: Router) -> RankResults:
        """Rolls every replica to `desired`. While asleep it only stages the weights, which start at the wake."""
        if self.retired.weights and not await fits_beside(self._set.live(), desired):
            self._progress.set(Progress("waiting for requests on earlier weights"))
            try:
                await self.retired.drain(draining)
            finally:
                self._progress.set(None)
        async with self._operation(draining.force) as replicas:
            return await self._roll(replicas, desired, self._set.asleep, draining, router=router)

    async def sleep(self, draining: DrainPolicy, keep_weights: bool) -> RankResults:
        if not self.monitors:
            return self._set_asleep(True)
        async with self._operation() as replicas:
            if self._set.asleep:
                return []
            return await self._roll(replicas, self._set.desired, True, draining, keep_weights)

    async def wake(self, draining: DrainPolicy) -> RankResults:
        if not self.monitors:
            return self._set_asleep(False)
        async with self._operation() as replicas:
            return await self._roll(replicas, self._set.desired, False, draining) if self._set.asleep else []

    async def serve_stranded(self, desired: EpochSpec, draining: DrainPolicy) -> None:
        """Has one replica swap to `desired`, take the streams that wait for that epoch, and swap back."""
        await self._await_restarts(len(self._set))  # one that has just restarted has nothing to drain
        async with self._operation() as replicas:
            replica = max(replicas, key=lambda replica: replica.started)
            update = RollingUpdate([replica], desired, self._progress)
            try:
                await update.prepare()
                await update.commit(draining)
            finally:
                await uninterrupted(update.undo(draining))
                if update.overlapped:
                    self.retired.add(desired)
                await uninterrupted(self._release_unused(replica, False))

    async def scale(
        self, count: int, limits: ReplicaLimits, desired: EpochSpec, seconds: float, wait: bool, router: Router
    ) -> None:
        """Adds or removes replicas, until `count` decode. `desired` has each rank's new share of the cores.

        A replica gets `seconds` to hand its sequences over, or to be placed. Without `wait`, new replicas are left to
        start when they can.
        """
        if self._set.asleep:
            raise OperationFailed(ASLEEP, conflict=True)
        wanted = limits.by_role(count)
        before, leaving = self._set.desired, self._set.choose_removals(wanted)
        self._progress.set(Progress("draining") if leaving else None)
        joining: list[ReplicaMonitor] = []
        try:
            await self._hand_over(leaving, seconds, router)
            await self._set_threads(desired, [monitor for monitor in self._set if monitor not in leaving])
            joining = self._set.grow_to(wanted)
            if wait:
                await self._await_ready(joining, seconds)
        except BaseException:
            await uninterrupted(self._undo_scaling(leaving, joining, before, seconds, router))
            raise
        finally:
            self._progress.set(None)
        self.limits = limits
        await uninterrupted(asyncio.gather(*map(self._set.remove, leaving)))

    async def set_adapters(self, desired: EpochSpec, new: tuple[Adapter, ...]) -> None:
        """Changes to `desired`, which differs only in its adapters. The ranks first load the `new` ones."""
        if not self.monitors:
            self._set.desired = desired
            return
        async with self._operation() as replicas:
            # An adapter can be removed when no rank holds weights, or it could stand in the way of loading others.
            serving = self._serving(replicas) if new or any(each.current or each.standby for each in replicas) else []
            if desired == self._set.desired and not new:
                return
            self._set.stable.clear()
            try:
                await change_adapters(serving, self._set.desired, desired, new, self._progress)
                self._set.desired = desired
            finally:
                self._set.stable.set()

    async def flush_cache(self) -> RankResults:
        if not self.monitors:
            return []
        async with self._operation() as replicas:
            return await call_every_rank(replicas, rpc.FlushCache())

    async def checksum(self) -> RankResults:
        async with self._operation() as replicas:
            return await call_every_rank(self._serving(replicas), rpc.Checksum(), self._progress)

    async def memory(self) -> RankResults:
        """Reports each rank's memory use. It may run during another operation."""
        return await call_every_rank(self._set.live(), rpc.Memory())

    async def write_shards(self, write: rpc.WriteShard) -> RankResults:
        async with self._operation() as replicas:
            return await call_every_rank(self._serving(replicas)[:1], write, self._progress)

    def _set_asleep(self, asleep: bool) -> RankResults:
        """Sleeps or wakes with no replica, which only decides whether a request may start one."""
        self._set.asleep = asleep
        self.revision.advance()
        return []

    @contextlib.asynccontextmanager
    async def _operation(self, force: bool = False) -> AsyncIterator[list[Replica]]:
        """Locks and yields the replicas that are up, once any that are loading have finished or been forced to stop."""
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._progress.set, None)
            self._progress.set(Progress("waiting for replicas"))
            await self._await_restarts(1)
            held: list[Replica] = []
            while waiting := [replica for replica in self._set.live() if replica not in held]:
                if force and waiting[0].loading:
                    waiting[0].loading.cancel()
                await stack.enter_async_context(waiting[0].lock)
                held.append(waiting[0])
            if not (replicas := self._set.live()):
                raise OperationFailed("No replica is running. Try again when one has started.", conflict=True)
            try:
                yield replicas
            finally:
                for replica in replicas:  # retired weights may have been freed meanwhile
                    await uninterrupted(replica.end_spare_ranks(self._set.desired))

    async def _roll(
        self,
        replicas: list[Replica],
        desired: EpochSpec,
        asleep: bool,
        draining: DrainPolicy,
        keep_weights: bool = True,
        router: Router | None = None,
    ) -> RankResults:
        """Runs a rolling update to `desired`, or into or out of sleep, and rolls it back if it fails."""
        before, falling_asleep = self._set.desired, asleep and not self._set.asleep
        update = RollingUpdate(replicas, None if falling_asleep else desired, self._progress)
        self._set.stable.clear()
        try:
            nodes = [process.node_id for replica in replicas for process in replica.ranks.processes]
            await self._set.checker.require(nodes, desired.spec.weights.source)
            results = await update.prepare(every_adapter=desired != self._set.desired)  # a wake may lack one
            if not (asleep and self._set.asleep):
                # Writing in place takes a drain, which is immediate if no request needs the weights that run.
                asked = router if update.in_place and update.overlaps and not self.retired.weights else None
                await update.commit(draining, idle=asked is not None and not await asked.needs_present_weights())
            self._set.desired, self._set.asleep = desired, asleep
            self._set.checker.source = desired.spec.weights.source
            in_place = {replica.id: replica.in_place for replica in update.swapped}
            return [row | {"in_place": in_place.get(row["replica"], False)} for row in results]
        except BaseException as error:
            self._set.stable.set()  # a replica that has died need not wait for the others to roll back
            # A shard that has failed to start may be of no more use.
            keep_weights = not update.swapped or isinstance(error, asyncio.CancelledError)
            await uninterrupted(update.undo(draining))
            raise
        finally:
            self._set.stable.set()
            if update.overlapped:
                self.retired.add(before, desired)
            if self._set.desired is desired is not before:  # a change that fails ends no request
                self.retired.limit(draining)
            releases = [self._release_unused(replica, keep_weights and self._set.asleep) for replica in replicas]
            await uninterrupted(asyncio.gather(*releases))

    async def _release_unused(self, replica: Replica, keep_standby: bool) -> None:
        try:
            await replica.release_unused(self._set.desired, keep_standby)
        except FAULTS as fault:
            replica.ranks.fail(f"it could not free its spare weights: {fault}")

    async def _hand_over(self, monitors: list[ReplicaMonitor], seconds: float, router: Router) -> None:
        """Has the router move the sequences off replicas that are to be removed. Any left after `seconds` fail over."""
        for monitor in monitors:
            monitor.leaving = True
        if serving := {monitor.name for monitor in monitors if monitor.serves}:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(router.await_unused(serving), max(seconds, LEAST_HANDOVER_SECONDS))

    async def _undo_scaling(
        self,
        leaving: list[ReplicaMonitor],
        joining: list[ReplicaMonitor],
        before: EpochSpec,
        seconds: float,
        router: Router,
    ) -> None:
        for monitor in leaving:
            monitor.leaving = False
        await self._hand_over(joining, seconds, router)
        await asyncio.gather(*map(self._set.remove, joining))
        await self._set_threads(before, [monitor for monitor in self._set if monitor.serves])

    async def _set_threads(self, desired: EpochSpec, monitors: list[ReplicaMonitor]) -> None:
        if desired == self._set.desired:
            return
        self._set.desired = desired
        for replica in filter(None, [monitor.replica for monitor in monitors]):
            async with replica.lock:
                try:
                    await replica.set_threads(desired)
                except FAULTS as fault:
                    replica.ranks.fail(f"it could not take its new share of the cores: {fault}")

    async def _await_ready(self, monitors: list[ReplicaMonitor], placement_seconds: float) -> None:
        for monitor in monitors:
            monitor.placement_seconds = max(placement_seconds, 1)
        self._progress.set(Progress("starting replicas"))
        await self.revision.until(lambda: any(each.error for each in monitors) or all(each.serves for each in monitors))
        for monitor in monitors:
            if monitor.error:
                raise OperationFailed(f"Replica {monitor.name} could not start: {monitor.error}")
            for why in monitor.replica.unusable.values() if monitor.replica else ():
                raise OperationFailed(f"Replica {monitor.name} could not load an adapter: {why}")

    async def _await_restarts(self, live: int) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.revision.until(lambda: len(self._set.live()) >= live), RESTART_SECONDS)

    def _serving(self, replicas: list[Replica]) -> list[Replica]:
        if serving := [replica for replica in replicas if replica.current]:
            return serving
        raise OperationFailed(ASLEEP if self._set.asleep else "No replica has loaded its weights.", conflict=True)
