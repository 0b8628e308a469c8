"""Turns each admin command into a new desired state, and has the supervisor bring that about."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import replace

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.adoption import Adoption
from shardline_cluster.control.cancellation import Cancellation
from shardline_cluster.control.desired import DesiredState, Outcome
from shardline_cluster.control.host import Host
from shardline_cluster.control.in_flight import carrying_requests
from shardline_cluster.control.keeper import SourceKeeper
from shardline_cluster.control.planner import DeploymentPlan, OnProgress
from shardline_cluster.control.publisher import Listing, Publisher
from shardline_cluster.control.retirement import Retirement
from shardline_cluster.control.tenant import Tenant
from shardline_cluster.liveness import holder_here, watch_actor
from shardline_cluster.model.adapters import ServedAdapter
from shardline_cluster.nodes import await_release
from shardline_cluster.replica.placement import PLACEMENT_SECONDS
from shardline_cluster.rolling_update import RankResults
from shardline_cluster.service import Service
from shardline_cluster.state import ClusterState, DrainPolicy, OperationFailed, ReplicaLimits
from shardline_cluster.supervisor import Supervisor
from shardline_core.admin import commands
from shardline_core.admin.record import Progress
from shardline_core.errors import ApiError, SetupError
from shardline_core.kv_store.store import clear_store
from shardline_workers.checkpoints.saves.target import (
    ShardRecord,
    abandon_save,
    combine_checksums,
    finish_save,
)
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.lora.adapter import Adapter
from shardline_workers.rank.rpc import WriteShard

AUTOSCALE_ROOM_SECONDS = 1.0  # long enough for idle models to stop, and too short for a busy one to be held
RESCUES = 4  # the replica that rescues stranded streams may be lost too
RESCUE_SECONDS = 600  # for a rescue, beyond its drains


class Controller:
    """Performs one deployment's admin commands, one at a time apart from `rpc memory`. It starts from the ledger."""

    def __init__(self, service: Service, listing: Listing, host: Host, has_served: bool) -> None:
        self._service, self._host = service, host
        state: DesiredState = service.read("state")
        self._state, self._planner = state, state.planner
        self.operation_id, self.cancellation = "", Cancellation()  # of the command that `perform` is given
        self.supervisor = Supervisor(state.plan.desired, state.limits, state.asleep, state.config, host.commons)
        self.keeper = SourceKeeper(service, state, self.supervisor)
        self.publisher = Publisher(self.supervisor)
        self.retirement = Retirement(self.supervisor, self.publisher, service)
        self.adoption = Adoption(self.supervisor, service)
        self.adoption.begin(state)
        if state.limits.least:  # or else its requests start it, in their turn
            self.supervisor.start(state.replicas, None if has_served else PLACEMENT_SECONDS)
        self.publisher.has_served, self.publisher.changing = has_served, bool(state.pending)
        self.publisher.paused = state.paused
        self.publisher.list_models(*(plan.served for plan in (state.plan, state.pending) if plan))
        self.tenant = host.tenants[listing.id] = Tenant(listing, self.publisher, host)

    @property
    def adapters(self) -> list[str]:
        return list(self._state.plan.adapters)

    async def run(self) -> None:
        """Supervises the replicas and their sources. It ends only by raising."""
        holder = watch_actor(self._service, holder_here())
        await asyncio.gather(
            self.supervisor.run(), self.keeper.run(), self.retirement.run(), self.adoption.run(), holder
        )

    async def start_added(self, draining: DrainPolicy) -> None:
        """Makes room for the first replicas of a model that is being added, and waits until they are ready."""
        limits, desired = self._state.limits, self._state.plan.desired
        try:
            await self.tenant.claim(desired.spec, limits.least, limits, draining.seconds)
            await self.supervisor.scale(limits.least, limits, desired, draining.seconds, True, self.publisher)
        finally:
            self.tenant.release()
        await self._commit()

    async def close(self) -> None:
        """Ends the replicas of a deployment that is gone, and gives up its room."""
        await self.supervisor.stop()
        self.keeper.close()
        del self._host.tenants[self.tenant.listing.id]
        self._host.review_soon()

    def outcome_of(self, operation_id: str) -> Outcome | None:
        """Returns an interrupted operation's outcome, if it had taken effect before the last controller died."""
        applied = self._state.applied
        return applied[1] if applied and applied[0] == operation_id else None

    async def recover(self) -> None:
        """Cleans up after a controller that died: it removes a partial save, and rescues streams on new weights."""
        await self.supervisor.until_adopted()
        if self._state.saving:
            await off_loop(abandon_save, self._state.saving)
            self._state.saving = None
        if pending := self._state.pending:
            async with self._serving_both(pending, DrainPolicy(commands.DRAIN_SECONDS, force=False)):
                pass
        await self._commit()

    async def perform(self, command: commands.Command) -> Outcome:
        """Runs a command, and returns once the router has applied the new state.

        It raises SetupError or ApiError to refuse the command, and OperationFailed if the replicas could not follow.
        If it is cancelled before it takes effect, it rolls back and raises the cancellation's reason.
        """
        draining = DrainPolicy(command.drain_seconds, command.force)
        if isinstance(command, commands.Rpc):
            if command.method == "memory":
                return await self.supervisor.memory(), {}
            self._state.plan.model.weights.architecture.require_native("give a checksum")
            try:
                await self.tenant.require_replica(draining.seconds)
                return _checksums(await self.supervisor.checksum())
            finally:
                self.tenant.release()
        try:
            await self.cancellation.run(self.tenant.settle())
            self._planner.fair_bytes = self._host.fair_bytes(self.tenant.listing.id, self._state.limits)
            outcome = await self._perform(command, draining)
            self._state.applied = self.operation_id, outcome
            return outcome
        finally:
            self.tenant.release()
            await self._commit()
            await self.publisher.sync()

    def limit_retired(self, command: commands.Command) -> None:
        """Gives the requests on retired weights their deadline, if a command with nothing else to do is forced."""
        self.supervisor.retired.limit(DrainPolicy(command.drain_seconds, command.force))

    async def _perform(self, command: commands.Command, draining: DrainPolicy) -> Outcome:
        """Runs a command. Load, update, quantize, reshard and rollback share the code after the `match`."""
        now, cancellable = self._state.plan, self.cancellation.run
        match command:
            case commands.TakeOver():
                return [], {}
            case commands.Pause() | commands.Resume():
                self.publisher.paused = self._state.paused = isinstance(command, commands.Pause)
                return [], {}
            case commands.Save():
                await cancellable(self.tenant.require_replica(draining.seconds))
                return await self._save(command)
            case commands.FlushCache():
                results = await cancellable(self.supervisor.flush_cache())
                if store := now.desired.spec.kv_store:  # the ranks clear it too, but there may be none
                    await cancellable(off_loop(clear_store, store))
                return results, {}
            case commands.Sleep():
                keep_weights = bool(now.share.gpu) or not await cancellable(off_loop(self._source_is_readable))
                async with self.publisher.change():
                    return await cancellable(self.supervisor.sleep(draining, keep_weights)), {}
            case commands.Wake():
                async with self.publisher.change():
                    return _loaded(await cancellable(self.supervisor.wake(draining)))
            case commands.Scale():
                return await self._scale(ReplicaLimits.parse(command.replicas, self._state.limits.prefill), draining)
            case commands.Autoscale():
                return await self._autoscale(command.replicas, draining)
            case commands.AddAdapter():
                names = self.tenant.listing.settings.model_names
                adapters = await cancellable(off_loop(self._planner.add_adapter, now, command, names))
                return await self._set_adapters(adapters, (adapters[command.name].adapter,), draining)
            case commands.RemoveAdapter():
                return await self._set_adapters(self._planner.remove_adapter(now, command.name), (), draining)
            case commands.Reshard(tp=tp, pp=pp) if now.share.gpu and self._host.commons.several:
                weights = now.desired.spec.weights
                resharded = replace(
                    now.desired.spec, weights=replace(weights, tp=tp or weights.tp, pp=pp or weights.pp)
                )
                await cancellable(self._claim(resharded, draining))
                await cancellable(off_loop(await_release))  # since the planner counts the GPUs that Ray has free
        cluster = self.supervisor.describe()
        held = any(rank.weight_bytes for replica in cluster.replicas for rank in replica.ranks)
        if cluster.asleep and held and not await cancellable(off_loop(self._source_is_readable)):
            raise OperationFailed(
                "The server is asleep, and holds the only copy of its weights, since their source has changed or gone. "
                "A change that failed would lose them. Wake it first.",
                conflict=True,
            )
        if isinstance(command, commands.UpdateWeights):
            memory, remote = await cancellable(self.keeper.take_update(command.memory or ""))
            plan = await cancellable(off_loop(self._planner.update, now, memory, remote))
        else:
            with self._showing_progress() as on_progress:
                plan = await cancellable(off_loop(self._make_plan, command, cluster, on_progress))
        plan = await cancellable(off_loop(self._planner.carry_adapters, now, plan))
        async with carrying_requests(self.publisher, now, plan, command):
            outcome = await self._change(plan, draining)
        self._state.previous = now
        return outcome

    @contextlib.contextmanager
    def _showing_progress(self) -> Iterator[OnProgress]:
        """Gives a planner's thread a way to report. It may outlive a cancel, so its later reports are dropped."""
        loop, waiting = asyncio.get_running_loop(), True

        def show(progress: Progress) -> None:
            if waiting:
                self.supervisor.show_progress(progress)

        def on_progress(stage: str, done: int, total: int) -> None:
            loop.call_soon_threadsafe(show, Progress(stage, done, total))

        try:
            yield on_progress
        finally:
            waiting = False
            self.supervisor.show_progress(None)

    def _make_plan(self, command: commands.Command, cluster: ClusterState, on_progress: OnProgress) -> DeploymentPlan:
        match command:
            case commands.LoadModel():
                return self._planner.load(self._state.plan, command, on_progress)
            case commands.Quantize():
                return self._planner.quantize(self._state.plan, command.scheme, command.calibrate, on_progress)
            case commands.Reshard():
                return self._planner.reshard(self._state.plan, command, cluster)
            case commands.Rollback() if self._state.previous:
                return self._planner.roll_back(self._state.plan, self._state.previous, cluster)
        raise OperationFailed("Nothing has changed since the server started, so there is nothing to roll back.", True)

    async def _claim(self, spec: ReplicaSpec, draining: DrainPolicy) -> None:
        """Gets room for the replicas to change to `spec`."""
        await self.tenant.claim(spec, max(self.supervisor.decoders, 1), self._state.limits, draining.seconds)

    async def _change(self, plan: DeploymentPlan, draining: DrainPolicy) -> Outcome:
        """Saves `plan` as pending, and has the supervisor roll the replicas to it."""
        await self.cancellation.run(self._claim(plan.desired.spec, draining))
        await self.cancellation.run(self.tenant.require_replica(draining.seconds))
        self._state.pending = plan
        await self._commit()  # before any rank serves the epoch, so that a restarted controller never uses it again
        async with self._serving_both(plan, draining):
            results = await self.cancellation.run(self.supervisor.change(plan.desired, draining, self.publisher))
            self._state.plan = plan
        return _loaded(results)

    @contextlib.asynccontextmanager
    async def _serving_both(self, plan: DeploymentPlan, draining: DrainPolicy) -> AsyncIterator[None]:
        """Publishes the old and new models during a change, then finishes the streams whose epoch has no replica."""
        both = {each.desired.epoch: each for each in (self._state.plan, plan)}
        self.publisher.list_models(*(each.served for each in both.values()))
        async with self.publisher.change():
            try:
                yield
            finally:
                await self._rescue(both, DrainPolicy(max(draining.seconds, 1), force=False))
                self._state.pending = None
                self.publisher.list_models(self._state.plan.served)
                await self.retirement.free_unused()

    async def _rescue(self, plans: dict[int, DeploymentPlan], draining: DrainPolicy) -> None:
        """Has a replica serve the streams whose epoch has lost its last replica, since no other weights may."""
        for _ in range(RESCUES):
            if not (epochs := (await self.publisher.sync()).stranded & plans.keys()) or self._state.asleep:
                return
            try:
                async with asyncio.timeout(RESCUE_SECONDS + 2 * draining.seconds):
                    await self.supervisor.serve_stranded(plans[min(epochs)].desired, draining)
            except OperationFailed:
                continue
            except TimeoutError:
                return

    async def _set_adapters(
        self, adapters: dict[str, ServedAdapter], new: tuple[Adapter, ...], draining: DrainPolicy
    ) -> Outcome:
        """Switches all adapter names at once, and frees a removed one when its requests end or at a later change."""
        before = self._state.plan
        if new:
            await self.cancellation.run(self.tenant.require_replica(draining.seconds))
        plan = before.with_adapters(adapters, before.desired.spec.adapters)
        await self.cancellation.run(self.supervisor.set_adapters(plan.desired, new))
        outcome: Outcome = [], {"adapter": new[0].id} if new else {}
        await self._list_adapters(plan, (self.operation_id, outcome))
        try:
            seconds = 0 if self.publisher.paused else draining.seconds  # no request would end, and a resume would wait
            used = await self.cancellation.run(self.publisher.drain_adapters(seconds, force=False))
        except ApiError:  # it was cancelled. The ranks still hold the earlier adapters, so only the names go back
            await self._list_adapters(plan.with_adapters(before.adapters, plan.desired.spec.adapters), None)
            await self._free_adapters(await self.publisher.drain_adapters(0, force=False))
            raise
        await self._free_adapters(used and await self.publisher.drain_adapters(0, draining.force))
        return outcome

    async def _list_adapters(self, plan: DeploymentPlan, applied: tuple[str, Outcome] | None) -> None:
        """Gives the router the plan's adapter names. They hold from here on, even if the controller dies."""
        self._state.plan, self._state.applied = plan, applied
        await self._commit()
        self.publisher.list_models(plan.served)

    async def _free_adapters(self, used: frozenset[str]) -> None:
        """Has the ranks drop the adapters that have no name, apart from those whose ids are `used` by requests."""
        plan = self._state.plan
        freed = plan.with_adapters(plan.adapters, (each for each in plan.desired.spec.adapters if each.id in used))
        if len(freed.desired.spec.adapters) < len(plan.desired.spec.adapters):
            with contextlib.suppress(OperationFailed):
                await self.supervisor.set_adapters(freed.desired, ())
                self._state.plan = freed

    async def _scale(self, limits: ReplicaLimits, draining: DrainPolicy) -> Outcome:
        plan = await self.cancellation.run(off_loop(self._planner.scale, self._state.plan, limits))
        count = limits.clamp(self.supervisor.decoders)
        await self.cancellation.run(self.tenant.claim(plan.desired.spec, count, limits, draining.seconds))
        if plan.desired.epoch != self._state.plan.desired.epoch:
            await self._change(plan, draining)
        count = limits.clamp(self.supervisor.decoders)
        scaling = self.supervisor.scale(count, limits, plan.desired, draining.seconds, True, self.publisher)
        await self.cancellation.run(scaling)
        self._state.plan = plan
        return [], {"replicas": count}

    async def _autoscale(self, wanted: int, draining: DrainPolicy) -> Outcome:
        """Moves toward `wanted` replicas, as far as idle models can make room. It neither starts nor stops a model."""
        limits, desired, now = self._state.limits, self._state.plan.desired, self.supervisor.decoders
        count = max(limits.clamp(wanted), 1) if now else 0
        while count > now:
            try:
                await self.cancellation.run(self.tenant.claim(desired.spec, count, limits, AUTOSCALE_ROOM_SECONDS))
                break
            except (SetupError, OperationFailed):
                count = (count + now) // 2
        await self.cancellation.run(
            self.supervisor.scale(count, limits, desired, draining.seconds, False, self.publisher)
        )
        return [], {"replicas": count}

    async def _commit(self) -> None:
        """Writes the desired state to the ledger, and holds on to its sources."""
        state, cluster = self._state, self.supervisor.describe()
        state.limits, state.replicas, state.asleep = cluster.limits, len(cluster.decoders), cluster.asleep
        await off_loop(self._service.write, "state", self._state)
        await self.adoption.save()
        await self.keeper.follow()

    def _source_is_readable(self) -> bool:
        """Says whether the weights and adapters can be read again, so that sleeping CPU ranks may drop them."""
        with contextlib.suppress(SetupError):
            self._state.plan.model.weights.source.check_unchanged()
            self._planner.carry_adapters(self._state.plan, self._state.plan)
            return True
        return False

    async def _save(self, command: commands.Save) -> Outcome:
        began, model, weights = time.monotonic(), self._state.plan.model, self._state.plan.desired.spec.weights
        request = await self.cancellation.run(off_loop(self._planner.begin_save, self._state.plan, command))
        self._state.saving = replace(request, key=None)
        try:
            await self._commit()
            rows = await self.cancellation.run(self.supervisor.write_shards(WriteShard(request)))
            records = msgspec.convert([row["result"] for row in rows], list[ShardRecord])
            saved = await off_loop(finish_save, request, weights, model.files, records)
        except Exception:
            await off_loop(abandon_save, request)
            raise
        finally:
            self._state.saving = None
        speed = saved.bytes / (time.monotonic() - began) / 1e9
        results = [
            {"replica": rows[0]["replica"], "rank": record.rank, "files": list(record.files), "bytes": record.bytes}
            for record in records
        ]
        return results, {"target": saved.target, "bytes": saved.bytes, "gb_per_second": speed}


def _loaded(results: RankResults) -> Outcome:
    """Summarizes a load. The speed is that of all ranks together."""
    if not results:
        return [], {}
    read, seconds = sum(row["read_bytes"] for row in results), max(row["seconds"] for row in results)
    peak = max(row["peak_memory_bytes"] for row in results)
    return results, {"read_bytes": read, "gb_per_second": read / seconds / 1e9, "peak_memory_bytes": peak}


def _checksums(rows: RankResults) -> Outcome:
    shards: dict[str, list[dict[str, int]]] = {}
    for row in rows:
        shards.setdefault(row["replica"], []).append(row["result"])
    whole = {replica: combine_checksums(parts) for replica, parts in shards.items()}
    results = [
        row | {"result": {"checksum": whole[row["replica"]], "shard": combine_checksums([row["result"]])}}
        for row in rows
    ]
    if len(set(whole.values())) > 1:
        raise OperationFailed(f"The replicas' weights differ: {whole}. Load them again.", results=results)
    return results, {"checksum": results[0]["result"]["checksum"]}
