from itertools import pairwise

import pytest
import torch

from batches import make_batch, random
from shardline_kernels.backends import open_backend
from shardline_kernels.ops import BLOCK_TOKENS, Limits

BLOCKS = 96
SHAPES = [(1, 1, 2), (9, 3, 64), (4, 4, 24), (7, 1, 80), (2, 1, 256), (0, 0, 64)]  # heads, KV heads, head size


class Layer:
    """Attention over a few sequences whose blocks are scattered through one cache."""

    def __init__(self, backend, shape, dtype, lengths, poisoned=False):
        heads, kv_heads, head_dim = shape
        self.qkv = [random(length, (heads + 2 * kv_heads) * head_dim, seed=i) for i, length in enumerate(lengths)]
        order = iter(torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).tolist())
        self.tables = [[next(order) for _ in range(-(-length // BLOCK_TOKENS))] for length in lengths]
        angles = torch.arange(max(lengths))[:, None] * random(head_dim // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.cache = backend.new_cache(BLOCKS, kv_heads, head_dim, dtype)
        if poisoned:
            self.cache.data.fill_(torch.nan)
        self.backend, self.scale = backend, head_dim**-0.5

    def step(self, *chunks):
        """Each chunk is (sequence, start, end)."""
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in chunks])
        forward = self.backend.record(
            lambda ops: ops.attention(ops.store_kv(qkv, self.rope, self.cache), self.cache, self.scale),
            Limits(len(qkv), 1),
        )
        return forward(make_batch([(start, end - start, self.tables[s]) for s, start, end in chunks])).clone()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-3)])
def test_attention_matches_the_reference(native, reference, shape, dtype, tolerance):
    ours, theirs = (Layer(backend, shape, dtype, [530, 17, 258]) for backend in (native, reference))
    for chunks in [[(0, 0, 250), (1, 0, 1)], [(1, 1, 17), (0, 250, 529), (2, 0, 257)], [(0, 529, 530), (2, 257, 258)]]:
        torch.testing.assert_close(ours.step(*chunks), theirs.step(*chunks), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_prefill_and_decode_agree_to_the_bit_over_stale_blocks(native, native_name, shape, dtype):
    whole = Layer(open_backend(native_name, 1, spin=False), shape, dtype, [800, 40]).step((0, 0, 800))
    layer = Layer(native, shape, dtype, [800, 40], poisoned=True)
    cuts = [0, 1, 2, 15, 17, 100, 255, 256, 257, 258, 511, 514, 515, 798, 799, 800]
    for i, (start, end) in enumerate(pairwise(cuts)):
        assert torch.equal(layer.step((1, i, i + 1), (0, start, end))[1:], whole[start:end])


def test_keys_and_values_past_float16_saturate(native):
    layer = Layer(native, (2, 1, 16), torch.float16, [3])
    layer.qkv[0][:, 32:] = 1e6
    assert torch.allclose(layer.step((0, 0, 3)), torch.tensor(65504.0))


def test_a_block_outside_the_cache_is_refused(native):
    layer = Layer(native, (2, 1, 16), torch.float32, [3])
    layer.tables[0] = [BLOCKS]
    with pytest.raises(ValueError, match="outside the cache"):
        layer.step((0, 0, 3))


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("spoiled", [1, 16, 17, 21])
def test_a_nan_never_reaches_an_earlier_token(native, reference, shape, spoiled):
    for backend in (native, reference):
        layer = Layer(backend, shape, torch.float16, [24])
        clean = layer.step((0, 0, 24))
        layer.qkv[0][spoiled] = torch.nan
        result = layer.step((0, 0, 24))
        assert torch.equal(result[:spoiled], clean[:spoiled])
        assert result[spoiled:].isnan().all()
