"""Lets the cores follow the work: models that are busy on one node share its cores, and one alone has them all."""

import asyncio
import contextlib
from collections import Counter, defaultdict

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.host import Host
from shardline_cluster.nodes import node_cores
from shardline_cluster.replica.replica import FAULTS, Replica
from shardline_cluster.sizing.cores import Threads, divide_cores

TICK_SECONDS = 0.1  # a model counts as busy from its second tick, so a lone short request takes nobody's threads


class CoreSharing:
    """Sets the CPU ranks' threads. Each model is planned as if it were alone, and keeps those threads while idle."""

    def __init__(self, host: Host, most_cores: float) -> None:
        self._host = host
        self._most_cores = most_cores  # that any node had free for this server
        self._cores: dict[str, float] = {}  # by node id
        self._tuning: dict[Replica, asyncio.Task[None]] = {}

    async def run(self) -> None:
        before: set[str] = set()
        shared = False
        while True:
            await asyncio.sleep(TICK_SECONDS if shared else 10 * TICK_SECONDS)
            if shared := shared or self._host.commons.several:
                now = {key for key, each in self._host.tenants.items() if each.demand.open}
                await self._share(now & before)
                before = now

    async def _share(self, busy: set[str]) -> None:
        replicas = {
            replica: (key, Threads(replica.current.spec.threads, replica.current.spec.spin))
            for key, tenant in self._host.tenants.items()
            for monitor in tenant.supervisor.monitors
            if (replica := monitor.replica) and monitor.serves and replica.current
            if replica.current.spec.weights.device == "cpu"
        }
        ranks = defaultdict[str, Counter[str]](Counter)  # by node, and then by deployment
        for replica, (key, _) in replicas.items():
            for process in replica.ranks.processes[: replica.size] if key in busy else ():
                ranks[process.node_id][key] += 1
        if ranks.keys() - self._cores.keys():
            self._cores = dict.fromkeys(ranks, self._most_cores) | await off_loop(node_cores)
            return
        alone = dict(replicas.values())
        shares = [
            divide_cores(min(self._cores[node], self._most_cores), {key: (n, alone[key]) for key, n in counts.items()})
            for node, counts in ranks.items()
        ]
        for replica, (key, own) in replicas.items():
            threads = min([own, *(each[key] for each in shares if key in each)])
            if threads != replica.threads and replica not in self._tuning:
                self._tuning[replica] = asyncio.create_task(self._tune(replica, threads))

    async def _tune(self, replica: Replica, threads: Threads) -> None:
        """Runs as a task of its own, so that a replica in a long step holds up no other."""
        with contextlib.suppress(*FAULTS):  # it has failed or swapped its weights meanwhile
            await replica.tune(threads)
        del self._tuning[replica]
