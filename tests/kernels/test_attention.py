from itertools import pairwise

import numpy as np
import pytest
import torch

from batches import make_batch, random
from shardline_kernels.backends import open_backend
from shardline_kernels.ops import BLOCK_TOKENS, Limits, first_seen

BLOCKS = 96
SHAPES = [(1, 1, 2), (9, 3, 64), (4, 4, 24), (7, 1, 80), (2, 1, 256), (0, 0, 64)]  # heads, KV heads, head size


class Layer:
    """Attention over a few sequences whose blocks are scattered through one cache."""

    def __init__(self, backend, shape, dtype, lengths, poisoned=False, images=(), **scoring):
        heads, kv_heads, head_dim = shape
        self.qkv = [random(length, (heads + 2 * kv_heads) * head_dim, seed=i) for i, length in enumerate(lengths)]
        order = iter(torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).tolist())
        self.tables = [[next(order) for _ in range(-(-length // BLOCK_TOKENS))] for length in lengths]
        angles = torch.arange(max(lengths))[:, None] * random(head_dim // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.cache = backend.new_cache(BLOCKS, kv_heads, head_dim, dtype)
        if poisoned:
            self.cache.data.fill_(torch.nan)
        self.backend, self.scale, self.scoring = backend, head_dim**-0.5, scoring
        self.horizons = np.arange(max(lengths), dtype=np.int32)
        for start, end in images:
            self.horizons[start:end] = end - 1

    def step(self, *chunks):
        """Each chunk is (sequence, start, end)."""
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in chunks])
        forward = self.backend.record(
            lambda ops: ops.attention(ops.store_kv(qkv, self.rope, self.cache), self.cache, self.scale, **self.scoring),
            Limits(len(qkv), 1),
        )
        batch = make_batch([(start, end - start, self.tables[s]) for s, start, end in chunks])
        return forward(batch._replace(horizons=self.horizons[batch.positions])).clone()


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


@pytest.mark.parametrize(
    ("shape", "scoring"),
    [
        ((4, 2, 24), {"window": 100, "sinks": random(4) * 4}),
        ((3, 1, 24), {"window": 270, "chunked": True}),
        ((2, 1, 512), {"window": 33, "chunked": True, "softcap": 1.5}),
    ],
    ids=["sinks", "chunks", "softcap"],
)
def test_each_way_to_score_matches_the_reference_and_keeps_its_bits_in_decode(native, reference, shape, scoring):
    ours, theirs = (Layer(backend, shape, torch.float32, [560], **scoring) for backend in (native, reference))
    whole = ours.step((0, 0, 560))
    torch.testing.assert_close(whole, theirs.step((0, 0, 560)), atol=2e-5, rtol=0)
    for start, end in [(255, 256), (269, 270), (270, 271), (250, 290), (539, 540), (540, 541), (250, 262), (349, 360)]:
        assert torch.equal(ours.step((0, start, end)), whole[start:end])


@pytest.mark.parametrize("scoring", [{}, {"window": 20}, {"window": 300, "softcap": 2.0}], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 1, 24)], ids=str)
def test_an_image_sees_itself_in_a_bidirectional_layer_with_the_same_bits_in_any_chunk(
    native, reference, shape, scoring
):
    def layer(backend, images=((3, 8), (8, 10), (249, 262), (500, 531)), bidirectional=True):
        return Layer(backend, shape, torch.float32, [540], True, images, bidirectional=bidirectional, **scoring)

    whole, ours = layer(native).step((0, 0, 540)), layer(native)
    torch.testing.assert_close(whole, layer(reference).step((0, 0, 540)), atol=2e-5, rtol=0)
    causal = layer(native, images=()).step((0, 0, 540))
    assert not torch.equal(whole[249], causal[249])
    assert torch.equal(layer(native, bidirectional=False).step((0, 0, 540)), causal)
    for start, end in pairwise([0, 3, 10, 248, 249, 262, 263, 500, 531, 540]):
        assert torch.equal(ours.step((0, start, end)), whole[start:end])


@pytest.mark.parametrize("horizons", [[0, 0, 2], [2, 1, 2], [0, 3, 3]])
def test_a_horizon_that_is_behind_its_row_descends_or_leaves_the_chunk_is_refused(native, horizons):
    layer = Layer(native, (2, 1, 16), torch.float32, [3], bidirectional=True)
    layer.horizons[:] = horizons
    with pytest.raises(ValueError, match="a horizon is"):
        layer.step((0, 0, 3))


@pytest.mark.parametrize("interleaved", [False, True])
def test_mrope_rotates_each_pair_by_its_own_axis(native, reference, interleaved):
    def rotated(backend, axes, places):
        cache, rope = backend.new_cache(1, 1, 24, torch.float32), random(2, 50, 10)
        qkv, axes = random(6, 96), None if axes is None else torch.tensor(axes, dtype=torch.int32)

        def forward(ops):
            q = ops.store_kv(qkv, rope, cache, interleaved=interleaved, axes=axes)
            return ops.concat(q, ops.attention(q, cache, 0.1))

        batch = make_batch([(0, 6, [0])], rotations=[1])._replace(rope_positions=places)
        return backend.record(forward, Limits(6, 1))(batch).clone()

    axes, places = [0, 1, 2, 1, 2], np.random.default_rng(0).integers(50, size=(6, 3), dtype=np.int32)
    torch.testing.assert_close(rotated(native, axes, places), rotated(reference, axes, places))
    plain, text = rotated(native, None, None), np.arange(6, dtype=np.int32)[:, None].repeat(3, 1)
    assert not torch.equal(rotated(native, axes, places), plain)
    assert all(torch.equal(rotated(native, *each), plain) for each in [(axes, text), (axes, None), (None, places)])
    for wrong in [(axes, places + 50), (axes, places[:5]), ([0, 1, 2, 3, 0], places), (axes[:4], places)]:
        with pytest.raises(ValueError, match=r"out of range|do not agree|axis is not|axes do not match"):
            rotated(native, *wrong)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_window_reads_its_own_table_and_nothing_behind_it(native, reference, chunked):
    for backend in (reference, native):
        layer = Layer(backend, (4, 2, 24), torch.float32, [300], window=40, chunked=chunked)
        whole, small = layer.step((0, 0, 300)), backend.new_cache(6, 2, 24, torch.float32)
        small.data.fill_(torch.nan)
        for start in range(0, 300, 20):
            qkv, first = layer.qkv[0][start : start + 20], first_seen(start, 40, chunked) // BLOCK_TOKENS

            def forward(ops, qkv=qkv, layer=layer, small=small):
                ops.store_kv(qkv, layer.rope, layer.cache)
                q = ops.store_kv(qkv, layer.rope, small, windowed=True)
                return ops.attention(q, small, layer.scale, **layer.scoring)

            ring = np.array([[0 if block < first else 1 + block % 5 for block in range(19)]], np.int32)
            batch = make_batch([(start, 20, layer.tables[0])])._replace(window_tables=ring)
            result = (recording := backend.record(forward, Limits(20, 1)))(batch)
            torch.testing.assert_close(result, whole[start : start + 20], rtol=0, atol=2e-6 * (backend is reference))
    with pytest.raises(ValueError, match="outside the cache"):
        recording(batch._replace(window_tables=ring + 6))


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
