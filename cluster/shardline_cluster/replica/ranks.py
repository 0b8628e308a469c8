"""A replica's rank processes: starting and ending them, calling them, and noticing that one has died or hung."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from shardline_cluster.replica.calls import CallLink, OnProgress
from shardline_cluster.replica.placement import PLACEMENT_SECONDS, CorePlacement, GpuPlacement
from shardline_cluster.replica.process import Process
from shardline_cluster.replica.watchdog import Stall, Watchdog
from shardline_workers.errors import SetupError, first_line
from shardline_workers.rpc.messages import PULSE_SECONDS
from shardline_workers.rpc.methods import Method
from shardline_workers.wire import Address

T = TypeVar("T")

BLAME_SECONDS = 0.5  # a dead rank's peers notice before Ray does
OPEN_SECONDS = 300


class ReplicaFailed(Exception):
    """Its message names the rank and the cause."""


@dataclass(frozen=True)
class _Rank:
    actor: Any
    process: Process
    watcher: asyncio.Task[None]


class Ranks:
    """The first `vital` ranks fail as a whole. Any other is joining or leaving, and its death only fails its calls."""

    def __init__(self, placement: CorePlacement | GpuPlacement, step_seconds: float) -> None:
        self._placement = placement
        self._step_seconds = step_seconds
        self._errors: dict[int, BaseException] = {}
        self._link: CallLink | None = None
        self._watchdog: asyncio.Task[None] | None = None
        self._ranks: list[_Rank] = []
        self._killings: set[asyncio.Task[None]] = set()
        self.address: Address | None = None
        self.vital = 1
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.casualty: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # of a rank that is not vital

    @property
    def processes(self) -> list[Process]:
        return [rank.process for rank in self._ranks]

    @property
    def whole(self) -> int:
        """How many ranks, from rank 0 on, to call. A dead one that is vital counts, so that the call fails with it."""
        return min((rank for rank in self._errors if rank >= self.vital), default=len(self._ranks))

    async def grow(self, count: int, seconds: float | None = PLACEMENT_SECONDS) -> None:
        """Raises SetupError, or ReplicaFailed, if there cannot be `count` ranks. It waits `seconds` for room."""
        self.shrink(self.whole)
        if count <= len(self._ranks):
            return
        actors = []
        try:
            actors = await self._placement.start(range(len(self._ranks), count), seconds)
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
            if self._link:
                self._link.lost.pop(len(self._ranks), None)
        if self.casualty.done() and not self._errors:
            self.casualty = asyncio.get_running_loop().create_future()

    async def call(
        self, method: Method, ranks: Iterable[int], seconds: float, on_progress: OnProgress = lambda _: None
    ) -> list[Any]:
        """Each rank's result. Raises CallFailed, or ReplicaFailed."""
        assert self._link, "rank 0 has started"
        return [
            reply.result for reply in await self.unless_failed(self._link.call(method, ranks, seconds, on_progress))
        ]

    async def unless_failed(self, work: Awaitable[T]) -> T:
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.failure], return_when=asyncio.FIRST_COMPLETED)
            if self.failure.done():
                raise ReplicaFailed(self.failure.result())
            result: T = task.result()
            return result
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
        if self._link:
            self._link.close()
        self._placement.release()

    async def _open(self, actor: Any) -> None:
        rank = len(self._ranks)
        process, self.address = await actor.open.remote(rank, self.address)
        if rank == 0:
            assert self.address
            self._link = CallLink(self.address, self._blame_soon)
            await self._link.connect()
            self._watchdog = asyncio.create_task(self._watch_pulses(self._link))
        self._ranks.append(_Rank(actor, process, asyncio.create_task(self._watch(rank, actor))))

    async def _watch(self, rank: int, actor: Any) -> None:
        try:
            await actor.run.remote()
        except RayError as error:
            self._errors[rank] = error
            if rank < self.vital:
                self._blame_soon()
            else:
                self._lose(rank, _cause(error))

    def _lose(self, rank: int, cause: str) -> None:
        if self._link:
            self._link.lose(rank, cause)
        if not self.casualty.done():
            self.casualty.set_result(f"rank {rank}: {cause}")

    def _blame_soon(self) -> None:
        asyncio.get_running_loop().call_later(BLAME_SECONDS, self._blame)

    def _blame(self) -> None:
        """Names the failure that is likeliest to have caused the others."""
        if not self._errors:
            self.fail("the supervisor lost its link to rank 0")
            return
        rank, error = min(self._errors.items(), key=lambda item: isinstance(item[1], ConnectionError))
        self.fail(f"rank {rank} died" if isinstance(error, RayActorError) else f"rank {rank}: {_cause(error)}")

    async def _watch_pulses(self, link: CallLink) -> None:
        """Nothing else times a step: torch's watchdog does not see the collectives inside a CUDA graph."""
        watchdog = Watchdog(self._step_seconds, isinstance(self._placement, GpuPlacement))
        while not self.failure.done():
            await asyncio.sleep(PULSE_SECONDS)
            pulses, link.pulses = link.pulses, {}
            if stall := watchdog.tick(pulses, self.whole, self.vital) or await self._examine(watchdog, link):
                self._end_stalled(stall)

    async def _examine(self, watchdog: Watchdog, link: CallLink) -> Stall | None:
        silent = {rank: self._ranks[rank] for rank in watchdog.silent}
        found = await asyncio.gather(*(each.process.examine() for each in silent.values()))
        for (rank, each), vitals in zip(silent.items(), found, strict=True):
            if each in self._ranks and rank not in link.pulses and (stall := watchdog.judge(rank, vitals)):
                return stall
        return None

    def _end_stalled(self, stall: Stall) -> None:
        if stall.rank >= self.whole:  # it has died meanwhile
            return
        killing = asyncio.create_task(self._ranks[stall.rank].process.kill())
        self._killings.add(killing)
        killing.add_done_callback(self._killings.discard)
        if stall.rank < self.vital:
            self.fail(f"rank {stall.rank} {stall.cause}")
        else:
            self._errors[stall.rank] = TimeoutError()
            self._lose(stall.rank, f"it {stall.cause}")


def _cause(error: BaseException) -> str:
    if isinstance(error, RayActorError):
        return str(error).strip().splitlines()[-1] if error.actor_init_failed else "it died"
    cause = error.cause if isinstance(error, RayTaskError) else error
    return first_line(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {first_line(cause)}"
