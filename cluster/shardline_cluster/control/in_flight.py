"""Decides what becomes of the open requests when the weights change, and tells the router."""

import contextlib
from collections.abc import AsyncIterator

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.planner import DeploymentPlan
from shardline_cluster.control.publisher import Publisher
from shardline_cluster.rolling_update import fits_beside
from shardline_cluster.state import OperationFailed
from shardline_core.admin.commands import Command
from shardline_core.errors import invalid


@contextlib.asynccontextmanager
async def carrying_requests(
    publisher: Publisher, now: DeploymentPlan, plan: DeploymentPlan, command: Command
) -> AsyncIterator[None]:
    """Wraps a change from `now` to `plan`, and refuses one that would lose a request.

    Requests that continue move only once every replica has the new weights. So a change that fails gives them no token.
    """
    if command.in_flight == "continue":
        if not await off_loop(now.served.successor, plan.served):
            message = "Requests can continue only between models that generate text, with the same tokens and images."
            raise invalid("in_flight", f"{message} Leave in_flight out, and they finish on the present weights.")
        publisher.continue_on = plan.desired.epoch
    elif publisher.paused and not command.force and (kept := (await publisher.sync()).demand.open):
        supervisor = publisher.supervisor
        replicas = [each.replica for each in supervisor.monitors if each.replica and each.serves]
        if supervisor.asleep or not await fits_beside(replicas, plan.desired):
            raise OperationFailed(
                f"The model is paused with {kept} open request(s), and their weights cannot stay beside the new ones. "
                "Set in_flight to continue, or resume first, or end them with force.",
                conflict=True,
            )
    try:
        yield
    finally:
        publisher.continue_on = 0
