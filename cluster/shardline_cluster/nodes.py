"""Finds what the cluster's nodes have free. Import it only once `connection.connect` has run."""

import time
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.ray_compat import free_resources
from shardline_cluster.replica.placement import ReplicaConfig, gpu_options
from shardline_cluster.sizing.budget import Footprint
from shardline_cluster.sizing.nodes import Node
from shardline_core.errors import SetupError, first_line
from shardline_kernels.gpu import Gpu, describe_gpu

FREE_SECONDS = 10
REPORT_SECONDS = 1.5  # for a node to tell the head what it has free
PROBE_SECONDS = 180


class GpuProbe:
    """Describes one GPU. As an actor, it holds that GPU against other probes, and its CUDA context ends with it."""

    def describe(self) -> Gpu:
        return describe_gpu(str(ray.get_gpu_ids()[0]))


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def node_cores() -> dict[str, float]:
    """Returns each live node's cores, by its id."""
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}


def cluster_size() -> Footprint:
    """Returns all that the nodes with cores have, whether it is free or not."""
    found = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return Footprint(*(sum(int(each.get(name, 0)) for each in found) for name in ("memory", "GPU")))


def has_room(resource: str, amount: int, count: int) -> bool:
    return sum(int(each.get(resource, 0) // amount) for each in free_resources().values()) >= count


def await_room(resource: str, amount: int, count: int, seconds: float) -> None:
    """Waits up to `seconds` for `count` bundles of `amount`. The pending request makes Ray's autoscaler add nodes."""
    group = ReplicaConfig(()).request_group([{resource: amount}] * count, "PACK")
    try:
        placed = group.wait(seconds)
    finally:
        remove_placement_group(group)
    deadline = time.monotonic() + FREE_SECONDS * placed
    time.sleep(REPORT_SECONDS)
    while not has_room(resource, amount, count) and time.monotonic() < deadline:
        time.sleep(0.1)


def await_release() -> None:
    """Waits until Ray has freed what a stopped service held, so that the next one is sized with it."""
    deadline, before = time.monotonic() + FREE_SECONDS, None
    while (now := free_resources()) != before and time.monotonic() < deadline:
        before = now
        time.sleep(REPORT_SECONDS)


def free_nodes(with_gpus: bool, avoided: Collection[str] = ()) -> list[Node]:
    """Returns what each node has free. If none has anything, it waits a moment for a server that is stopping."""
    deadline = time.monotonic() + FREE_SECONDS
    wanted = "GPU" if with_gpus and has_gpus() else "CPU"
    while True:
        free = {node: each for node, each in free_resources().items() if node not in avoided}
        if any(each.get(wanted, 0) >= 1 for each in free.values()) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    gpus = _describe_gpus({node: int(each.get("GPU", 0)) * with_gpus for node, each in free.items()})
    return [Node(int(each.get("CPU", 0)), int(each.get("memory", 0)), gpus[node]) for node, each in free.items()]


def free_gpus() -> int:
    return sum(int(each.get("GPU", 0)) for each in free_resources().values())


def _describe_gpus(counts: dict[str, int]) -> dict[str, tuple[Gpu, ...]]:
    probes: list[tuple[str, Any]] = []
    for node, count in counts.items():
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        probe = ray.remote(GpuProbe).options(**gpu_options({}), scheduling_strategy=there)
        probes += [(node, probe.remote()) for _ in range(count)]
    try:
        found = ray.get([probe.describe.remote() for _, probe in probes], timeout=PROBE_SECONDS)
    except GetTimeoutError:
        raise SetupError(f"Ray's free GPUs did not answer in {PROBE_SECONDS} s. Has another job taken them?") from None
    except RayError as error:
        cause = first_line(getattr(error, "cause", error)).rstrip(".")
        raise SetupError(f"A GPU that Ray lists cannot be used: {cause}. Repair it, or use --device cpu.") from error
    finally:
        for _, probe in probes:
            ray.kill(probe)
    return {node: tuple(gpu for (on, _), gpu in zip(probes, found, strict=True) if on == node) for node in counts}
