"""A block's bytes do not depend on how its replica is sharded."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_heads import Head
from replicas import LocalReplica
from tiny import write_model

PROMPT = [(7 * i * i + 3) % 290 for i in range(33)]
FAMILIES = ["llama", "gemma4_text", "deepseek_v32", "qwen3_next", "nemotron_h", "lfm2", "starcoder2", "glm4_moe"]
SIZES = (1, 2, 5)  # five ranks outnumber the KV heads, and do not divide the rest


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    @cache
    def write(family):
        model = write_model(tmp_path_factory.mktemp(family), family=family)
        return Head(family).add_to(model) if family == "glm4_moe" else model

    @cache
    def start(family, tp, **flags):
        flags |= {"speculate": "mtp"} if family == "glm4_moe" else {}
        return LocalReplica(write(family), tp=tp, kv_cache_tokens=416, **flags)

    return start


@pytest.mark.parametrize(
    ("family", "flags"), [*((each, {}) for each in FAMILIES), ("llama", {"backend": "reference"})], ids=str
)
def test_what_one_tp_size_computes_is_laid_out_as_any_other_lays_it_out(replicas, family, flags):
    exported = []
    for tp in SIZES:
        (replica := replicas(family, tp, **flags)).restart()
        replica.answer(PROMPT, max_tokens=1)
        copier, pools = replica.copier(), replica.engine._scheduler.pools
        last = next(reversed(pools[0]._block_of))
        blocks = [copier.read(index, pool.match([last])) for index, pool in enumerate(pools)]
        exported.append(np.concatenate([each.view(np.float32)[0] for each in blocks]))
    assert np.count_nonzero(exported[0]) > len(exported[0]) / 2
    for other in exported[1:]:
        np.testing.assert_allclose(other, exported[0], atol=2e-4)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(FAMILIES), st.sampled_from(SIZES), st.integers(0, 2**32), st.data())
def test_any_bytes_come_back_from_any_blocks_and_no_other_block_changes(replicas, family, tp, seed, data):
    replica, random = replicas(family, tp), np.random.default_rng(seed)
    copier, counts = replica.copier(), replica.spec.blocks
    pool = data.draw(st.integers(0, 1 if counts.window or counts.states else 0))
    count, size = (counts.window or counts.states) if pool else counts.full, copier.layouts[pool].size
    assert copier.layouts[pool].shapes == replicas(family, 1).copier().layouts[pool].shapes
    everything = random.integers(0, 256, (count, size), np.uint8)
    copier.write(pool, range(count), everything)
    blocks = data.draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))
    everything[blocks] = random.integers(0, 256, (len(blocks), size), np.uint8)
    copier.write(pool, blocks, everything[blocks])
    order = random.permutation(count).tolist()
    assert np.array_equal(copier.read(pool, order), everything[order])
