"""Places replicas on a Ray cluster whose nodes declare GPUs, and prints what each rank sees. A test runs it."""

import asyncio
import json
import os

import psutil
import ray
from ray.cluster_utils import Cluster

from serving import alive, wait_until
from shardline_cluster.checks.checker import NodeChecker
from shardline_cluster.nodes import free_gpus
from shardline_cluster.replica.actor import start_rank
from shardline_cluster.replica.placement import GpuPlacement, ReplicaConfig
from shardline_cluster.revision import Revision
from shardline_core.errors import SetupError
from shardline_workers.checkpoints.sources.pinned import Dummy

NODES = {"small": "4,6", "large": "1,0,7"}  # and each one's CUDA_VISIBLE_DEVICES


def look(_):
    names = ("NODE", "CUDA_VISIBLE_DEVICES", "NCCL_DEBUG")
    return {"gpus": list(map(str, ray.get_gpu_ids()))} | {name: os.environ.get(name) for name in names}


@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
class Controller:
    def start_rank(self):
        return ray.get(start_rank("orphans", num_cpus=0).__ray_call__.remote(lambda _: os.getpid()))

    def pid(self):
        return os.getpid()


def lives_of_an_orphan():
    """Whether a rank is alive after its controller's restart, and after its end."""
    controller = Controller.remote()
    rank = psutil.Process(ray.get(controller.start_rank.remote()))
    psutil.Process(first := ray.get(controller.pid.remote())).kill()
    wait_until(lambda: ray.get(controller.pid.remote()) != first)
    lives = [alive(rank)]
    ray.kill(controller, no_restart=True)
    wait_until(lambda: not alive(rank))
    return [*lives, alive(rank)]


async def main():
    turn, seen = asyncio.Lock(), {}

    def replica():
        return GpuPlacement(
            ReplicaConfig((), True, {"NCCL_DEBUG": "WARN"}), NodeChecker(None, Dummy(), Revision()), turn
        )

    async def start(name, where, count, held=0, tp=None):
        actors = await where.start(range(held, held + count), tp or held + count, 60)
        seen[name] = await asyncio.gather(*(actor.__ray_call__.remote(look) for actor in actors))
        return actors

    def end(actors, then_free):
        for actor in actors:
            ray.kill(actor)
        wait_until(lambda: free_gpus() == then_free)

    first, second = replica(), replica()
    end(await start("stages", replica(), 4, tp=2), then_free=5)
    three, two = await asyncio.gather(start("three", first, 3), start("two", second, 2))
    end([*three[1:], two[1]], then_free=3)
    grown = await start("grown", second, 1, held=1)
    end(grown, then_free=3)
    await start("spread", replica(), 3)
    try:
        await replica().start(range(6), 6, 0.5)
    except SetupError as error:
        seen["refusal"] = str(error)
    seen["groups"] = [group["state"] for group in ray.util.placement_group_table().values()]
    seen["orphan"] = lives_of_an_orphan()
    print(json.dumps(seen))


if __name__ == "__main__":
    cluster = Cluster()
    try:
        for name, visible in NODES.items():
            os.environ |= {"NODE": name, "CUDA_VISIBLE_DEVICES": visible}
            options = {"include_dashboard": False, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
            cluster.add_node(num_cpus=1, num_gpus=len(visible.split(",")), **options)
        ray.init(address=cluster.address, log_to_driver=False)
        asyncio.run(main())
    finally:
        ray.shutdown()
        cluster.shutdown()
