"""What a change checks, and how it gives way, when a host is short of memory. A test cannot starve a real one."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from shardline_cluster.control.planner import Planner
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.revision import ProgressTracker, Revision
from shardline_cluster.rolling_update import RollingUpdate
from shardline_cluster.sizing.nodes import GIB, RANK_OVERHEAD_BYTES, Node
from shardline_cluster.state import OperationFailed, ReplicaLimits
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_workers.rank.rpc import MemoryUse
from tiny import write_model


def replica(device, free_gib):
    """Two ranks on one node, each with 10 GiB of weights."""

    async def call(_, ranks):
        return [msgspec.to_builtins(MemoryUse(10 * GIB, GIB, free_gib * GIB, 0.0, 0)) for _ in ranks]

    ranks = SimpleNamespace(processes=[SimpleNamespace(node="10.0.0.1")] * 2, usable=2)
    current = SimpleNamespace(spec=SimpleNamespace(weights=SimpleNamespace(device=device)))
    return SimpleNamespace(id="r0", ranks=ranks, current=current, call=call)


def test_sleep_is_refused_if_the_host_has_no_room_for_the_weights_that_leave_its_gpus():
    def sleep(*replicas):
        return asyncio.run(RollingUpdate(replicas, None, ProgressTracker(Revision())).prepare())

    with pytest.raises(
        OperationFailed, match=r"off the GPUs needs 40.0 GiB of memory on node 10.0.0.1, which has 39.0"
    ):
        sleep(replica("cuda", 39), replica("cuda", 39))
    assert sleep(replica("cuda", 39)) == sleep(replica("cpu", 1)) == []


def test_more_replicas_shorten_a_default_context_and_not_one_that_was_asked_for(tmp_path):
    model = str(write_model(tmp_path, max_position_embeddings=65_536))

    def contexts(**flags):
        settings, node = ServeSettings(model=model, **flags), Node(4, 4 * (RANK_OVERHEAD_BYTES + (20 << 20)))
        planner = Planner(settings, ReplicaLimits(1, 1), [node])
        plans = [planner.first(resolve_model(settings), None)]
        plans += [planner.scale(plans[0], ReplicaLimits(count, count)) for count in (3, 4)]
        return [plan.desired.spec.max_model_len for plan in plans]

    first, with_three, with_four = contexts()
    assert first == with_three == 65_536 > with_four
    with pytest.raises(SetupError, match="--max-model-len 65536 needs"):
        contexts(max_model_len=65_536)
