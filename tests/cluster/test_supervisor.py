"""A race that a real cluster cannot be made to lose on demand."""

import asyncio
from types import SimpleNamespace

from shardline_cluster.replica.placement import Commons, ReplicaConfig
from shardline_cluster.state import DrainPolicy, EpochSpec, ReplicaLimits
from shardline_cluster.supervisor import Supervisor


def weights(epoch):
    return EpochSpec(epoch, SimpleNamespace(weights=SimpleNamespace(source=epoch, device="cuda")))


def test_a_replica_that_starts_while_a_load_checks_the_nodes_gets_the_new_weights():
    supervisor = Supervisor(weights(1), ReplicaLimits(1, 1), False, ReplicaConfig(()), Commons(None))
    starting = []

    async def check_nodes(*_):
        starting.append(asyncio.create_task(supervisor._set.stable_state()))  # which a new replica asks what to load
        await asyncio.sleep(0)

    async def load():
        await supervisor._roll([], weights(2), False, DrainPolicy(60, False))
        return await starting[0]

    supervisor._set.checker.require = check_nodes
    assert asyncio.run(load()) == (weights(2), False)
