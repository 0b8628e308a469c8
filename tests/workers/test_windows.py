"""Models whose sliding layers free the KV behind their window, and how their cache is sized."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from replicas import LocalReplica, make_spec
from shardline_cluster.sizing.nodes import fixed_bytes, size_cache
from shardline_core.errors import SetupError
from shardline_workers.engine.spec import fit_to_room
from shardline_workers.kv_cache.spec import CacheBlocks, CacheFormat, PagedKv
from shardline_workers.kv_cache.split import CacheSplit
from tiny import Oracle, write_model

PROMPT = [(7 * i * i + 3) % 301 for i in range(400)]
ASKED = {"max_tokens": 40, "logprobs": 2, "seed": 1}


@pytest.mark.parametrize(("family", "tp"), [("gemma4_text", 3), ("llama4_text", 1), ("gpt_oss", 2), ("mistral", 1)])
def test_a_longer_context_in_less_memory_gives_the_same_bits_in_every_circumstance(tmp_path, family, tp):
    write_model(tmp_path, family=family)
    replica = LocalReplica(tmp_path, tp=tp, kv_cache_tokens=416)
    spec, prompt = replica.spec, PROMPT[:385]
    assert spec.blocks.window * 16 <= 416 < spec.max_model_len
    for rank, runner in enumerate(replica.runners):
        assert sum(layer.cache.nbytes for layer in runner.layers.caches) <= 416 * spec.weights.rank_kv_bytes(rank)
    unsplit = replace(spec, kv_cache_tokens=1024, cache_split=CacheSplit())
    expected = LocalReplica(None, unsplit).answer(prompt, **ASKED)
    ours = [entry.chosen for entry in expected.logprobs]
    assert ours == pytest.approx(Oracle(tmp_path).logprobs(prompt + expected.tokens)[-40:], abs=2e-4)

    alone, cached = (replica.answer(prompt, **ASKED) for _ in range(2))
    assert alone == cached == expected
    assert (alone.cached_tokens, cached.cached_tokens) == (0, 384)

    replica.restart(replace(spec, step_tokens=29))
    others = [replica.submit(PROMPT[start : start + 9], max_tokens=70) for start in range(1, 4)]
    choices = [replica.submit(prompt, **ASKED, choice=choice) for choice in range(2)]
    others += [replica.submit(PROMPT[start : start + 9], max_tokens=70) for start in range(4, 12)]
    replica.finish()
    assert replica.report.load.preemptions
    assert choices[0] == expected != choices[1]
    assert {other.finish for other in others} == {"length"}

    replica.restart()
    moved = replica.submit(prompt, **ASKED)
    while len(moved.tokens) < 25:
        replica.step()
    replica.restart()
    replica.resume(prompt, moved, **ASKED)
    assert moved == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 50)), min_size=1, max_size=3),
    st.sampled_from([1, 128, 1024, 8192]),
    st.integers(1, 1 << 17),
    st.integers(1, 1 << 18),
)
def test_a_split_stays_within_every_ranks_memory_and_holds_no_less_context(layers, window, longest, tokens):
    kinds = PagedKv(range(1), 16, 0), PagedKv(range(1), 16, window)
    split = CacheSplit.of(
        [Counter(dict(zip(kinds, own, strict=True))) for own in layers], CacheFormat("cpu", 2), longest
    )
    blocks, budget = split.blocks(tokens), -(-tokens // 16)
    for full, sliding in layers:
        assert full * blocks.full + sliding * (blocks.window or blocks.full) <= (full + sliding) * budget
    assert split.sequences(16 * budget, context := split.context(tokens)) >= 1
    assert tokens <= context <= split.context(tokens + 1)
    assert split.context(least := split.tokens_for(context)) >= context > split.context(least - 1)


def test_the_context_is_sized_by_what_the_full_layers_hold(tmp_path):
    shape = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "max_position_embeddings": 8192}
    write_model(tmp_path, family="gemma3_text", **shape)
    spec = make_spec(tmp_path, kv_cache_tokens=1024)
    assert (spec.blocks, spec.max_model_len) == (CacheBlocks(236, 29), 3776)
    assert make_spec(tmp_path, kv_cache_tokens=1024, max_model_len=3776).blocks == spec.blocks
    with pytest.raises(SetupError, match="--max-model-len 3777 does not fit --kv-cache-tokens 1024"):
        make_spec(tmp_path, kv_cache_tokens=1024, max_model_len=3777)
    assert make_spec(tmp_path, kv_cache_tokens=1024, max_model_len=64).blocks == CacheBlocks(64)  # nothing would slide

    memory = fixed_bytes(spec.weights) + 1024 * spec.weights.kv_bytes_per_token
    assert size_cache(spec.weights, memory, None, 3776) == (1024, 3776)
    with pytest.raises(SetupError, match="At most 3776 fit"):
        size_cache(spec.weights, memory, None, 8192)

    on_gpu = replace(spec, measure_kv=True, max_model_len=8192)
    assert fit_to_room(replace(on_gpu, shrink_context=True), 1024).max_model_len == 3776
    with pytest.raises(SetupError, match="room for 3776 tokens"):
        fit_to_room(on_gpu, 1024)
