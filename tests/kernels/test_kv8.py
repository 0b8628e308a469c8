"""The 8-bit KV cache: its rounding in the reference, and the CPU's kernels against that."""

from itertools import pairwise

import pytest
import torch

from batches import random
from shardline_kernels import kv8
from shardline_kernels.backends import open_backend
from tests.kernels.test_attention import SHAPES, Layer
from tests.kernels.test_latent import Layer as LatentLayer
from tests.kernels.test_latent import Shape

STEPS = [[(0, 0, 250), (1, 0, 1)], [(1, 1, 17), (0, 250, 289)], [(0, 289, 290)]]


def relative_error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize("width", [2, 24, 64, 80, 512])
def test_the_rotation_keeps_dot_products_and_spreads_a_channel(width):
    rotation = kv8.hadamard(torch.eye(width))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))
    assert rotation.abs().max() == pytest.approx((width & -width) ** -0.5)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 0.01), (kv8.FP8, 0.04)])
@pytest.mark.parametrize("rank", [None, 5])
def test_each_vector_is_rounded_at_its_own_size(dtype, limit, rank):
    x, slots = random(5, 22) * torch.tensor([1e-20, 1, 1e20, 0, torch.nan])[:, None], torch.arange(5)
    x[:, rank or 22 :] *= 1000  # a latent vector's rotated key has a scale of its own
    cache = torch.empty(5, 22 + kv8.scale_bytes(dtype, latent=bool(rank)), dtype=dtype)
    kv8.write(cache, slots, x, rank)
    found = kv8.read(cache, slots, rank).double()
    assert all(relative_error(found[row, :rank], x[row, :rank].double()) < limit for row in range(3))
    assert not found[3].any()
    assert found[4].isnan().all()


def test_a_large_channel_of_the_keys_costs_little(reference):
    exact, rounded = (Layer(reference, (1, 1, 64), dtype, [200]) for dtype in (torch.float32, torch.int8))
    for layer in (exact, rounded):
        layer.rope = layer.rope.new_tensor([1, 0]).repeat_interleave(32).expand(200, 64)
        layer.qkv[0][:, 0], layer.qkv[0][:, 64] = 0, 50
    assert relative_error(rounded.step((0, 0, 200)), exact.step((0, 0, 200))) < 0.03  # 0.1 with no rotation


@pytest.mark.parametrize(
    ("shape", "scoring"),
    [
        *((shape, {}) for shape in SHAPES),
        ((4, 2, 24), {"window": 100, "sinks": random(4) * 4}),
        ((2, 1, 512), {"window": 33, "chunked": True, "softcap": 1.5}),
    ],
    ids=lambda value: str(value if isinstance(value, tuple) else list(value)),
)
def test_attention_matches_the_reference(native, reference, shape, scoring):
    ours, theirs = (Layer(backend, shape, torch.int8, [290, 17], **scoring) for backend in (native, reference))
    for chunks in STEPS:
        torch.testing.assert_close(ours.step(*chunks), theirs.step(*chunks), atol=2e-5, rtol=0)


@pytest.mark.parametrize("scoring", [{}, {"window": 270}], ids=str)
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_prefill_and_decode_agree_to_the_bit_over_stale_blocks(native, native_name, shape, scoring):
    whole = Layer(open_backend(native_name, 1, spin=False), shape, torch.int8, [530, 40], **scoring).step((0, 0, 530))
    layer = Layer(native, shape, torch.int8, [530, 40], **scoring)
    layer.cache.data.fill_(-1)  # as a scale, these bytes are NaN
    for i, (start, end) in enumerate(pairwise([0, 1, 2, 15, 17, 100, 255, 256, 257, 511, 514, 515, 529, 530])):
        assert torch.equal(layer.step((1, i, i + 1), (0, start, end))[1:], whole[start:end])


@pytest.mark.parametrize("column", [200, 300], ids=["key", "value"])
def test_a_nan_reaches_only_later_tokens(native, reference, column):
    for backend in (native, reference):
        layer = Layer(backend, (3, 1, 64), torch.int8, [24])
        clean = layer.step((0, 0, 24))
        layer.qkv[0][17, column] = torch.nan
        result = layer.step((0, 0, 24))
        assert torch.equal(result[:17], clean[:17])
        assert result[17:].isnan().all()


@pytest.mark.parametrize("shape", [Shape(5, 130, 18), Shape(3, 30, 2, 150)], ids=str)
def test_latent_attention_matches_the_reference_and_keeps_its_bits_in_any_chunk(native, reference, shape):
    exact = LatentLayer(reference, shape, torch.float32, [290, 17]).step((0, 0, 290))
    ours, theirs, chunked = (LatentLayer(each, shape, torch.int8, [290, 17]) for each in (native, reference, native))
    whole = ours.step((0, 0, 290))
    assert relative_error(whole, theirs.step((0, 0, 290))) < 1e-3  # a norm's last bit can change a code
    assert 1e-3 < relative_error(whole, exact) < 0.02
    for i, (start, end) in enumerate(pairwise([0, 1, 17, 128, 129, 255, 289, 290])):
        assert torch.equal(chunked.step((1, i, i + 1), (0, start, end))[1:], whole[start:end])
