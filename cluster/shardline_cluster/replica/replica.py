"""Tracks which weights a replica's ranks hold, and makes the RPCs that change them."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from shardline_cluster.replica.ranks import Ranks, ReplicaFailed
from shardline_cluster.replica.rpc import RpcFailed
from shardline_cluster.replica.stages import form_stages
from shardline_cluster.revision import ProgressTracker, Revision
from shardline_cluster.sizing.cores import Threads
from shardline_cluster.state import EpochSpec, RankState, ReplicaState
from shardline_core.errors import SetupError
from shardline_core.wire import Address
from shardline_workers.lora.adapter import Adapter
from shardline_workers.rank import rpc
from shardline_workers.rank.rpc import Held, ShardStatus, Staged

QUICK_SECONDS = 60.0  # for a call that waits for one step, beyond the step's own limit
WORK_SECONDS = 600.0  # for a load or a save to show any progress
START_SECONDS = 1800.0  # for a shard to take its device, which compiles kernels on a GPU
FAULTS = (RpcFailed, ReplicaFailed, SetupError)


class Replica:
    """Tracks a replica's weights until it restarts. Its methods raise one of FAULTS.

    Hold `lock` to change the current or the standby weights. Retired ones come and go without it.
    """

    def __init__(self, name: str, ranks: Ranks, revision: Revision) -> None:
        self.id = name
        self.ranks = ranks
        self.started = time.monotonic()
        self.lock = asyncio.Lock()
        self.current: EpochSpec | None = None
        self.standby: EpochSpec | None = None  # the next weights, or the last ones while a change may be undone
        self.running: dict[int, EpochSpec] = {}  # by epoch, the weights that have a KV cache
        self.loading: asyncio.Task[list[Staged]] | None = None  # its first load, which a forced change may cancel
        self.accepting = False
        self.has_served = False
        self._quick_seconds = QUICK_SECONDS + ranks.step_seconds
        self._revision = revision
        self._statuses: dict[int, ShardStatus] = {}
        self._staging: dict[int, EpochSpec] = {}
        self._freeing = asyncio.Lock()
        self.threads: Threads | None = None  # as `tune` last set them, if no other call has since

    @property
    def retired(self) -> dict[int, EpochSpec]:
        """Gives, by epoch, the weights that run only to finish the requests that began on them."""
        others = {each.epoch for each in (self.current, self.standby) if each}
        return {epoch: each for epoch, each in self.running.items() if epoch not in others}

    @property
    def size(self) -> int:
        """Counts the ranks that hold the current weights."""
        return _size(self.current)

    @property
    def unusable(self) -> dict[str, str]:
        """Says, by adapter id, why some rank could not load that adapter as it started."""
        statuses = (self._statuses.get(rank, ShardStatus()) for rank in range(_size(self.current)))
        return {adapter: why for status in statuses for adapter, why in status.unusable.items()}

    @property
    def in_place(self) -> bool:
        """Says whether the current weights were written over the ones before."""
        return self._statuses.get(0, ShardStatus()).in_place

    async def adopt(self, desired: EpochSpec, asleep: bool, known: Mapping[int, EpochSpec]) -> None:
        """Asks adopted ranks what they hold, and undoes what a change that was cut short had begun, with no drain.

        Any `known` weights that run beside the desired ones go on as retired weights, and all others are freed.
        """
        held = msgspec.convert(await self.call(rpc.Holdings(), range(self.ranks.usable)), list[Held])
        self._statuses = {rank: each.status for rank, each in enumerate(held)}
        for weights in (*known.values(), desired):
            if len(held) >= _size(weights) and all(weights.epoch in each.running for each in held[: _size(weights)]):
                self.running[weights.epoch] = weights
        if any(each.running for each in held) if asleep else desired.epoch not in self.running:
            raise ReplicaFailed("the supervisor died in the middle of a change of its weights")
        if asleep:
            kept = len(held) >= _size(desired) and all(desired.epoch in each.epochs for each in held[: _size(desired)])
            self.standby = desired if kept else None
        else:
            self.current = desired
            await self._restore(desired, held)
        await self.release_unused(desired, keep_standby=True)
        await self.resume()

    async def stage(self, desired: EpochSpec, progress: ProgressTracker, direct: bool = False) -> list[Staged]:
        """Loads `desired` as the standby weights."""
        if self.standby:
            self.standby = None
            await self._discard()
        staged = await self._load(desired, progress, direct)
        self.standby = desired
        return staged

    async def start_retired(self, old: EpochSpec) -> None:
        """Loads weights beside the current ones, for requests that have lost their replica. Then call `free`."""
        staged = await self._load(old, None, direct=False)
        unusable = {adapter: why for each in staged for adapter, why in each.unusable.items()}
        await self._start(old, rpc.ServeRetired(old.epoch, unusable), 1, beside=True)

    async def drain(self, seconds: float, force: bool) -> bool:
        """Stops taking sequences until `resume`. Returns whether the running ones ended in time, or were forced to."""
        self.accepting = False
        self._revision.advance()
        try:
            await self.ranks.call(rpc.Drain(), [0], seconds or 0.5)  # an idle replica still has to say so
        except RpcFailed:
            if not force:
                return False
            await self.call(rpc.Drain(force=True), [0])
        return True

    async def swap(self, overlap: bool = False) -> None:
        """Swaps the current and standby weights. They count as swapped even if it raises; a second call undoes it.

        With `overlap`, the weights that ran go on running. Without it, the replica must have been drained.
        """
        if self.ranks.usable < _size(self.standby):
            self.ranks.fail(f"rank {self.ranks.usable} died")
        self.current, self.standby, self.threads = self.standby, self.current, None
        if not overlap:
            self.running.clear()
        epoch = self.current.epoch if self.current else None
        await self._start(self.current, rpc.Swap(epoch, overlap), self.ranks.usable, beside=overlap)

    async def resume(self) -> None:
        """Has new requests go to the current weights."""
        if self.current:
            await self.call(rpc.ResumeServing(self.current.epoch, self.unusable), [0])
            self.accepting = self.has_served = True
            self._revision.advance()

    async def set_threads(self, desired: EpochSpec) -> None:
        """Changes to `desired`, which differs only in its share of the cores."""
        if self.current and self.current != desired:
            self.current = desired
            await self.tune(Threads(desired.spec.threads, desired.spec.spin))

    async def tune(self, threads: Threads) -> None:
        """Sets the current weights' threads from the next step on. It needs no lock, and changes no answer."""
        self.threads = threads
        await self._apply(rpc.Tune(*threads), self.size, self._quick_seconds)

    async def fetch_adapter(self, adapter: Adapter, progress: ProgressTracker | None) -> None:
        await self._apply(rpc.FetchAdapter(adapter), _size(self.current), WORK_SECONDS, progress)

    async def set_adapters(self, desired: EpochSpec) -> None:
        """Changes to `desired`, which differs only in its adapters. Those must have been fetched."""
        self.current, method = desired, rpc.HoldAdapters(desired.spec.adapters, self.unusable)
        await self._apply(method, _size(desired), START_SECONDS)

    async def release_unused(self, desired: EpochSpec, keep_standby: bool = False) -> None:
        """Frees what a change left over: the standby, unless it runs on as retired weights, and spare ranks."""
        if not (keep_standby and self.standby == desired and self.ranks.usable >= _size(desired)):
            self.standby = None
        await self._discard()
        await self.end_spare_ranks(desired)

    async def free(self, epochs: Iterable[int], desired: EpochSpec) -> None:
        """Frees retired weights, and ends their requests. Spare ranks stay while an operation may call them."""
        for epoch in epochs:
            del self.running[epoch]
        await self._discard()
        if not self.lock.locked():
            async with self.lock:
                await self.end_spare_ranks(desired)

    async def end_spare_ranks(self, desired: EpochSpec) -> None:
        """Ends the ranks that neither `desired` nor any weights that it holds have a use for."""
        async with self._freeing:
            wanted = max(map(_size, [desired, *self._held]))
            self.ranks.shrink(max(self.ranks.required, min(self.ranks.usable, wanted)))
        self._revision.advance()

    async def call(self, method: rpc.Method, ranks: list[int] | range) -> list[Any]:
        return await self.ranks.call(method, ranks, self._quick_seconds)

    def describe(self, base: ReplicaState, asleep: bool) -> ReplicaState:
        """Adds the ranks and their weights to `base`, which is the monitor's view of the replica."""
        statuses = [self._statuses.get(rank, ShardStatus()) for rank in range(len(self.ranks.processes))]
        ranks = tuple(
            RankState(
                rank,
                process.pid,
                process.node,
                held.device,
                held.threads,
                held.weight_bytes,
                held.budget,
                held.stage,
                held.layers,
            )
            for rank, (process, held) in enumerate(zip(self.ranks.processes, statuses, strict=True))
        )
        nodes = len({process.node_id for process in self.ranks.processes})
        retired = tuple(each.spec.version for each in self.retired.values())
        state = replace(base, ranks=ranks, nodes=nodes, address=self.ranks.address, retired=retired)
        if self.current is None:
            sleeps = base.state != "failed" and (asleep or self.has_served)
            return replace(state, state="asleep") if sleeps else state
        spec, first = self.current.spec, statuses[0]
        state = replace(
            state,
            version=spec.version,
            tp=spec.weights.tp,
            pp=spec.weights.pp,
            backend=first.backend,
            unusable_adapters=self.unusable,
        )
        if not self.has_served:
            return state
        state = replace(state, kv_cache_tokens=first.kv_cache_tokens, window_cache_tokens=first.window_cache_tokens)
        return replace(state, progress=None, state="ready" if self.accepting and not base.leaving else "draining")

    @property
    def _held(self) -> list[EpochSpec]:
        return [each for each in (self.current, self.standby, *self.running.values(), *self._staging.values()) if each]

    async def _restore(self, desired: EpochSpec, held: list[Held]) -> None:
        """Makes the running `desired` weights the ranks' current ones, with their own threads and adapters."""
        spec = desired.spec
        self._require_running_ranks()
        if any(each.current != desired.epoch for each in held[: self.size]):
            await self._apply(rpc.Swap(desired.epoch, overlap=True), self.ranks.usable, START_SECONDS)
        elif any(each.adapters != [adapter.id for adapter in spec.adapters] for each in held[: self.size]):
            for adapter in spec.adapters:
                await self.fetch_adapter(adapter, None)
            await self.set_adapters(desired)
        if self._statuses[0].threads != spec.threads:
            await self.tune(Threads(spec.threads, spec.spin))
        for epoch in self.retired:
            await self.call(rpc.ServeRetired(epoch), [0])

    async def _load(self, weights: EpochSpec, progress: ProgressTracker | None, direct: bool) -> list[Staged]:
        """Has every rank load its shard, after starting any more ranks that it needs, and links the stages."""
        epoch, spec, ranks = weights.epoch, weights.spec, range(_size(weights))
        self._staging[epoch] = weights
        try:
            await self.ranks.grow(spec.weights)
            nodes = [process.node_id for process in self.ranks.processes[: len(ranks)]]
            groups, uris = form_stages(nodes, spec.weights.tp), []
            for group in groups:
                spans = len({nodes[rank] for rank in group}) > 1
                uris += await self.call(rpc.OpenRendezvous(epoch, spec, spans), [group[0]])
            order = tuple(rank for group in groups for rank in group)
            stage = rpc.StageShard(epoch, spec, tuple(uris), direct, order)
            results = await self.ranks.call(stage, ranks, WORK_SECONDS, progress)
            if spec.weights.pp > 1:
                found = msgspec.convert(await self.call(rpc.ListenToStage(epoch), ranks), list[Address | None])
                await self.call(rpc.ConnectToStage(epoch, tuple(found[rank] for rank in order)), ranks)
        finally:
            del self._staging[epoch]
        staged = msgspec.convert(results, list[Staged])
        self._statuses |= {rank: each.status for rank, each in enumerate(staged)}
        self._revision.advance()
        return staged

    async def _start(
        self, weights: EpochSpec | None, method: rpc.Swap | rpc.ServeRetired, ranks: int, beside: bool
    ) -> None:
        """Calls a method that puts `weights` to use. To run `beside` others, they first start in the background.

        Their ranks are required from now on, but they count as running only if it succeeds.
        """
        starts = beside and weights and weights.epoch not in self.running
        if weights:
            self.running[weights.epoch] = weights
        self._require_running_ranks()
        try:
            if weights and starts:
                await self.ranks.call(rpc.StartShard(weights.epoch), range(_size(weights)), START_SECONDS)
            await self._apply(method, ranks, START_SECONDS)
        except BaseException:
            if weights:
                self.running.pop(weights.epoch, None)
            raise

    async def _discard(self) -> None:
        """Has the ranks free every shard that it no longer tracks."""
        async with self._freeing:
            self._require_running_ranks()
            keep = frozenset(each.epoch for each in self._held)
            await self._apply(rpc.Discard(keep), self.ranks.usable, self._quick_seconds)

    def _require_running_ranks(self) -> None:
        self.ranks.required = max([1, self.size, *map(_size, self.running.values())])

    async def _apply(
        self, method: rpc.Method, ranks: int, seconds: float, progress: ProgressTracker | None = None
    ) -> None:
        """Calls the first `ranks` ranks, and records what each holds afterwards."""
        results = await self.ranks.call(method, range(ranks), seconds, progress)
        self._statuses |= dict(enumerate(msgspec.convert(results, list[ShardStatus])))
        self._revision.advance()


def _size(desired: EpochSpec | None) -> int:
    return desired.spec.weights.ranks if desired else 0
