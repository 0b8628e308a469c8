"""Examines and kills a rank's process through its node's kernel. Ray can do neither to an actor that has hung."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import psutil
import ray
from msgspec import Struct
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_workers.rank.process_state import ProcessState, process_state

T = TypeVar("T")

NODE_SECONDS = 5  # for another node to answer


class Process(Struct, frozen=True):
    """Identifies a rank's process anywhere in the cluster."""

    pid: int
    created: float  # tells it from a later process with its id
    node: str  # its address
    node_id: str
    actor: str = ""  # the name of the Ray actor that it runs

    @classmethod
    def current(cls) -> "Process":
        process, context = psutil.Process(), ray.get_runtime_context()
        node, actor = ray.util.get_node_ip_address(), context.get_actor_name() or ""
        return cls(process.pid, process.create_time(), node, context.get_node_id(), actor)

    async def process_state(self) -> ProcessState | None:
        """Returns the state of the process's threads, or None if its node gives no answer."""
        return await self._on_its_node(_examine)

    async def kill(self) -> None:
        await self._on_its_node(_kill)

    async def _on_its_node(self, work: Callable[["Process"], T]) -> T | None:
        if self.node_id == ray.get_runtime_context().get_node_id():
            return await asyncio.to_thread(work, self)
        there = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        task = ray.remote(work).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(self)
        with contextlib.suppress(RayError, TimeoutError):
            result: T = await asyncio.wait_for(task, NODE_SECONDS)
            return result
        return None


def _examine(process: Process) -> ProcessState:
    return process_state(process.pid)


def _kill(process: Process) -> None:
    with contextlib.suppress(psutil.Error):
        if (found := psutil.Process(process.pid)).create_time() == process.created:
            found.kill()
