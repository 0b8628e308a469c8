"""Shares the nodes' memory and GPUs among the deployments, and starts and stops those that run on demand."""

import asyncio
import contextlib
import time

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.catalog import logging_about
from shardline_cluster.control.desired import ServerState
from shardline_cluster.control.tenant import Tenant
from shardline_cluster.nodes import cluster_size
from shardline_cluster.replica.placement import Commons
from shardline_cluster.sizing.budget import Footprint, Need, check_fit, total
from shardline_cluster.sizing.residency import count_spares, decide
from shardline_cluster.state import ReplicaLimits

TICK_SECONDS = 0.1
NODES_SECONDS = 3.0  # between two looks at the size of a joined cluster


class Host:
    """Carries out the decisions of `residency.decide`, and keeps the spare ranks."""

    def __init__(self, server: ServerState, commons: Commons) -> None:
        self._server, self.commons = server, commons
        self._budget = Footprint.of_nodes(server.nodes)
        self.tenants: dict[str, Tenant] = {}  # by deployment id
        self._changed = asyncio.Event()

    @property
    def free(self) -> Footprint:
        return self._budget - total(each.taken for each in self.tenants.values())

    def fair_bytes(self, deployment_id: str, limits: ReplicaLimits) -> int | None:
        """Returns the memory that each of a deployment's replicas could have if all of the others ran too."""
        others = [each for key, each in self.tenants.items() if key != deployment_id]
        taken = total(each.replica * each.supervisor.limits.largest for each in others)
        return (self._budget - taken).memory_bytes // limits.largest if others else None

    def check(self, tenant: Tenant, need: Need) -> None:
        """Raises SetupError if some model could never run once this one needs so much. A joined cluster may grow."""
        if not self._server.settings.ray_address:
            check_fit([need if each is tenant else each.need for each in self.tenants.values()], self._budget)

    async def run(self) -> None:
        await asyncio.gather(self._review_often(), self._follow_cluster())

    def review_soon(self) -> None:
        self._changed.set()

    def review(self) -> None:
        now, tenants = time.monotonic(), list(self.tenants.values())
        self.commons.several = len(tenants) > 1
        residents = []
        for tenant in tenants:
            with logging_about(tenant.listing):
                residents.append(tenant.observe(now))
        decision = decide(now, self._budget, residents)
        for tenant in tenants:
            with logging_about(tenant.listing):
                if (key := tenant.listing.id) in decision.grant:
                    tenant.grant()
                elif key in decision.stop:
                    tenant.stop(decision.stop[key])
                tenant.hold(key in decision.hold)
        sizes: dict[bool, list[int]] = {False: [], True: []}  # by whether the model has ranks
        for each in tenants:
            if ranks := each.supervisor.limits.spare_ranks(each.supervisor.desired.spec):
                sizes[any(monitor.replica for monitor in each.supervisor.monitors)].append(ranks)
        spares = count_spares(sizes[False], sizes[True])
        self.commons.spares.keep(spares, may_start=not any(each.is_starting for each in tenants))

    async def _review_often(self) -> None:
        while True:
            self._changed.clear()
            self.review()
            watchful = any(each.on_demand for each in self.tenants.values())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), TICK_SECONDS if watchful else NODES_SECONDS)

    async def _follow_cluster(self) -> None:
        """Changes the budget by what a joined cluster has gained or lost since the server started."""
        while self._server.settings.ray_address:
            await asyncio.sleep(NODES_SECONDS)
            if self.commons.several:
                gained = await off_loop(cluster_size) - self._server.cluster_size
                self._budget = Footprint.of_nodes(self._server.nodes) + gained
