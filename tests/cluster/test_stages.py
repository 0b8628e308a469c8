"""Which ranks form a pipeline's stages, where new ones go, and how much each stage may hold."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_cluster.replica.stages import form_stages, plan_growth
from shardline_cluster.sizing.nodes import GIB, Node, share_nodes
from shardline_core.errors import SetupError
from shardline_kernels.gpu import describe_gpu, local_gpu_ids

SIZES = st.integers(1, 5)


@given(SIZES, SIZES, st.data())
def test_as_many_stages_as_possible_stay_inside_a_node_and_rank_0_leads_the_last(tp, pp, data):
    nodes = data.draw(st.lists(st.sampled_from("abc"), min_size=tp * pp, max_size=tp * pp))
    stages = form_stages(nodes, tp)
    assert sorted(rank for stage in stages for rank in stage) == list(range(tp * pp))
    assert (stages[0][0], set(map(len, stages))) == (0, {tp})
    inside = sum(len({nodes[rank] for rank in stage}) == 1 for stage in stages)
    assert inside == sum(count // tp for count in Counter(nodes).values())


@given(SIZES, st.integers(0, 5), st.integers(0, 3), st.integers(0, 3))
def test_a_replica_that_grows_keeps_every_stage_inside_a_node(tp, pp, more_tp, more_pp):
    nodes = [f"old {stage}" for stage in range(pp) for _ in range(tp)]
    tp, pp = tp + more_tp, pp + more_pp
    for index, (home, count) in enumerate(plan_growth(nodes, tp * pp, tp)):
        nodes += [home or f"new {index}"] * count
    assert [len({nodes[rank] for rank in stage}) for stage in form_stages(nodes, tp)] == [1] * pp


def test_each_stage_gets_a_nodes_cores_and_memory():
    share = share_nodes([Node(8, 10 * GIB)] * 2, 1, 2, None, pp=2)
    assert (share.threads, share.spans, share.replica_memory_bytes) == (4, False, 20 * GIB)


def test_too_few_gpus_for_the_stages_are_named(monkeypatch):
    monkeypatch.setenv("SHARDLINE_EMULATED_GPUS", "3")
    with pytest.raises(SetupError, match="at --tp 2 and --pp 2 need 4 GPUs; the cluster has 3 free"):
        share_nodes([Node(8, GIB, tuple(map(describe_gpu, local_gpu_ids())))], 1, 2, None, "cuda", pp=2)
