"""Starts, calls and ends a replica's rank processes, and notices when one dies or hangs."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from shardline_cluster.priority import NICENESS
from shardline_cluster.replica.actor import find_rank
from shardline_cluster.replica.placement import PLACEMENT_SECONDS, CorePlacement, GpuPlacement
from shardline_cluster.replica.process import Process
from shardline_cluster.replica.record import ReplicaRecord
from shardline_cluster.replica.rpc import RpcClient
from shardline_cluster.replica.watchdog import Stall, Watchdog
from shardline_cluster.revision import ProgressTracker
from shardline_core.errors import SetupError, first_line
from shardline_core.wire import Address
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.rank.rpc import HEARTBEAT_SECONDS, Method

T = TypeVar("T")

BLAME_SECONDS = 0.5  # a dead rank's peers notice before Ray does
OPEN_SECONDS = 300
CONNECT_SECONDS = 10


class ReplicaFailed(Exception):
    """Reports that a replica has failed as a whole. The message names the rank and the cause."""


@dataclass(frozen=True)
class _Rank:
    actor: Any
    process: Process
    watcher: asyncio.Task[None]


class Ranks:
    """Owns a replica's rank actors. The death of any of the first `required` fails the replica.

    The others are spares that are joining or leaving in a reshard, and a spare's death only fails its own calls.
    """

    def __init__(self, placement: CorePlacement | GpuPlacement, step_seconds: float) -> None:
        self._placement = placement
        self.step_seconds = step_seconds
        self._errors: dict[int, BaseException] = {}
        self._rpc: RpcClient | None = None
        self._watchdog: asyncio.Task[None] | None = None
        self._ranks: list[_Rank] = []
        self._killings: set[asyncio.Task[None]] = set()
        self._growing = asyncio.Lock()
        self.address: Address | None = None
        self.required = 1
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.spare_failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def processes(self) -> list[Process]:
        return [rank.process for rank in self._ranks]

    @property
    def usable(self) -> int:
        """Counts the ranks before the first dead spare. A dead required rank counts, so that a call fails."""
        return min((rank for rank in self._errors if rank >= self.required), default=len(self._ranks))

    @property
    def group_ids(self) -> tuple[str, ...]:
        return self._placement.group_ids

    async def adopt(self, record: ReplicaRecord) -> None:
        """Takes over the running ranks of a supervisor that died. Raises ReplicaFailed if one has gone."""
        self._placement.adopt(record)
        self.address = record.state.address
        actors = [find_rank(self._placement.label, process.actor) for process in record.processes]
        for actor, process in zip(actors, record.processes, strict=True):
            if actor:  # even after a dead one, so that `end` ends it
                self._ranks.append(_Rank(actor, process, asyncio.create_task(self._watch(len(self._ranks), actor))))
        if None in actors:
            raise ReplicaFailed(f"rank {actors.index(None)} died")
        try:
            await asyncio.wait_for(self._connect(), CONNECT_SECONDS)
        except OSError as error:
            raise ReplicaFailed("the supervisor could not reach rank 0") from error

    async def grow(self, weights: Weights, seconds: float | None = PLACEMENT_SECONDS) -> None:
        """Starts the ranks that `weights` lack, waiting `seconds` for room. Raises SetupError or ReplicaFailed."""
        async with self._growing:
            self.shrink(self.usable)
            if weights.ranks > len(self._ranks):
                await self._add_ranks(weights.ranks, weights.tp, seconds)

    async def _add_ranks(self, count: int, tp: int, seconds: float | None) -> None:
        actors = []
        try:
            actors = await self._placement.start(range(len(self._ranks), count), tp, seconds)
            for actor in actors[1:]:
                actor.prepare.remote()
            while actors:
                await self.unless_failed(asyncio.wait_for(self._open(actors[0]), OPEN_SECONDS))
                del actors[0]
        except (RayError, OSError) as error:
            raise SetupError(f"rank {len(self._ranks)} could not start: {_cause(error)}") from error
        finally:
            for actor in actors:
                ray.kill(actor)

    def shrink(self, count: int) -> None:
        while len(self._ranks) > count:
            rank = self._ranks.pop()
            rank.watcher.cancel()
            ray.kill(rank.actor)
            self._errors.pop(len(self._ranks), None)
            if self._rpc:
                self._rpc.lose(len(self._ranks), "it was ended")
                del self._rpc.lost[len(self._ranks)]  # only the open calls fail, as another rank may take its number
        if self.spare_failure.done() and not self._errors:
            self.spare_failure = asyncio.get_running_loop().create_future()

    async def call(
        self, method: Method, ranks: Iterable[int], seconds: float, progress: ProgressTracker | None = None
    ) -> list[Any]:
        """Calls `method` on those ranks, and returns each one's result. Raises RpcFailed, or ReplicaFailed."""
        assert self._rpc, "rank 0 has started"
        if self.failure.done():
            raise ReplicaFailed(self.failure.result())
        return [reply.result for reply in await self.unless_failed(self._rpc.call(method, ranks, seconds, progress))]

    async def unless_failed(self, work: Awaitable[T]) -> T:
        """Awaits `work`, but cancels it and raises ReplicaFailed if the replica fails first."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.failure], return_when=asyncio.FIRST_COMPLETED)
            if self.failure.done():
                raise ReplicaFailed(self.failure.result())
            result: T = task.result()
            return result
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task, self.failure], return_when=asyncio.FIRST_COMPLETED)  # it may have to clean up
            raise
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log that nobody looked

    def fail(self, cause: str) -> None:
        if not self.failure.done():
            self.failure.set_result(cause)

    def end(self) -> None:
        self.fail("it was ended")
        self.shrink(0)
        if self._watchdog:
            self._watchdog.cancel()
        if self._rpc:
            self._rpc.close()
        self._placement.release()

    async def _open(self, actor: Any) -> None:
        rank = len(self._ranks)
        process, self.address, low_priority = await actor.open.remote(rank, self.address)
        if low_priority:
            _warn_of_priority(process.node)
        if rank == 0:
            await self._connect()
        self._ranks.append(_Rank(actor, process, asyncio.create_task(self._watch(rank, actor))))

    async def _connect(self) -> None:
        assert self.address
        self._rpc = RpcClient(self.address, self._blame_soon)
        await self._rpc.connect()
        self._watchdog = asyncio.create_task(self._watch_heartbeats(self._rpc))

    async def _watch(self, rank: int, actor: Any) -> None:
        try:
            await actor.run.remote()
        except RayError as error:
            self._errors[rank] = error
            if rank < self.required:
                self._blame_soon()
            else:
                self._lose(rank, _cause(error))

    def _lose(self, rank: int, cause: str) -> None:
        if self._rpc:
            self._rpc.lose(rank, cause)
        if not self.spare_failure.done():
            self.spare_failure.set_result(f"rank {rank}: {cause}")

    def _blame_soon(self) -> None:
        asyncio.get_running_loop().call_later(BLAME_SECONDS, self._blame)

    def _blame(self) -> None:
        """Fails the replica, naming the error that most likely caused the others."""
        if not self._errors:
            self.fail("the supervisor lost its link to rank 0")
            return
        rank, error = min(self._errors.items(), key=lambda item: isinstance(item[1], ConnectionError))
        self.fail(f"rank {rank} died" if isinstance(error, RayActorError) else f"rank {rank}: {_cause(error)}")

    async def _watch_heartbeats(self, link: RpcClient) -> None:
        """Ends a rank that stalls. torch's own watchdog cannot, as it misses the collectives inside a CUDA graph."""
        watchdog = Watchdog(self.step_seconds, isinstance(self._placement, GpuPlacement))
        while not self.failure.done():
            await asyncio.sleep(HEARTBEAT_SECONDS)
            heartbeats, link.heartbeats = link.heartbeats, {}
            if stall := watchdog.tick(heartbeats, self.usable, self.required) or await self._examine(watchdog, link):
                self._end_stalled(stall)

    async def _examine(self, watchdog: Watchdog, link: RpcClient) -> Stall | None:
        silent = {rank: self._ranks[rank] for rank in watchdog.silent}
        found = await asyncio.gather(*(each.process.process_state() for each in silent.values()))
        for (rank, each), state in zip(silent.items(), found, strict=True):
            if each in self._ranks and rank not in link.heartbeats and (stall := watchdog.judge(rank, state)):
                return stall
        return None

    def _end_stalled(self, stall: Stall) -> None:
        if stall.rank >= self.usable:  # it has died meanwhile
            return
        killing = asyncio.create_task(self._ranks[stall.rank].process.kill())
        self._killings.add(killing)
        killing.add_done_callback(self._killings.discard)
        if stall.rank < self.required:
            self.fail(f"rank {stall.rank} {stall.cause}")
        else:
            self._errors[stall.rank] = TimeoutError()
            self._lose(stall.rank, f"it {stall.cause}")


@cache
def _warn_of_priority(node: str) -> None:
    line = "Ranks on node %s run at low priority, so any busy program there stalls them. Start its Ray with %s=0"
    logging.getLogger("shardline").warning(line, node, NICENESS)


def _cause(error: BaseException) -> str:
    if isinstance(error, RayActorError):
        return str(error).strip().splitlines()[-1] if error.actor_init_failed else "it died"
    cause = error.cause if isinstance(error, RayTaskError) else error
    return first_line(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {first_line(cause)}"
