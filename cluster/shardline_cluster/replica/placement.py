"""Starts a replica's rank actors where Ray has room for them."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from msgspec import Struct
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardline_cluster.replica.actor import RankActor
from shardline_workers.errors import SetupError

PLACEMENT_SECONDS = 60
ONE_NODE_SECONDS = 5  # how long a replica waits for GPUs on one node before it takes them on several


class Needs(Struct, frozen=True):
    """What a replica takes from Ray: cores, or a GPU for each rank."""

    cores: tuple[float, ...]  # in the parts that Ray can reserve: whole numbers, or fractions of one
    gpus: bool = False
    environment: dict[str, str] = {}  # of a rank with a GPU


def gpu_options(environment: dict[str, str]) -> dict[str, Any]:
    """Ray would hide the node's other GPUs from the actor, and NCCL could then not reach them peer to peer."""
    variables = environment | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return {"num_cpus": 0, "num_gpus": 1, "runtime_env": {"env_vars": variables}}


class CorePlacement:
    """The ranks reduce through shared memory, so they share a node. They share its cores at every TP size too."""

    def __init__(self, needs: Needs) -> None:
        self._cores = sum(needs.cores)
        self._group = placement_group([{"CPU": cores} for cores in needs.cores], strategy="STRICT_PACK")

    async def start(self, count: int) -> list[Any]:
        if not await _ready(self._group, PLACEMENT_SECONDS):
            raise SetupError(
                f"no node had {self._cores:g} free CPUs within {PLACEMENT_SECONDS} s. "
                "Free some, or ask for fewer with --threads."
            )
        actor = ray.remote(RankActor).options(
            num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(self._group)
        )
        return [actor.remote() for _ in range(count)]

    def release(self) -> None:
        remove_placement_group(self._group)


class GpuPlacement:
    """A placement group finds the GPUs, all or none, and then hands them over to the actors.

    A group cannot give part of itself back, and a replica that is resharded to fewer ranks must free their GPUs.
    `turn` keeps the server's other replicas from taking the GPUs during the handover.
    """

    def __init__(self, needs: Needs, turn: asyncio.Lock) -> None:
        self._options = gpu_options(needs.environment)
        self._turn = turn
        self._home: str | None = None  # rank 0's node

    async def start(self, count: int) -> list[Any]:
        async with self._turn:
            nodes = await self._find(count)
            self._home = self._home or nodes[0]
            actors = [
                ray.remote(RankActor)
                .options(**self._options, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
                .remote()
                for node in nodes
            ]
            try:
                await asyncio.wait_for(
                    asyncio.gather(*(actor.__ray_ready__.remote() for actor in actors)), PLACEMENT_SECONDS
                )
            except BaseException as error:
                for actor in actors:
                    ray.kill(actor)
                if isinstance(error, TimeoutError):
                    raise SetupError("another job took the GPUs that were found for it.") from None
                raise
            return actors

    def release(self) -> None:
        """The actors hold the GPUs, and free them as they end."""

    async def _find(self, count: int) -> list[str]:
        """A node for each of `count` more ranks: rank 0's if it has room, else any one node, else the fewest."""
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU", 0) >= count]
        attempts: list[tuple[float, dict[str, Any]]] = []
        if any(node["NodeID"] == self._home for node in nodes):
            beside = [{"ray.io/node-id": self._home}] * count
            attempts.append((ONE_NODE_SECONDS, {"bundle_label_selector": beside}))
        if nodes:
            attempts.append((ONE_NODE_SECONDS, {"strategy": "STRICT_PACK"}))
        for seconds, options in [*attempts, (PLACEMENT_SECONDS, {"strategy": "PACK"})]:
            with _gpu_group(count, options) as group:
                if await _ready(group, seconds):
                    return sorted(placement_group_table(group)["bundles_to_node_id"].values())
        raise SetupError(f"the cluster did not have {count} free GPUs within {PLACEMENT_SECONDS} s. Free or add some.")


@contextlib.contextmanager
def _gpu_group(count: int, options: dict[str, Any]) -> Iterator[PlacementGroup]:
    group = placement_group([{"GPU": 1}] * count, **options)
    try:
        yield group
    finally:
        remove_placement_group(group)


async def _ready(group: PlacementGroup, seconds: float) -> bool:
    """`group.ready()` would start a worker process to say so."""
    return await asyncio.to_thread(group.wait, seconds)
