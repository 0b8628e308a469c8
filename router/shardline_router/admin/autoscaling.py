"""Turns the load on each model into calls to the controller, which changes the number of its replicas."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

from shardline_cluster.control.followers import Follower
from shardline_cluster.control.publisher import Demand
from shardline_core.admin.commands import Autoscale, Submission
from shardline_core.errors import ApiError
from shardline_router.deployments import Deployment, Deployments
from shardline_router.fleet.autoscaler import Autoscaler
from shardline_router.peers.hub import Hub

if TYPE_CHECKING:  # it imports Ray
    from shardline_cluster.control.actor import ControllerActor

TICK_SECONDS = 1.0
DEMAND_SECONDS = 0.1


async def autoscale(deployment: Deployment, controller: "ControllerActor", hub: Hub | None) -> None:
    """Scales one model until it is cancelled. It waits out an operator's changes, which cause queues themselves.

    Starting the first replica and stopping the last are left to the controller, since they depend on other models.
    """
    fleet = deployment.fleet
    await fleet.started.wait()
    autoscaler = Autoscaler(fleet.state.max_running, deployment.settings.scale_down_seconds)
    while True:
        await asyncio.sleep(TICK_SECONDS)
        state = fleet.state
        if state.min_replicas == state.max_replicas or state.asleep or fleet.published.busy or fleet.needs_start:
            continue
        if fleet.published.paused:  # its replicas are idle whatever the load
            continue
        load = fleet.measure_load(hub.pressure(deployment.id) if hub else ())
        wanted = state.limits.clamp(autoscaler.decide(time.monotonic(), load))
        if wanted != load.replicas:
            command = Autoscale(
                model=deployment.name,
                replicas=wanted,
                queue_seconds=round(load.queue_seconds, 1),
                kv_use=round(load.kv_use / max(1, load.serving), 2),
                refusals=load.refusals,
            )
            with contextlib.suppress(ApiError):  # the model has just been removed, or its queue is full
                await controller.submit.remote(Submission(command, "autoscaler"))


async def report_demand(deployments: Deployments, controller: "ControllerActor", router: Follower) -> None:
    """Tells the controller which models have requests, so that it can start them and move cores to them.

    A model's first request is reported at once, and any other change within DEMAND_SECONDS. The report is repeated
    every tick, for a controller that has restarted.
    """
    told: dict[str, Demand] = {}
    last_told = 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEMAND_SECONDS):
                await deployments.used.wait()
        deployments.used.clear()
        if not deployments.several and not any(each.fleet.on_demand for each in deployments.all):
            continue
        demand, age = {each.id: each.demand for each in deployments.all}, time.monotonic() - last_told
        urgent = any(_has_begun(each, told.get(name, Demand())) for name, each in demand.items())
        if urgent or age >= (TICK_SECONDS if demand == told else DEMAND_SECONDS):
            told, last_told = demand, time.monotonic()
            await controller.note_demand.remote(demand, router)


def _has_begun(now: Demand, before: Demand) -> bool:
    return bool((now.open and not before.open) or (now.waiting and not before.waiting))
