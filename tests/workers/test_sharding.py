import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_workers.models.axes import Axis, Split
from shardline_workers.models.sharding import Shard
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.base import NO_ROPE

sizes = st.integers(1, 3000)


def test_the_specs_are_imported_without_torch():
    code = "import sys, shardline_workers.engine.spec; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(1, 12), st.integers(1, 8), sizes, sizes, st.integers(1, 40))
def test_cuts_cover_each_axis_once_and_keep_heads_with_their_kv(kv_heads, per_kv, intermediate, vocab_size, tp):
    attention = Attention(kv_heads * per_kv, kv_heads, 1, NO_ROPE)
    query, kv, mlp, vocabulary = attention.query_axis, attention.kv_axis, Split(intermediate), Split(vocab_size)
    shards = [Shard(None, rank, tp) for rank in range(tp)]
    for axis, size in [(query, attention.heads), (mlp, intermediate), (vocabulary, vocab_size)]:
        assert [index for shard in shards for index in shard.span(axis)] == list(range(size))
    for axis in (query, kv, mlp, vocabulary, Axis(intermediate)):
        originals = [index for shard in shards if not shard.is_copy(axis) for index in shard.span(axis)]
        assert originals == list(range(axis.size))
    for shard in shards:
        queries, own = shard.span(query), shard.span(kv)
        # The kernels give each of a rank's KV heads an equal run of its query heads.
        assert [head // per_kv for head in queries] == [head for head in own for _ in range(len(queries) // len(own))]
        assert bool(own) == bool(queries)
        assert attention.cache(shard.rank, tp).heads == own
        assert len(own) <= -(-kv_heads // tp)
        assert len(shard.span(mlp)) < intermediate / tp + 32
