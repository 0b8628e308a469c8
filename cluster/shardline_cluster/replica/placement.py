"""Starts a replica's rank actors where Ray has room for them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from msgspec import Struct
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardline_cluster.checks.checker import NodeChecker
from shardline_cluster.checks.probe import Release
from shardline_cluster.ray_compat import until_started
from shardline_cluster.replica.actor import end_ranks, start_rank
from shardline_cluster.replica.early import take_early_rank, unused_early_ranks
from shardline_cluster.replica.record import ReplicaRecord
from shardline_cluster.replica.spares import SpareRanks
from shardline_cluster.sizing.nodes import GIB
from shardline_core.errors import SetupError

GPU_STEP_SECONDS, CPU_STEP_SECONDS = 60.0, 600.0
PLACEMENT_SECONDS = 60
ONE_NODE_SECONDS = 5  # how long a replica waits for GPUs on one node before it takes them on several
CROWDING_SECONDS = 5  # how long the only replica waits for cores of its own before it shares others'
SHARING_SECONDS = 0.1  # and how long any replica does, if the server has several models
TOKEN_CORES = 0.001  # reserves nothing, and still keeps a rank off the nodes that offer no CPU


class ReplicaConfig(Struct, frozen=True):
    """Holds what never changes about the replicas: what each reserves from Ray, and the limits on it."""

    cores: tuple[float, ...]  # in the parts that Ray can reserve: whole numbers, or fractions of one
    gpus: bool = False
    environment: dict[str, str] = {}  # of a rank with a GPU
    spans: bool = False  # its cores may be on several nodes
    label: str = "shardline"  # begins the names of the server's placement groups
    step_seconds: float = CPU_STEP_SECONDS
    release: Release | None = None  # the build that every node must have; with None, no node is checked

    def request_group(self, bundles: list[dict[str, float]], strategy: str, where: str = "") -> PlacementGroup:
        """Requests a placement group. `where` selects its nodes by their ids."""
        selectors = [{"ray.io/node-id": where}] * len(bundles) if where else None
        name = f"{self.label}/{secrets.token_hex(8)}"
        group: PlacementGroup = placement_group(bundles, strategy, name, bundle_label_selector=selectors)
        return group


@dataclass
class Commons:
    """Holds what all of a server's deployments share in placing their replicas."""

    spares: SpareRanks
    several: bool = False  # there is more than one deployment, so they lend each other their cores
    gpu_turn: asyncio.Lock = field(default_factory=asyncio.Lock)


def release_unclaimed(label: str, adopted: Collection[ReplicaRecord]) -> None:
    """Ends the ranks and placement groups that a dead supervisor left, apart from those of the adopted replicas."""
    end_ranks(label, [*unused_early_ranks(label), *(each.actor for record in adopted for each in record.processes)])
    release_groups(label, {record.group_id for record in adopted})


def release_groups(label: str, keep: Collection[str] = ()) -> None:
    """Removes a server's placement groups, apart from those with these ids."""
    for group_id, group in placement_group_table().items():
        if group["name"].startswith(f"{label}/") and group["state"] != "REMOVED" and group_id not in keep:
            remove_placement_group(_group_of(group_id))


def gpu_options(environment: dict[str, str]) -> dict[str, Any]:
    """Returns options for an actor with one GPU. It sees its node's others too, as NCCL's peer-to-peer copies need."""
    variables = environment | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return {"num_cpus": 0, "num_gpus": 1, "runtime_env": {"env_vars": variables}}


class CorePlacement:
    """Reserves a CPU replica's cores in one placement group, which its ranks share at every TP size.

    A pending group makes Ray's autoscaler add a node. While `needed()`, as when no other replica serves, it
    oversubscribes a node rather than wait for one. Several models always do, and reserve their memory instead.
    """

    def __init__(
        self,
        config: ReplicaConfig,
        checker: NodeChecker,
        needed: Callable[[], bool],
        commons: Commons,
        memory_bytes: int = 0,
    ) -> None:
        self._config, self.label = config, config.label
        self._commons = commons
        self._memory_bytes = memory_bytes
        self._checker = checker
        self._needed = needed
        self._group: PlacementGroup | None = None

    async def start(self, ranks: range, seconds: float | None) -> list[Any]:
        group = self._group or await self._reserve(seconds)
        nodes = placement_group_table(group)["bundles_to_node_id"]
        return [
            take_early_rank(self._config.label)
            or self._commons.spares.take(nodes.get(bundle))
            or start_rank(self.label, num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle))
            for bundle in (rank % len(self._config.cores) for rank in ranks)
        ]

    @property
    def group_id(self) -> str:
        return self._group.id.hex() if self._group else ""

    def adopt(self, record: ReplicaRecord) -> None:
        self._group = _group_of(record.group_id)

    def release(self) -> None:
        if self._group:
            remove_placement_group(self._group)

    async def _reserve(self, seconds: float | None) -> PlacementGroup:
        began, crowding = time.monotonic(), False
        while True:
            avoided, several = self._checker.avoided, self._commons.several
            patience = SHARING_SECONDS if several and not crowding else CROWDING_SECONDS
            group = self._group = self._request(avoided, crowding)
            while not (placed := await is_placed(group, patience)) and avoided == self._checker.avoided:
                if seconds is not None and time.monotonic() - began > seconds:
                    raise SetupError(self._shortage(seconds) + self._checker.explain())
                if several != self._commons.several:
                    break
                if not crowding and (several or self._needed()):
                    crowding = True
                    break
            if placed and await self._checker.check(_nodes_of(group)):
                return group
            self.release()

    @property
    def _reserves_memory(self) -> bool:
        """A private Ray has one node, whose memory the controller's own budget covers."""
        return self._commons.several and self._config.release is not None

    def _request(self, avoided: frozenset[str], crowding: bool) -> PlacementGroup:
        cores, spans = self._config.cores, self._config.spans
        memory: dict[str, float] = {"memory": self._memory_bytes // len(cores)} if self._reserves_memory else {}
        bundles = [{"CPU": TOKEN_CORES if crowding else each, **memory} for each in cores]
        if crowding and memory:  # another model may have reserved the last fraction of a core
            bundles = [memory] * len(cores)
            avoided |= {node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")}
        strategy = "STRICT_PACK" if not spans else "SPREAD" if crowding else "PACK"
        return self._config.request_group(bundles, strategy, _none_of(avoided))

    def _shortage(self, seconds: float) -> str:
        lacked = "the cluster did not have" if self._config.spans else "no node had"
        if self._reserves_memory:
            return (
                f"{lacked} {self._memory_bytes / GIB:.1f} GiB free beside the other models within {seconds:g} s. "
                "Remove one, or lower --kv-cache-tokens."
            )
        cores = sum(self._config.cores)
        return f"{lacked} {cores:g} free CPUs within {seconds:g} s. Free some, or ask for fewer with --threads."


class GpuPlacement:
    """Finds GPUs with a placement group, all or none, and then hands them over to the rank actors.

    A group cannot give part of itself back, and a replica that is resharded to fewer ranks must free their GPUs. `turn`
    keeps the server's other replicas from taking the GPUs during the handover. One that `yields` gives up its
    turn every few seconds while it waits, so that it keeps no other model from the GPUs that are enough for that one.
    """

    def __init__(self, config: ReplicaConfig, checker: NodeChecker, turn: asyncio.Lock, yields: bool = False) -> None:
        self._yields = yields
        self._config, self.label = config, config.label
        self.group_id = ""  # it keeps none
        self._checker = checker
        self._options = gpu_options(config.environment)
        self._turn = turn
        self._home: str | None = None  # rank 0's node

    async def start(self, ranks: range, seconds: float | None) -> list[Any]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(seconds):
                    await stack.enter_async_context(self._turn)
                    while not (nodes := await self._find(len(ranks))) or not await self._checker.check(nodes):
                        if self._yields:
                            await stack.aclose()
                            await stack.enter_async_context(self._turn)
            except TimeoutError:
                message = f"the cluster did not have {len(ranks)} free GPUs within {seconds:g} s. Free or add some."
                raise SetupError(message + self._checker.explain()) from None
            return await self._hand_over(nodes)

    def adopt(self, record: ReplicaRecord) -> None:
        self._home = record.processes[0].node_id

    def release(self) -> None:
        """Does nothing, since the actors hold the GPUs and free them as they end."""

    async def _hand_over(self, nodes: list[str]) -> list[Any]:
        self._home = self._home or nodes[0]
        actors: list[Any] = [
            start_rank(self.label, **self._options, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
            for node in nodes
        ]
        try:
            await asyncio.wait_for(asyncio.gather(*map(until_started, actors)), PLACEMENT_SECONDS)
        except BaseException as error:
            for actor in actors:
                ray.kill(actor)
            if isinstance(error, TimeoutError):
                raise SetupError("another job took the GPUs that were found for it.") from None
            raise
        return actors

    async def _find(self, count: int) -> list[str]:
        """Finds a node for each of `count` more ranks: rank 0's if it has room, else any one node, else the fewest.

        It gives none if the nodes that must be avoided change meanwhile, or if it is time to yield.
        """
        avoided = self._checker.avoided
        roomy = {node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU", 0) >= count}
        attempts = [self._home] if self._home and self._home in roomy - avoided else []
        for where in attempts + [_none_of(avoided)] * bool(roomy - avoided):
            with self._group(count, "STRICT_PACK", where) as group:
                if await is_placed(group, ONE_NODE_SECONDS):
                    return _nodes_of(group)
        with self._group(count, "PACK", _none_of(avoided)) as group:  # while it is pending, Ray's autoscaler adds nodes
            while avoided == self._checker.avoided:
                if await is_placed(group, ONE_NODE_SECONDS):
                    return _nodes_of(group)
                if self._yields:
                    break
        return []

    @contextlib.contextmanager
    def _group(self, count: int, strategy: str, where: str) -> Iterator[PlacementGroup]:
        group = self._config.request_group([{"GPU": 1}] * count, strategy, where)
        try:
            yield group
        finally:
            remove_placement_group(group)


def _group_of(group_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(group_id))


def _none_of(nodes: frozenset[str]) -> str:
    return f"!in({','.join(sorted(nodes))})" if nodes else ""


def _nodes_of(group: PlacementGroup) -> list[str]:
    return sorted(placement_group_table(group)["bundles_to_node_id"].values())


async def is_placed(group: PlacementGroup, seconds: float) -> bool:
    """Polls the group, because `group.ready()` starts a worker process and `group.wait` holds a thread."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while placement_group_table(group).get("state") != "CREATED":
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause := min(2 * pause, 0.5))
    return True
