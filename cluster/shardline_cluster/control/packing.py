"""Fills the start cache for the models that start on demand, so that even their first start only maps the weights."""

import asyncio
import contextlib
import os
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.blocking import off_loop
from shardline_cluster.checks.checker import nodes_with, this_node
from shardline_cluster.control.host import Host
from shardline_cluster.priority import restore_priority
from shardline_cluster.revision import Revision
from shardline_cluster.sizing.budget import Footprint
from shardline_cluster.sizing.nodes import fixed_bytes
from shardline_workers.checkpoints.sources.pinned import HubModel, Located, Save, Sent, Tensorized
from shardline_workers.engine.spec import ReplicaSpec

TICK_SECONDS = 0.25
NICENESS = 5  # at the lowest priority, a busy machine would never get to it


class PackingActor:
    """Loads weights and drops them again, which leaves them in its node's start cache."""

    def __init__(self, background: bool) -> None:
        if background:
            os.nice(NICENESS)
        else:
            restore_priority()

    def pack(self, spec: ReplicaSpec) -> None:
        from shardline_workers.rank.runners import runner_class

        runner_class(spec)(spec).close()


class Packer:
    """Packs each version of a stopped model once, on this node. It gives way to any start, and to a lack of memory."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._packed: dict[str, int] = {}  # their bytes, by weights version
        self._idle = False
        self._revision = Revision()

    async def run(self) -> None:
        useful = this_node() in await off_loop(nodes_with, "CPU")
        while True:
            if useful and self._next():
                await self._pack_all()
            self._idle = True
            self._revision.advance()
            await asyncio.sleep(4 * TICK_SECONDS)

    async def until_idle(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._revision.until(lambda: self._idle), seconds)

    async def _pack_all(self) -> None:
        serving = any(each.publisher.has_served for each in self._host.tenants.values())
        actor_class: Any = ray.remote(PackingActor)
        here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
        actor = actor_class.options(num_cpus=0, scheduling_strategy=here).remote(serving)
        try:
            while spec := self._next():
                packing = asyncio.ensure_future(actor.pack.remote(spec))
                while not (await asyncio.wait([packing], timeout=TICK_SECONDS))[0]:
                    if self._next() is not spec:
                        packing.cancel()
                        return
                self._packed[spec.version] = spec.weights.estimated_bytes
                with contextlib.suppress(RayError):  # its start will report the fault
                    packing.result()
        finally:
            ray.kill(actor)

    def _next(self) -> ReplicaSpec | None:
        tenants = self._host.tenants.values()
        if any(each.on_demand and each.is_starting for each in tenants):
            return None
        stopped = [each.supervisor.desired.spec for each in tenants if each.on_demand and not each.supervisor.monitors]
        return next(filter(self._is_due, stopped), None)

    def _is_due(self, spec: ReplicaSpec) -> bool:
        weights, source = spec.weights, spec.weights.source
        if spec.version in self._packed or weights.device != "cpu" or weights.ranks > 1 or weights.architecture.eager:
            return False
        return (
            (isinstance(source, HubModel) or (isinstance(source, Located) and source.location.is_local))
            and not isinstance(source, Sent)
            and not (isinstance(source, Save | Tensorized) and source.key)
            and weights.estimated_bytes + sum(self._packed.values()) <= spec.start_cache.limit
            and not Footprint(fixed_bytes(weights)).beyond(self._host.free)
        )
