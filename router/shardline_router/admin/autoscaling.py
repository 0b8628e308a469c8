"""Reads the fleet's load, and queues an operation when the autoscaler wants another number of replicas."""

import asyncio
import time
from typing import TYPE_CHECKING

from shardline_core.admin.commands import Autoscale, Submission
from shardline_router.fleet.autoscaler import Autoscaler
from shardline_router.fleet.fleet import Fleet

if TYPE_CHECKING:  # it imports Ray
    from shardline_cluster.control.actor import ControllerActor

TICK_SECONDS = 1.0


async def autoscale(fleet: Fleet, controller: "ControllerActor", calm_seconds: float) -> None:
    """Scales the fleet until it is cancelled. It waits out an operator's changes, which cause queues themselves."""
    await fleet.started.wait()
    autoscaler = Autoscaler(fleet.state.max_running, calm_seconds)
    while True:
        await asyncio.sleep(TICK_SECONDS)
        state = fleet.state
        if state.min_replicas == state.max_replicas or state.asleep or fleet.published.busy:
            continue
        load = fleet.measure_load()
        wanted = state.limits.clamp(autoscaler.decide(time.monotonic(), load))
        if wanted != load.replicas:
            command = Autoscale(
                replicas=wanted,
                queue_seconds=round(load.queue_seconds, 1),
                kv_use=round(load.kv_use / max(1, load.serving), 2),
                refusals=load.refusals,
            )
            await controller.submit.remote(Submission(command, "autoscaler"))
