"""The server's handle on the supervisor. Import it only once `connection.connect` has run."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.sizing import Node
from shardline_cluster.state import ClusterState
from shardline_cluster.supervisor import Supervisor
from shardline_workers.errors import SetupError, first_line
from shardline_workers.spec import ReplicaSpec

FREE_SECONDS = 10


def free_nodes() -> list[Node]:
    """What each node has not reserved for other jobs. A server that has just stopped takes a moment to give way."""
    deadline = time.monotonic() + FREE_SECONDS
    while True:
        free = available_resources_per_node().values()
        nodes = [Node(int(each.get("CPU", 0)), int(each.get("memory", 0))) for each in free]
        if any(node.cores for node in nodes) or time.monotonic() > deadline:
            return nodes
        time.sleep(0.1)


class Cluster:
    """The supervisor, and the ranks with it, end when this process leaves Ray or dies."""

    def __init__(self, spec: ReplicaSpec, replicas: int, cores_per_rank: float) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor_class = ray.remote(Supervisor).options(num_cpus=0, scheduling_strategy=here)
        self._supervisor: Any = actor_class.remote(spec, replicas, cores_per_rank)

    async def states(self) -> AsyncIterator[ClusterState]:
        """Starts the replicas, and yields the newest state after each change."""
        running = asyncio.ensure_future(self._supervisor.run.remote())
        revision = -1
        while True:
            watching = asyncio.ensure_future(self._supervisor.watch.remote(revision))
            try:
                done, _ = await asyncio.wait([running, watching], return_when=asyncio.FIRST_COMPLETED)
                revision, state = done.pop().result()
            except BaseException as error:
                running.cancel()
                watching.cancel()
                if isinstance(error, RayError):
                    raise SetupError(
                        f"The supervisor was lost: {first_line(getattr(error, 'cause', error))}"
                    ) from error
                raise
            yield state
