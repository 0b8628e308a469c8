"""Reads the fleet's load, and queues an operation when the autoscaler wants another number of replicas."""

import asyncio
import time

from shardline_router.admin.commands import Autoscale
from shardline_router.admin.operations import Operations
from shardline_router.fleet.autoscaler import Autoscaler
from shardline_router.fleet.fleet import Fleet

TICK_SECONDS = 1.0


async def autoscale(fleet: Fleet, operations: Operations, calm_seconds: float) -> None:
    """Does not return. It leaves an operator's changes alone, since they make queues of their own."""
    await fleet.started.wait()
    autoscaler = Autoscaler(fleet.state.max_running, calm_seconds)
    while True:
        await asyncio.sleep(TICK_SECONDS)
        state = fleet.state
        if state.min_replicas == state.max_replicas or state.asleep or operations.busy:
            continue
        reading = fleet.reading()
        wanted = state.limits.clamp(autoscaler.decide(time.monotonic(), reading))
        if wanted != reading.replicas:
            command = Autoscale(
                replicas=wanted,
                queue_seconds=round(reading.queue_seconds, 1),
                kv_use=round(reading.kv_use / max(1, reading.serving), 2),
                refusals=reading.refusals,
            )
            operations.begin(command, "autoscaler", None)
