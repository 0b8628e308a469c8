"""Changes all replicas' weights or adapters while they serve. Each change is all or nothing."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from shardline_cluster.blocking import uninterrupted
from shardline_cluster.replica.replica import FAULTS, WORK_SECONDS, Replica
from shardline_cluster.replica.rpc import RpcFailed
from shardline_cluster.revision import ProgressTracker
from shardline_cluster.sizing.nodes import GIB, RANK_OVERHEAD_BYTES
from shardline_cluster.state import DrainPolicy, EpochSpec, OperationFailed
from shardline_core.admin.commands import DRAIN_SECONDS
from shardline_core.admin.record import Progress
from shardline_workers.lora.adapter import Adapter
from shardline_workers.rank.rpc import Memory, MemoryUse, Method

T = TypeVar("T")

RankResults = list[dict[str, Any]]


class RollingUpdate:
    """Moves replicas to `target` in two phases, or puts them to sleep if it is None.

    The caller holds the replicas' locks. It calls `prepare` and `commit`, and `undo` if either raises or is
    cancelled.
    """

    def __init__(self, replicas: Sequence[Replica], target: EpochSpec | None, progress: ProgressTracker) -> None:
        self._replicas = replicas
        self._target = target
        self._progress = progress
        self.swapped: list[Replica] = []
        self.overlaps = False  # the old weights can run on beside the new ones, so nothing drains. `prepare` decides it
        self.in_place = True  # every rank can write the new weights over its old ones. `prepare` decides that too
        self.overlapped = False  # some replica runs both versions

    async def prepare(self, every_adapter: bool = False) -> RankResults:
        """Stages and verifies the target on every rank, beside the weights that serve."""
        target = self._target
        replicas = [replica for replica in self._replicas if target is None or replica.standby != target]
        if shortage := await _memory_shortage(replicas, target):
            raise OperationFailed(shortage, conflict=True)
        if target is None:
            return []
        self.overlaps = await fits_beside(replicas, target)
        self._progress.set(Progress("loading"))
        staged = await self._while_all_live([self._stage(replica, target, every_adapter) for replica in replicas])
        return [row for rows in staged for row in rows]

    async def commit(self, draining: DrainPolicy, idle: bool = False) -> None:
        """Swaps one replica at a time, so that the others serve if it drains. Each keeps its old weights as standby.

        With `idle`, a replica drains even if it need not, unless it turns out to have a request to finish.
        """
        for done, replica in enumerate(self._replicas):
            waiting = [each for each in self._replicas if each not in self.swapped]
            self._check_alive(waiting)
            if not (overlap := self.overlaps and replica.current is not None):
                self._progress.set(Progress(f"draining {replica.id}", done, len(self._replicas)))
                await self._while_all_live([self._drain(replica, draining)], waiting)
            elif idle:
                with reporting_faults(replica):
                    overlap = not await replica.drain(0, force=False)
            self._progress.set(Progress(f"swapping {replica.id}", done, len(self._replicas)))
            self.swapped.append(replica)
            self.overlapped |= overlap
            with reporting_faults(replica, new_source=True):
                await replica.swap(overlap)
                await replica.resume()
        self._check_alive(())

    async def undo(self, draining: DrainPolicy) -> None:
        """Swaps the old weights back in, and restarts any replica that cannot.

        Requests that began on the new weights finish on them. If the replica must drain for that, they have a deadline,
        which only `force` makes shorter than the default.
        """
        self._progress.set(Progress("rolling back"))
        seconds = draining.seconds if draining.force else max(draining.seconds, DRAIN_SECONDS)
        for replica in sorted(self._replicas, key=lambda replica: replica.accepting):  # those out of service first
            try:
                if replica in self.swapped:
                    if not (overlap := self.overlaps and replica.standby is not None):
                        await replica.drain(seconds, force=True)
                    self.overlapped |= overlap
                    await replica.swap(overlap)
                await replica.resume()
            except FAULTS as fault:
                replica.ranks.fail(f"it could not roll back: {fault}")

    async def _stage(self, replica: Replica, target: EpochSpec, every_adapter: bool) -> RankResults:
        with reporting_faults(replica, new_source=True):
            staged = await replica.stage(target, self._progress)
        self.in_place &= all(each.in_place for each in staged)
        for rank, each in enumerate(staged if every_adapter else ()):
            for why in each.unusable.values():
                raise OperationFailed(
                    f"Replica {replica.id}: rank {rank} could not load an adapter: {why}", refused=True
                )
        return [
            {
                "replica": replica.id,
                "rank": rank,
                "read_bytes": each.read_bytes,
                "seconds": each.seconds,
                "gb_per_second": each.read_bytes / each.seconds / 1e9,
                "peak_memory_bytes": each.peak_bytes,
                "memory_growth_bytes": each.growth_bytes,
            }
            for rank, each in enumerate(staged)
        ]

    async def _drain(self, replica: Replica, draining: DrainPolicy) -> None:
        with reporting_faults(replica):
            if not await replica.drain(draining.seconds, draining.force):
                raise OperationFailed(
                    f"Replica {replica.id} still had requests running after drain_seconds, {draining.seconds:g} s. "
                    "Allow it longer, or end them with force.",
                    conflict=True,
                )

    async def _while_all_live(self, work: Sequence[Awaitable[T]], unswapped: Sequence[Replica] = ()) -> list[T]:
        """Runs `work` concurrently, and cancels it at the first error or when any replica fails.

        The death of a rank that is joining an `unswapped` replica also cancels it.
        """
        tasks = [asyncio.ensure_future(each) for each in work]
        together = asyncio.gather(*tasks)
        ends: list[asyncio.Future[Any]] = [together, *(replica.ranks.failure for replica in self._replicas)]
        ends += [replica.ranks.spare_failure for replica in unswapped if replica.standby]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            self._check_alive(unswapped)
            return together.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(together, *tasks, return_exceptions=True)

    def _check_alive(self, unswapped: Sequence[Replica]) -> None:
        for replica in self._replicas:
            if replica.ranks.failure.done():
                raise OperationFailed(f"Replica {replica.id}: {replica.ranks.failure.result()}")
            if replica in unswapped and replica.standby and replica.ranks.spare_failure.done():
                raise OperationFailed(f"Replica {replica.id}: {replica.ranks.spare_failure.result()}")


async def fits_beside(replicas: Sequence[Replica], target: EpochSpec) -> bool:
    """Says whether the target's weights and its whole KV cache fit beside all that the replicas run.

    On a GPU they never do, since the KV cache has taken the memory that the weights left free.
    """
    return target.spec.weights.device == "cpu" and not await _memory_shortage(replicas, target, with_cache=True)


async def _memory_shortage(
    replicas: Sequence[Replica], target: EpochSpec | None, with_cache: bool = False
) -> str | None:
    """Names a host, if any, that lacks memory for the target's weights and for the weights that leave its GPUs."""
    needed: Counter[str] = Counter()
    available: dict[str, int] = {}
    for replica in replicas:
        processes = replica.ranks.processes[: replica.ranks.usable]
        with reporting_faults(replica):
            uses = msgspec.convert(await replica.call(Memory(), range(len(processes))), list[MemoryUse])
        for process, use in zip(processes, uses, strict=True):
            available[process.node] = use.available_bytes
            if replica.current and replica.current.spec.weights.device != "cpu":
                needed[process.node] += use.weight_bytes
        if target is None:
            continue
        weights, kv_tokens = target.spec.weights, target.spec.kv_cache_tokens * with_cache
        for rank in range(weights.ranks):  # new ranks are most likely placed beside the others, in turn
            node = processes[rank % len(processes)].node
            needed[node] += weights.rank_bytes(rank) + kv_tokens * weights.rank_kv_bytes(rank)
            needed[node] += target.spec.draft_bytes(rank) + weights.least_cache_bytes(rank) * with_cache
            needed[node] += (rank >= len(processes)) * RANK_OVERHEAD_BYTES
    for node, size in needed.items():
        if size > available[node]:
            return (
                f"{'Staging the weights' if target else 'Moving the weights off the GPUs'} needs {size / GIB:.1f} "
                f"GiB of memory on node {node}, which has {available[node] / GIB:.1f} GiB free. "
                + ("Free some, or put the server to sleep first." if target else "Free some first.")
            )
    return None


async def change_adapters(
    replicas: Sequence[Replica], now: EpochSpec, target: EpochSpec, new: Sequence[Adapter], progress: ProgressTracker
) -> None:
    """Loads `new` and switches to `target` between two steps, with no drain. The caller holds the replicas' locks."""

    async def change(replica: Replica) -> None:
        try:
            with reporting_faults(replica, new_source=True):
                for adapter in new:
                    await replica.fetch_adapter(adapter, progress)
                progress.set(Progress("changing adapters"))
                await replica.set_adapters(target)
        except Exception:
            if not replica.ranks.failure.done():  # one that has died comes back with whatever is desired by then
                raise

    async def go_back(replica: Replica) -> None:
        try:
            await replica.set_adapters(now)
        except FAULTS as fault:
            replica.ranks.fail(f"it could not go back to its adapters: {fault}")

    try:
        for outcome in await asyncio.gather(*map(change, replicas), return_exceptions=True):
            if outcome:
                raise outcome
    except BaseException:
        await uninterrupted(asyncio.gather(*map(go_back, replicas)))
        raise


async def call_every_rank(
    replicas: Sequence[Replica], method: Method, progress: ProgressTracker | None = None
) -> RankResults:
    """Calls every rank. If some fail, the error still carries the others' results.

    Only `Memory` concerns a rank that has no shard of the current weights, as one that runs retired weights may not.
    """

    async def call(replica: Replica) -> RankResults:
        ranks = replica.size if replica.current and not isinstance(method, Memory) else replica.ranks.usable
        with reporting_faults(replica):
            results = await replica.ranks.call(method, range(ranks), WORK_SECONDS, progress)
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


@contextlib.contextmanager
def reporting_faults(replica: Replica, new_source: bool = False) -> Iterator[None]:
    """Raises a replica's fault as OperationFailed, with each rank's error. A rank may refuse a `new_source`."""
    try:
        yield
    except FAULTS as fault:
        replies = fault.replies if isinstance(fault, RpcFailed) else []
        results: RankResults = [{"replica": replica.id, "rank": reply.rank, "error": reply.error} for reply in replies]
        refused = new_source and isinstance(fault, RpcFailed) and fault.refused
        raise OperationFailed(f"Replica {replica.id}: {fault}", results=results, refused=refused) from fault
