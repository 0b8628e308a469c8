"""One life of a replica: its ranks, started together in a placement group and ended together."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardline_cluster.rank_actor import RankActor
from shardline_cluster.state import RankState
from shardline_workers.errors import SetupError, first_line
from shardline_workers.spec import ReplicaSpec
from shardline_workers.wire import Address

PLACEMENT_SECONDS = 60
BLAME_SECONDS = 0.5  # a dead rank's peers notice before Ray does


class ReplicaFailed(Exception):
    """Its message names the rank and the cause."""


class Replica:
    def __init__(self, replica_id: str, spec: ReplicaSpec, cores: float) -> None:
        self._id = replica_id
        self._spec = spec
        self._cores = cores
        # Ranks reduce through shared memory, so they share a node.
        self._group = placement_group([{"CPU": cores}] * spec.weights.tp, strategy="STRICT_PACK")
        self._actors: list[Any] = []

    async def start(self, supervisor: Any) -> tuple[Address, str, tuple[RankState, ...]]:
        """Returns where rank 0 listens, the back end's name and the ranks."""
        await self._place()
        leader, *followers = self._actors
        [rendezvous] = await _results([leader.open.remote(None)])
        await _results([follower.open.remote(rendezvous) for follower in followers], first_rank=1)
        loaded = await _results([actor.load.remote(supervisor, self._id) for actor in self._actors])
        await _results([actor.join.remote() for actor in self._actors])
        return rendezvous.address, loaded[0][0], tuple(state for _, state in loaded)

    async def run(self) -> None:
        """Ends only by raising ReplicaFailed."""
        await _results([actor.run.remote() for actor in self._actors])

    def end(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._group)

    async def _place(self) -> None:
        tp = self._spec.weights.tp
        try:
            await asyncio.wait_for(self._group.ready(), PLACEMENT_SECONDS)
        except TimeoutError:
            raise ReplicaFailed(
                f"no node had {tp * self._cores:g} free CPUs within {PLACEMENT_SECONDS} s. "
                "Free some, or ask for fewer with --threads."
            ) from None
        actor_class = ray.remote(RankActor)
        for rank in range(tp):
            strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=rank)
            options = actor_class.options(num_cpus=self._cores, scheduling_strategy=strategy)
            self._actors.append(options.remote(self._spec, rank))


async def _results(calls: Sequence[Any], first_rank: int = 0) -> list[Any]:
    """Every rank's result, or the failure that is likeliest to have caused the others."""
    futures = [asyncio.ensure_future(call) for call in calls]
    if futures and (await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION))[1]:
        await asyncio.wait(futures, timeout=BLAME_SECONDS)
    errors = {rank: error for rank, f in enumerate(futures, first_rank) if not f.cancel() and (error := f.exception())}
    if errors:
        rank = min(errors, key=lambda rank: isinstance(errors[rank], ConnectionError))
        raise ReplicaFailed(_describe(rank, errors[rank]))
    return [future.result() for future in futures]


def _describe(rank: int, error: BaseException) -> str:
    if isinstance(error, RayActorError):
        if error.actor_init_failed:
            return f"rank {rank} could not start: {str(error).strip().splitlines()[-1]}"
        return f"rank {rank} died"
    cause = error.cause if isinstance(error, RayTaskError) else error
    kind = "" if isinstance(cause, SetupError) else f"{type(cause).__name__}: "
    return f"rank {rank}: {kind}{first_line(cause)}"
