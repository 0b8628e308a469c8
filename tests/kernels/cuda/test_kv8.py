"""The kernels of the 8-bit KV cache, against the reference."""

from itertools import pairwise

import pytest
import torch

from batches import random
from shardline_kernels import kv8
from shardline_kernels.cuda.kernels import kv8 as kernels
from shardline_kernels.latent import LatentNorm
from shardline_kernels.ops import BLOCK_TOKENS
from shardline_kernels.reference import ReferenceOps, read_kv
from tests.kernels.cuda.harness import DEVICE, DTYPES, ON_GPU, assert_near, checked, cuda_ops, on_gpu
from tests.kernels.cuda.test_attention import GEMMA4, GPT_OSS, LLAMA, Layer
from tests.kernels.cuda.test_latent import DEEPSEEK, MIXED, Sequences, rotation

pytestmark = checked
BF16, F16, F32 = DTYPES
STALE = -1  # as a scale, these bytes are NaN


@pytest.fixture(params=["int8", "fp8", *on_gpu("fp8 as on sm_80")])
def codes(request, monkeypatch):
    if request.param not in kv8.KV_DTYPES:
        monkeypatch.setattr(kernels, "FP8_CAPABILITY", (99, 0))
    return kv8.KV_DTYPES[request.param.split()[0]]


class CodedLayer(Layer):
    """Its cache has each page's scales after its codes, and the reference's has each after its own vector."""

    def __init__(self, shape, dtype, lengths, codes, deterministic=False, **scoring):
        super().__init__(shape, dtype, lengths, deterministic, **scoring)
        shape = *self.cache.shape[:-1], shape[2] + kv8.SCALE_BYTES
        self.cache = torch.full(shape, STALE, dtype=torch.int8, device=DEVICE).view(codes)
        self.head_dim = kv8.vector_width(self.cache)

    def reference_cache(self):
        parts = self.cache.view(torch.int8).cpu().flatten(3).tensor_split([BLOCK_TOKENS * self.head_dim], 3)
        vectors = torch.cat([part.unflatten(3, (BLOCK_TOKENS, -1)) for part in parts], 4)
        return vectors.permute(2, 0, 3, 1, 4).flatten(1, 2).contiguous().view(self.cache.dtype)

    def prefill(self, *chunks):
        (batch, qkv), cache = self.inputs(chunks), self.reference_cache()
        q = ReferenceOps(batch).store_kv(qkv.float(), self.rope, cache)
        vectors = cache.view(torch.int8).unflatten(1, (-1, BLOCK_TOKENS)).permute(1, 3, 0, 2, 4)
        pages = torch.cat([part.flatten(3) for part in vectors.tensor_split([self.head_dim], 4)], 3)
        self.cache.view(torch.int8).copy_(pages.view(self.cache.shape))
        return q.to(self.dtype)


def assert_stored(ours, expected):
    """A last bit of float32 can move a number to the next code, but only seldom."""
    assert torch.equal(ours.isnan(), expected.isnan())
    ours, expected = ours.nan_to_num(), expected.nan_to_num()
    errors = (ours - expected).abs() / expected.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    assert errors.max() < 0.08
    assert (errors > 1e-5).sum() <= 0.01 * (expected != 0).sum()


SHAPES = [((6, 2, 64), BF16), ((3, 1, 24), F16), ((1, 1, 2), F32), *on_gpu((LLAMA, BF16), (LLAMA, F16))]


@pytest.mark.parametrize(("shape", "dtype"), SHAPES, ids=str)
def test_storing_rotates_rounds_and_writes_only_its_own_slots(codes, shape, dtype):
    layer = CodedLayer(shape, dtype, [40, 18], codes)
    (batch, qkv), expected = layer.inputs([(0, 31, 33), (1, 17, 18)]), layer.reference_cache()
    qkv[0, -shape[2] :] = 0
    q = cuda_ops(dtype, batch).store_kv(qkv.to(DEVICE), layer.rope, layer.cache)
    assert_near(q, ReferenceOps(batch).store_kv(qkv.float(), layer.rope, expected), dtype)
    assert_stored(*(read_kv(each, torch.arange(each.shape[1])) for each in (layer.reference_cache(), expected)))


@pytest.mark.parametrize(
    ("shape", "dtype", "scoring"),
    [
        *((shape, dtype, {}) for shape, dtype in SHAPES[:2] + SHAPES[3:]),
        ((2, 1, 24), F32, {"window": 50, "softcap": 2.0, "sinks": random(2)}),
        *on_gpu((GPT_OSS, BF16, {"window": 128, "sinks": random(64)}), (GEMMA4, BF16, {})),
    ],
    ids=lambda value: str(list(value) if isinstance(value, dict) else value),
)
def test_a_mixed_batch_over_cached_prefixes_matches_the_reference(codes, shape, dtype, scoring):
    length = 3000 if ON_GPU else 80
    layer = CodedLayer(shape, dtype, [length, 40], codes, **scoring)
    layer.prefill((0, 0, length - 1), (1, 0, 20))
    layer.check((0, length - 1, length), (1, 20, 40))


def test_small_values_keep_their_precision_in_float16(codes):
    layer = CodedLayer((2, 1, 16), F16, [60], codes)
    layer.qkv[0][:, 48:] *= 2e-3
    layer.prefill((0, 0, 59))
    layer.check((0, 59, 60))


def test_a_deterministic_token_has_the_same_bits_in_any_chunk_and_a_nan_reaches_only_later_ones(codes):
    shape, cuts = (LLAMA, [0, 1, 17, 1100, 1101, 1105, 1300]) if ON_GPU else ((2, 1, 16), [0, 1, 4])
    whole, layer = (CodedLayer(shape, BF16, [cuts[-1]], codes, deterministic=True) for _ in range(2))
    whole.qkv[0][-1, -1] = torch.nan
    expected, chunked = whole.step((0, 0, cuts[-1])), torch.cat([layer.step((0, *each)) for each in pairwise(cuts)])
    assert torch.equal(chunked[:-1], expected[:-1])
    assert expected[-1, -shape[2] :].isnan().all()


def coded_vectors(width, rank, dtype, codes):
    sequences = Sequences(width, dtype, [300, 40, 140])
    cache = torch.full((len(sequences.cache), width + kv8.LATENT_SCALE_BYTES), STALE, dtype=torch.int8).view(codes)
    written = sequences.cache.isfinite().all(1).nonzero()[:, 0]
    kv8.write(cache, written, sequences.cache[written], rank)
    return sequences, cache


LATENTS = [((3, 22, 24), BF16, 0), ((2, 32, 6), F16, 37), *on_gpu((DEEPSEEK, BF16, 0), (DEEPSEEK, F16, 100))]


@pytest.mark.parametrize(("shape", "dtype", "picked"), LATENTS, ids=str)
def test_latent_vectors_are_stored_and_attended_to_as_in_the_reference(codes, shape, dtype, picked):
    heads, rank, rotary = shape
    sequences, expected = coded_vectors(rank + rotary, rank, dtype, codes)
    chunks = MIXED if ON_GPU else [(1, 37, 39), (2, 70, 71)]
    batch, cache, slots = sequences.batch(chunks), expected.to(DEVICE, copy=True), torch.arange(len(expected))
    x, norm = sequences.rows(rank + rotary, chunks, 5), LatentNorm(random(rank), None, 1e-6)
    cuda_ops(dtype, batch).store_latent(x.to(DEVICE), 0, norm, rotation(rank, rotary, True), cache)
    ReferenceOps(batch).store_latent(x.float(), 0, norm, rotation(rank, rotary, True), expected)
    assert_stored(kv8.read(cache.cpu(), slots, rank), kv8.read(expected, slots, rank))

    absorbed, q, _, _, scale, picks = sequences.attention(heads, rank, chunks, picked)
    sequences.cache = cache.cpu()
    ours = sequences.run("latent_attention", chunks, absorbed, q, heads, sequences.cache, scale, picks)
    theirs = ReferenceOps(batch).latent_attention(absorbed.float(), q.float(), heads, sequences.cache, scale, picks)
    assert_near(ours, theirs, dtype, roundings=8)
