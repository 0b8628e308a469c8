import pytest

from replicas import make_spec
from shardline_cluster.sizing.nodes import GIB, Node, reshare, share_nodes, size_cache
from shardline_core.errors import SetupError
from tiny import SMOL


@pytest.mark.parametrize(
    ("cores", "replicas", "tp", "threads", "expected"),
    [
        ([8], 1, 1, None, (8, 8, True)),
        ([8], 1, 3, None, (2, 2, True)),
        ([8], 2, 2, 1, (1, 1, True)),
        ([8], 1, 2, 6, (4, 6, False)),
        ([2], 1, 3, None, (0.5, 1, False)),
        ([2], 3, 2, None, (0.3333, 1, False)),
        ([0, 8, 4], 3, 2, None, (2, 2, True)),
        ([1, 1], 2, 2, None, (0.5, 1, False)),
        ([4, 4], 1, 2, None, (2, 2, True)),
    ],
)
def test_cores_are_shared_out_so_that_each_replica_fits_one_node(cores, replicas, tp, threads, expected):
    share = share_nodes([Node(count, 8 * GIB) for count in cores], replicas, tp, threads)
    assert (share.cores, share.threads, share.spin, share.spans) == (*expected, False)


@pytest.mark.parametrize(("cores", "threads", "expected"), [([1, 1], None, 1), ([4, 4], 4, 4), ([0, 2, 3], 2, 2)])
def test_a_replica_spans_nodes_only_to_give_each_rank_its_threads(cores, threads, expected):
    share = share_nodes([Node(count, 8 * GIB) for count in cores], 1, 2, threads)
    assert (share.cores, share.threads, share.spans, share.replica_memory_bytes) == (expected, expected, True, 16 * GIB)


def test_a_reshard_shares_out_the_cores_that_were_reserved():
    packed, spanning = share_nodes([Node(8, GIB)], 1, 2, None), share_nodes([Node(4, GIB)] * 2, 1, 2, 4)
    assert [reshare(packed, 2, tp, None).threads for tp in (1, 3, 4, 16)] == [8, 2, 2, 1]
    assert [reshare(spanning, 2, tp, None).threads for tp in (1, 3, 4)] == [4, 2, 2]


def test_replicas_on_one_node_share_its_memory():
    assert share_nodes([Node(8, 12 * GIB), Node(4, 9 * GIB)], 3, 1, None).replica_memory_bytes == 6 * GIB


@pytest.fixture(scope="module")
def weights():
    return make_spec(SMOL).weights


def test_the_default_cache_is_modest_and_sets_the_context_when_small(weights):
    tokens, length = size_cache(weights, 500 * GIB, None, None)
    assert (round(tokens * weights.kv_bytes_per_token / GIB), length) == (4, 8192)
    tokens, length = size_cache(weights, 700 << 20, None, None)
    assert tokens == length < 8192
    assert size_cache(weights, GIB, 100, None) == (100, 100)


@pytest.mark.parametrize(
    ("memory", "tokens", "length", "message"),
    [
        (GIB // 4, None, None, "needs 0.5 GiB before its KV cache, and has 0.2 GiB"),
        (GIB, 10**6, None, "--kv-cache-tokens 1000000 needs 21.5 GiB"),
        (GIB, None, 9000, "--max-model-len 9000 is past the model's limit of 8192"),
        (GIB, 100, 200, "--max-model-len 200 does not fit --kv-cache-tokens 100"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_figures(weights, memory, tokens, length, message):
    with pytest.raises(SetupError, match=message):
        size_cache(weights, memory, tokens, length)
