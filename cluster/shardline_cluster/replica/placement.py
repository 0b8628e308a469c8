"""Starts a replica's rank actors where Ray has room for them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Collection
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
from shardline_cluster.replica.stages import plan_growth
from shardline_cluster.sizing.nodes import GIB
from shardline_core.errors import SetupError

GPU_STEP_SECONDS, CPU_STEP_SECONDS = 60.0, 600.0
PLACEMENT_SECONDS = 60
ONE_NODE_SECONDS = 5  # how long a replica waits for GPUs on one node before it takes them on several
CROWDING_SECONDS = 5  # how long the only replica waits for cores of its own before it shares others'
SHARING_SECONDS = 0.1  # and how long any replica does, if the server has several models
APART_SECONDS = 0.5  # how long a stage waits for cores on a node that has no other stage of its replica
TOKEN_CORES = 0.001  # reserves nothing, and still keeps a rank off the nodes that offer no CPU


class ReplicaConfig(Struct, frozen=True):
    """Holds what never changes about the replicas: what each reserves from Ray, and the limits on it."""

    cores: tuple[float, ...]  # of each stage, in the parts that Ray can reserve: whole numbers, or fractions of one
    gpus: bool = False
    environment: dict[str, str] = {}  # of a rank with a GPU
    spans: bool = False  # a stage's cores may be on several nodes
    label: str = "shardline"  # begins the names of the server's placement groups
    step_seconds: float = CPU_STEP_SECONDS
    release: Release | None = None  # the build that every node must have; with None, no node is checked
    stages: int = 1
    detached: bool = False  # its placement groups outlive the job that started the service, even in a restarted head

    def request_group(self, bundles: list[dict[str, float]], strategy: str, where: str = "") -> PlacementGroup:
        """Requests a placement group. `where` selects its nodes by their ids."""
        selectors = [{"ray.io/node-id": where}] * len(bundles) if where else None
        name = f"{self.label}/{secrets.token_hex(8)}"
        lifetime = "detached" if self.detached else None
        group: PlacementGroup = placement_group(bundles, strategy, name, lifetime, bundle_label_selector=selectors)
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
    release_groups(label, {each for record in adopted for each in record.group_ids})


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
    """Reserves a CPU replica's cores in a placement group for each stage. Its ranks share those after any reshard.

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
        self._groups: list[PlacementGroup] = []
        self._homes: list[PlacementGroup] = []  # each rank's

    async def start(self, ranks: range, tp: int, seconds: float | None) -> list[Any]:
        began, actors = time.monotonic(), []
        while len(self._groups) < self._config.stages:
            if not await self._reserve_apart():
                await self._reserve(began, seconds)
        del self._homes[ranks.start :]
        for home, count in plan_growth(self._homes, ranks.stop, tp):
            group = home or min(self._groups, key=self._homes.count)
            actors += [self._start_rank(group) for _ in range(count)]
        return actors

    @property
    def group_ids(self) -> tuple[str, ...]:
        return tuple(group.id.hex() for group in self._groups)

    def adopt(self, record: ReplicaRecord) -> None:
        self._groups = list(map(_group_of, record.group_ids))
        for process in record.processes:
            near = [group for group in self._groups if process.node_id in _nodes_of(group)]
            self._homes.append(min(near or self._groups, key=self._homes.count))

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def _start_rank(self, group: PlacementGroup) -> Any:
        bundle = self._homes.count(group) % len(self._config.cores)
        self._homes.append(group)
        return (
            take_early_rank(self._config.label)
            or self._commons.spares.take(placement_group_table(group)["bundles_to_node_id"].get(bundle))
            or start_rank(self.label, num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle))
        )

    async def _reserve_apart(self) -> bool:
        """Tries to give a stage a node that the earlier ones are not on, since they may need the memory of theirs."""
        taken = self._checker.avoided.union(*map(_nodes_of, self._groups))
        if not self._groups or all(node["NodeID"] in taken for node in _nodes_with("CPU", sum(self._config.cores))):
            return False
        self._groups.append(group := self._request(taken, crowding=False))
        if await is_placed(group, APART_SECONDS) and await self._checker.check(_nodes_of(group)):
            return True
        remove_placement_group(self._groups.pop())
        return False

    async def _reserve(self, began: float, seconds: float | None) -> None:
        crowding = False
        while True:
            avoided, several = self._checker.avoided, self._commons.several
            patience = SHARING_SECONDS if several and not crowding else CROWDING_SECONDS
            self._groups.append(group := self._request(avoided, crowding))
            while not (placed := await is_placed(group, patience)) and avoided == self._checker.avoided:
                if seconds is not None and time.monotonic() - began > seconds:
                    raise SetupError(self._shortage(seconds) + self._checker.explain())
                if several != self._commons.several:
                    break
                if not crowding and (several or self._needed()):
                    crowding = True
                    break
            if placed and await self._checker.check(_nodes_of(group)):
                return
            remove_placement_group(self._groups.pop())

    @property
    def _reserves_memory(self) -> bool:
        """A private Ray has one node, whose memory the controller's own budget covers."""
        return self._commons.several and self._config.release is not None

    def _request(self, avoided: frozenset[str], crowding: bool) -> PlacementGroup:
        cores, spans = self._config.cores, self._config.spans
        share = self._memory_bytes // (len(cores) * self._config.stages)
        memory: dict[str, float] = {"memory": share} if self._reserves_memory else {}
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
    """Finds GPUs with a placement group for each stage, all or none, and then hands them over to the rank actors.

    A group cannot give part of itself back, and a replica that is resharded to fewer ranks must free their GPUs. `turn`
    keeps the server's other replicas from taking the GPUs during the handover. One that `yields` gives up its
    turn every few seconds while it waits, so that it keeps no other model from the GPUs that are enough for that one.
    """

    def __init__(self, config: ReplicaConfig, checker: NodeChecker, turn: asyncio.Lock, yields: bool = False) -> None:
        self._yields = yields
        self._config, self.label = config, config.label
        self.group_ids: tuple[str, ...] = ()  # it keeps none
        self._checker = checker
        self._options = gpu_options(config.environment)
        self._turn = turn
        self._homes: list[str] = []  # each rank's node

    async def start(self, ranks: range, tp: int, seconds: float | None) -> list[Any]:
        del self._homes[ranks.start :]
        wanted = plan_growth(self._homes, ranks.stop, tp)
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(seconds):
                    await stack.enter_async_context(self._turn)
                    while not (nodes := await self._find_all(wanted)) or not await self._checker.check(nodes):
                        if self._yields:
                            await stack.aclose()
                            await stack.enter_async_context(self._turn)
            except TimeoutError:
                message = f"the cluster did not have {len(ranks)} free GPUs within {seconds:g} s. Free or add some."
                raise SetupError(message + self._checker.explain()) from None
            return await self._hand_over(nodes)

    def adopt(self, record: ReplicaRecord) -> None:
        self._homes = [process.node_id for process in record.processes]

    def release(self) -> None:
        """Does nothing, since the actors hold the GPUs and free them as they end."""

    async def _hand_over(self, nodes: list[str]) -> list[Any]:
        self._homes += nodes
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

    async def _find_all(self, wanted: list[tuple[str | None, int]]) -> list[str]:
        """Finds a node for each new rank, or none. It holds each stage's GPUs while it looks for the next stage's."""
        nodes: list[str] = []
        with contextlib.ExitStack() as held:
            for home, count in wanted:
                if not (group := await self._find(count, home, held)):
                    return []
                nodes += _nodes_of(group)
        return nodes

    async def _find(self, count: int, home: str | None, held: contextlib.ExitStack) -> PlacementGroup | None:
        """Finds GPUs for `count` ranks of a stage: on its `home` if that has room, else any one node, else the fewest.

        It gives none if the nodes that must be avoided change meanwhile, or if it is time to yield.
        """
        avoided = self._checker.avoided
        roomy = {node["NodeID"] for node in _nodes_with("GPU", count)} - avoided
        for where in ([home] if home and home in roomy else []) + [_none_of(avoided)] * bool(roomy):
            if await is_placed(group := self._request(count, "STRICT_PACK", where, held), ONE_NODE_SECONDS):
                return group
            remove_placement_group(group)
        group = self._request(
            count, "PACK", _none_of(avoided), held
        )  # while it is pending, Ray's autoscaler adds nodes
        while avoided == self._checker.avoided:
            if await is_placed(group, ONE_NODE_SECONDS):
                return group
            if self._yields:
                break
        return None

    def _request(self, count: int, strategy: str, where: str, held: contextlib.ExitStack) -> PlacementGroup:
        group = self._config.request_group([{"GPU": 1}] * count, strategy, where)
        held.callback(remove_placement_group, group)
        return group


def _nodes_with(resource: str, amount: float) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= amount]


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
