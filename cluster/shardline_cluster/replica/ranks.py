"""A replica's rank processes: starting and ending them, calling them, and noticing that one has died or hung."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from shardline_cluster.replica.calls import CallLink, OnProgress
from shardline_cluster.replica.placement import CorePlacement, GpuPlacement
from shardline_workers.errors import SetupError, first_line
from shardline_workers.rpc.messages import PULSE_SECONDS
from shardline_workers.rpc.methods import Method
from shardline_workers.wire import Address

T = TypeVar("T")

BLAME_SECONDS = 0.5  # a dead rank's peers notice before Ray does
OPEN_SECONDS = 300
SILENCE_SECONDS = 60


class ReplicaFailed(Exception):
    """Its message names the rank and the cause."""


@dataclass(frozen=True)
class Process:
    actor: Any
    pid: int
    node: str
    watcher: asyncio.Task[None]


class Ranks:
    """The first `vital` ranks fail as a whole. Any other is joining or leaving, and its death only fails its calls."""

    def __init__(self, placement: CorePlacement | GpuPlacement, step_seconds: float) -> None:
        self._placement = placement
        self._step_seconds = step_seconds
        self._errors: dict[int, BaseException] = {}
        self._link: CallLink | None = None
        self._watchdog: asyncio.Task[None] | None = None
        self.processes: list[Process] = []
        self.address: Address | None = None
        self.vital = 1
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def whole(self) -> int:
        """How many ranks, from rank 0 on, are alive."""
        return min(self._errors, default=len(self.processes))

    async def grow(self, count: int) -> None:
        """Raises SetupError, or ReplicaFailed, if there cannot be `count` ranks."""
        self.shrink(self.whole)
        if count <= len(self.processes):
            return
        actors = []
        try:
            actors = await self._placement.start(count - len(self.processes))
            for actor in actors[1:]:
                actor.prepare.remote()
            while actors:
                await self.unless_failed(asyncio.wait_for(self._open(actors[0]), OPEN_SECONDS))
                del actors[0]
        except (RayError, OSError) as error:
            raise SetupError(f"rank {len(self.processes)} could not start: {_cause(error)}") from error
        finally:
            for actor in actors:
                ray.kill(actor)

    def shrink(self, count: int) -> None:
        while len(self.processes) > count:
            process = self.processes.pop()
            process.watcher.cancel()
            ray.kill(process.actor)
            self._errors.pop(len(self.processes), None)
            if self._link:
                self._link.lost.pop(len(self.processes), None)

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
        rank = len(self.processes)
        pid, node, self.address = await actor.open.remote(rank, self.address)
        if rank == 0:
            assert self.address
            self._link = CallLink(self.address, self._blame_soon)
            await self._link.connect()
            self._watchdog = asyncio.create_task(self._watch_steps(self._link))
        self.processes.append(Process(actor, pid, node, asyncio.create_task(self._watch(rank, actor))))

    async def _watch(self, rank: int, actor: Any) -> None:
        try:
            await actor.run.remote()
        except RayError as error:
            self._errors[rank] = error
            if rank < self.vital:
                self._blame_soon()
            elif self._link:
                self._link.lose(rank, _cause(error))

    def _blame_soon(self) -> None:
        asyncio.get_running_loop().call_later(BLAME_SECONDS, self._blame)

    def _blame(self) -> None:
        """Names the failure that is likeliest to have caused the others."""
        if not self._errors:
            self.fail("the supervisor lost its link to rank 0")
            return
        rank, error = min(self._errors.items(), key=lambda item: isinstance(item[1], ConnectionError))
        self.fail(f"rank {rank} died" if isinstance(error, RayActorError) else f"rank {rank}: {_cause(error)}")

    async def _watch_steps(self, link: CallLink) -> None:
        """Nothing else times a step: torch's watchdog does not see the collectives inside a CUDA graph."""
        silent, limit = 0.0, min(self._step_seconds, SILENCE_SECONDS) + PULSE_SECONDS
        while silent <= limit:
            await asyncio.sleep(PULSE_SECONDS)
            pulse, link.pulse = link.pulse, None
            silent = 0.0 if pulse else silent + PULSE_SECONDS  # in ticks, so that a pause of our own does not count
            if pulse and pulse.step_seconds > self._step_seconds:
                self.fail(f"a step ran for over {self._step_seconds:g} s (--step-timeout)")
        self.fail(f"rank 0 was silent for {silent:g} s")


def _cause(error: BaseException) -> str:
    if isinstance(error, RayActorError):
        return str(error).strip().splitlines()[-1] if error.actor_init_failed else "it died"
    cause = error.cause if isinstance(error, RayTaskError) else error
    return first_line(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {first_line(cause)}"
