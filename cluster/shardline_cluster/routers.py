"""Places, starts and kills the actors of a server's several routers. Import it only once `connect` has run."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.service import Service, node_address, router_part

ROUTER_RESOURCE = "shardline_router"  # if any node has it, each router takes one, and the other nodes get none


def placements(count: int, spread: bool) -> list[dict[str, Any]]:
    """Returns each router's Ray options. The first is on this node, and so are all unless they `spread`."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((each for each in ray.nodes() if each["Alive"]), key=lambda each: each["NodeID"] != here)
    if not spread:
        return [{}] * count
    if any(ROUTER_RESOURCE in each["Resources"] for each in nodes):
        one = {ROUTER_RESOURCE: 1}
        own = {f"node:{node_address()}": 0.0001} | (one if nodes[0]["Resources"].get(ROUTER_RESOURCE, 0) >= 1 else {})
        return [{"resources": own}] + [{"resources": one, "scheduling_strategy": "SPREAD"}] * (count - 1)
    free = {"resources": {}, "memory": 1 << 20}  # Ray puts an actor that asks for nothing on a random node
    there = [
        free | {"scheduling_strategy": NodeAffinitySchedulingStrategy(each["NodeID"], soft=True)} for each in nodes
    ]
    return [there[turn] if (turn := number % len(nodes)) else {} for number in range(count)]


def start_router(service: Service, router: type, number: int, placement: dict[str, Any]) -> object:
    """Returns the new router's handle, without which a foreground server's would end. Ray restarts it when it dies."""
    actor_class: Any = ray.remote(router)
    return actor_class.options(**service.options(router_part(number)) | placement).remote(service, number)
