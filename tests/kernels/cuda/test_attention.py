from itertools import pairwise

import numpy as np
import pytest
import torch

from batches import make_batch, random
from shardline_kernels.cuda.kernels.batch import FIXED_SPLIT, Bucket, long_prompts
from shardline_kernels.cuda.kernels.layout import new_cache
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Limits, QkNorms
from shardline_kernels.reference import ReferenceOps
from tests.kernels.cuda.harness import DEVICE, DTYPES, ON_GPU, Insisting, assert_near, checked, cuda_ops, on_gpu

pytestmark = checked
BF16, F16, F32 = DTYPES
LLAMA, GEMMA4, GPT_OSS = (32, 8, 128), (16, 2, 512), (64, 8, 64)


@pytest.fixture
def short_prefills(monkeypatch):
    """Makes a chunk of a few rows a prefill, because the interpreter is slow over longer ones."""
    monkeypatch.setattr("shardline_kernels.cuda.kernels.batch.SHORT_RUN", 2)


class Layer:
    """Attention over a few sequences whose blocks are scattered through a cache that starts full of NaN."""

    def __init__(self, shape, dtype, lengths, deterministic=False, cache_dtype=None, **scoring):
        self.scoring, self.autotuner, self.images = scoring, None, []  # ranges of positions, in every sequence
        self.heads, kv_heads, head_dim = shape
        width, counts = (self.heads + 2 * kv_heads) * head_dim, [-(-length // BLOCK_TOKENS) for length in lengths]
        self.qkv = [random(length, width, seed=i).to(dtype) for i, length in enumerate(lengths)]
        order = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        self.tables = [part.tolist() for part in order.split(counts)]
        angles = torch.arange(max(lengths))[:, None] * random(head_dim // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.cache = new_cache(1 + sum(counts), kv_heads, head_dim, cache_dtype or dtype, DEVICE).fill_(torch.nan)
        self.dtype, self.deterministic, self.scale = dtype, deterministic, head_dim**-0.5

    def inputs(self, chunks):
        """Each chunk is (sequence, start, end)."""
        batch = make_batch([(start, end - start, self.tables[sequence]) for sequence, start, end in chunks])
        for image in self.images:
            inside = np.isin(batch.positions, image)
            horizons = batch.positions if batch.horizons is None else batch.horizons
            batch = batch._replace(horizons=np.where(inside, np.int32(image[-1]), horizons))
        return batch, torch.cat([self.qkv[sequence][start:end] for sequence, start, end in chunks])

    def reference_cache(self):
        return self.cache.cpu().permute(2, 0, 3, 1, 4).flatten(1, 2).clone()

    def prefill(self, *chunks):
        """Writes KV through the reference, because the interpreter is slow over many rows."""
        (batch, qkv), cache = self.inputs(chunks), self.reference_cache()
        q = ReferenceOps(batch).store_kv(qkv.float(), self.rope, cache)
        self.cache.copy_(cache.unflatten(1, (-1, BLOCK_TOKENS)).permute(1, 3, 0, 2, 4))
        return q.to(self.dtype)

    def attend(self, q, *chunks, bucket=None):
        ops = cuda_ops(self.dtype, self.inputs(chunks)[0], self.deterministic, bucket, self.autotuner)
        return ops.attention(q.to(DEVICE, copy=True), self.cache, self.scale, **self.scoring).cpu()

    def step(self, *chunks):
        batch, qkv = self.inputs(chunks)
        q = cuda_ops(self.dtype, batch, self.deterministic).store_kv(qkv.to(DEVICE), self.rope, self.cache)
        return self.attend(q, *chunks)

    def check(self, *chunks, bucket=None):
        q = self.prefill(*chunks)
        reference = ReferenceOps(self.inputs(chunks)[0])
        expected = reference.attention(q.float(), self.reference_cache(), self.scale, **self.scoring)
        # The weights are rounded before they multiply the values, and so is a cache of another dtype.
        rows = bucket.tokens if bucket else len(q)
        ours = self.attend(torch.cat([q, q[: rows - len(q)]]), *chunks, bucket=bucket)
        assert not ours[len(q) :].any()
        assert_near(ours[: len(q)], expected, self.dtype, roundings=3 if self.cache.dtype == q.dtype else 8)


CASES = [
    ((1, 1, 2), F32, F32),
    ((6, 2, 64), BF16, BF16),
    ((2, 2, 24), F16, F16),
    ((7, 1, 80), F32, F16),
    ((2, 1, 256), BF16, BF16),
    ((20, 1, 18), F16, F16),
    ((1, 1, 32), BF16, F32),
    ((0, 0, 64), BF16, BF16),
    *on_gpu((LLAMA, BF16, BF16), (LLAMA, F16, F16), (LLAMA, F32, F32)),
]


@pytest.mark.parametrize(("shape", "dtype", "cache_dtype"), CASES, ids=str)
def test_storing_rotates_and_writes_only_its_own_slots(shape, dtype, cache_dtype):
    layer = Layer(shape, dtype, [40, 18], cache_dtype=cache_dtype)
    (batch, qkv), expected = layer.inputs([(0, 30, 34), (1, 17, 18)]), layer.reference_cache().float()
    q = cuda_ops(dtype, batch).store_kv(qkv.to(DEVICE), layer.rope, layer.cache)
    assert_near(q, ReferenceOps(batch).store_kv(qkv.float(), layer.rope, expected), dtype)
    assert torch.equal(layer.reference_cache().isnan(), expected.isnan())
    assert_near(layer.reference_cache().nan_to_num(), expected.nan_to_num(), cache_dtype)


@pytest.mark.parametrize(("shape", "rotary_dim"), [((6, 2, 24), 24), ((3, 1, 24), 6), *on_gpu((LLAMA, 96))], ids=str)
@pytest.mark.parametrize("normed", [False, True])
def test_storing_normalizes_heads_and_turns_some_columns_by_each_sequences_own_table(shape, rotary_dim, normed):
    layer, rope = Layer(shape, F32, [40, 18]), random(2, 40, rotary_dim)
    norms = QkNorms(random(shape[2]), random(shape[2], seed=1), 0.3) if normed else None
    (batch, qkv), expected = layer.inputs([(0, 30, 32), (1, 17, 18)]), layer.reference_cache()
    batch.rotations[1] = 1
    q = cuda_ops(F32, batch).store_kv(qkv.to(DEVICE), rope, layer.cache, norms)
    assert_near(q, ReferenceOps(batch).store_kv(qkv, rope, expected, norms), F32)
    assert_near(layer.reference_cache().nan_to_num(), expected.nan_to_num(), F32)


@pytest.mark.parametrize(("shape", "rotary_dim"), [((6, 2, 24), 6), *on_gpu((LLAMA, 64), (GEMMA4, 512))], ids=str)
@pytest.mark.parametrize(("kv", "parts", "interleaved"), [("both", 2, True), ("keys", 1, False), ("none", 0, True)])
def test_storing_rotates_interleaved_pairs_and_takes_normalized_values_keys_as_values_or_no_kv(
    shape, rotary_dim, kv, parts, interleaved
):
    layer, rope, (heads, kv_heads, head_dim) = Layer(shape, F32, [40, 18]), random(40, rotary_dim), shape
    options = QkNorms(random(head_dim), random(head_dim, seed=1), 0.3, values=True), interleaved, kv
    (batch, qkv), expected = layer.inputs([(0, 30, 32), (1, 17, 18)]), layer.reference_cache()
    qkv = qkv[:, : (heads + parts * kv_heads) * head_dim].contiguous()
    q = cuda_ops(F32, batch).store_kv(qkv.to(DEVICE), rope, layer.cache, *options)
    assert_near(q, ReferenceOps(batch).store_kv(qkv, rope, expected, *options), F32)
    assert torch.equal(layer.reference_cache().isnan(), expected.isnan())
    assert_near(layer.reference_cache().nan_to_num(), expected.nan_to_num(), F32)


@pytest.mark.parametrize(
    ("shape", "rotary_dim"), [((6, 2, 24), 14), *on_gpu((LLAMA, 128), ((16, 2, 256), 64))], ids=str
)
@pytest.mark.parametrize(("interleaved", "placed"), [(False, True), (True, True), (False, False)])
def test_each_pair_is_rotated_by_the_position_on_its_own_axis(shape, rotary_dim, interleaved, placed):
    layer, rope, axes = Layer(shape, F32, [40, 18]), random(40, rotary_dim), torch.arange(rotary_dim // 2).int() % 3
    (batch, qkv), expected = layer.inputs([(0, 30, 32), (1, 17, 18)]), layer.reference_cache()
    batch = batch._replace(rope_positions=np.array([[3, 4, 39], [3, 31, 0], [9, 9, 9]], np.int32) if placed else None)
    q = cuda_ops(F32, batch).store_kv(qkv.to(DEVICE), rope, layer.cache, None, interleaved, axes=axes)
    assert_near(q, ReferenceOps(batch).store_kv(qkv, rope, expected, None, interleaved, axes=axes), F32)
    assert_near(layer.reference_cache().nan_to_num(), expected.nan_to_num(), F32)


@pytest.mark.parametrize(
    ("shape", "deterministic", "scoring"),
    [
        ((1, 1, 16), False, {"bidirectional": True}),
        ((1, 1, 16), True, {"bidirectional": True, "window": 9}),
        ((1, 1, 16), False, {"window": 9}),
        *on_gpu(*(((8, 4, 256), each, {"bidirectional": True, "window": 100}) for each in (False, True))),
    ],
    ids=str,
)
def test_an_images_rows_see_each_other_across_jobs_and_splits_only_if_bidirectional(shape, deterministic, scoring):
    layer = Layer(shape, BF16, [150, 141], deterministic, **scoring)
    layer.prefill((1, 0, 125))
    layer.images = [range(3, 40), range(126, 140)]
    layer.check((0, 0, 150), (1, 125, 141), bucket=Bucket.mixed(168, Limits(168, 2, 160), deterministic))


@pytest.mark.parametrize(
    ("shape", "scoring"),
    [((6, 2, 16), {"sinks": random(6)}), ((1, 1, 16), {"window": 5}), *on_gpu((LLAMA, {}), ((64, 2, 128), {}))],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_drafts_are_decodes_whose_keys_are_split_and_fit_a_decode_graph(shape, scoring):
    layer, chunks = Layer(shape, BF16, [20, 132, 2], **scoring), [(0, 4, 20), (1, 125, 132), (2, 0, 2)]
    layer.prefill((0, 0, 4), (1, 0, 125))
    layer.check(*chunks, bucket=Bucket.decode(26, 144, False))


@pytest.mark.parametrize(
    ("shape", "dtype", "scoring"),
    [
        ((4, 2, 16), BF16, {"window": 100, "chunked": True, "softcap": 0.7}),
        ((4, 2, 16), BF16, {"window": 9, "sinks": 2 * random(4)}),
        ((2, 1, 400), BF16, {"softcap": 50.0, "sinks": 5 + random(2)}),
        *on_gpu(*((GEMMA4, dtype, {}) for dtype in DTYPES), (GPT_OSS, BF16, {"window": 128, "sinks": random(64)})),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_chunks_softcaps_sinks_and_wide_heads_match_the_reference(short_prefills, shape, dtype, scoring):
    layer = Layer(shape, dtype, [270, 105, 3], **scoring)
    layer.prefill((0, 0, 269), (1, 0, 97))
    layer.check((0, 269, 270), (1, 97, 105), (2, 0, 3))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("shape", "length", "window"), [((2, 1, 16), 300, 1), ((2, 1, 16), 300, 70), *on_gpu((LLAMA, 9000, 4096))], ids=str
)
def test_a_window_hides_older_keys_from_prefills_and_split_decodes(shape, length, window, deterministic):
    layer, first = Layer(shape, BF16, [length, length, 9], deterministic, window=window), length - length // 15
    layer.prefill((0, 0, length - 1), (1, 0, first))
    layer.check((0, length - 1, length), (1, first, length), (2, 0, 9))


@pytest.mark.parametrize(("shape", "dtype", "cache_dtype"), CASES, ids=str)
def test_a_mixed_batch_over_cached_prefixes_matches_the_reference(short_prefills, shape, dtype, cache_dtype):
    layer = Layer(shape, dtype, [270, 1, 70, 5], cache_dtype=cache_dtype)
    layer.prefill((0, 0, 269), (2, 0, 59))
    layer.check((2, 59, 70), (0, 269, 270), (3, 0, 5), (1, 0, 1))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("shape", "length"), [((3, 1, 16), 150), *on_gpu((LLAMA, 2100))], ids=str)
def test_a_prefill_of_several_jobs_matches_the_reference(shape, length, deterministic):
    layer = Layer(shape, BF16, [length], deterministic)
    layer.prefill((0, 0, 7))
    layer.check((0, 7, length))


@pytest.mark.parametrize(
    ("shape", "length", "deterministic"),
    [((2, 1, 16), 4200, False), ((2, 1, 16), 1100, True), *on_gpu((LLAMA, 20_000, False), (LLAMA, 20_000, True))],
    ids=str,
)
def test_a_decode_of_many_splits_matches_the_reference(shape, length, deterministic):
    layer = Layer(shape, BF16, [129, length], deterministic)
    layer.prefill((0, 0, 128), (1, 0, length - 1))
    layer.check((0, 128, 129), (1, length - 1, length))


@pytest.mark.parametrize(
    ("shape", "dtype", "scoring"),
    [
        ((3, 1, 24), BF16, {}),
        ((1, 1, 16), F32, {}),
        ((1, 1, 16), F32, {"window": 51, "chunked": True, "softcap": 2.0, "sinks": random(1)}),
        *on_gpu((LLAMA, BF16, {}), (GEMMA4, BF16, {}), (GPT_OSS, BF16, {"softcap": 50.0, "sinks": random(64)})),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_deterministic_prefill_and_decode_agree_to_the_bit(monkeypatch, shape, dtype, scoring):
    split = FIXED_SPLIT if ON_GPU else 128
    for module in ("kernels.batch", "kernels.attention"):
        monkeypatch.setattr(f"shardline_kernels.cuda.{module}.FIXED_SPLIT", split)
    first, length = 2 * split - 8, 2 * split + 9  # the whole is a prefill, and its parts are decodes
    layer = Layer(shape, dtype, [length, 20], deterministic=True, **scoring)
    q, other = layer.prefill((0, 0, length)), layer.prefill((1, 0, 20))
    whole = layer.attend(q[first:], (0, first, length))
    for i, (start, end) in enumerate(pairwise([first, first + 1, first + 7, first + 10, length - 1, length])):
        beside = layer.attend(torch.cat([other[i : i + 1], q[start:end]]), (1, i, i + 1), (0, start, end))
        assert torch.equal(beside[1:], whole[start - first : end - first])

    monkeypatch.setattr(Bucket, "spare_jobs", 1)  # so that the first job takes two splits
    assert torch.equal(layer.attend(q[-1:], (0, length - 1, length)), whole[-1:])


@pytest.mark.parametrize("deterministic", [False, True])
def test_padded_rows_write_no_kv_and_get_zeros(deterministic):
    layer, chunks = Layer((2, 1, 16), BF16, [140, 3], deterministic), [(0, 139, 140), (1, 2, 3)]
    layer.prefill((0, 0, 139), (1, 0, 2))
    expected, written = layer.step(*chunks), layer.cache.clone()
    (batch, qkv), bucket = layer.inputs(chunks), Bucket.decode(4, 160, deterministic)
    padded = torch.cat([qkv, torch.ones_like(qkv)]).to(DEVICE)
    q = cuda_ops(BF16, batch, deterministic, bucket).store_kv(padded, layer.rope, layer.cache)
    assert torch.equal(layer.cache.view(torch.int16), written.view(torch.int16))
    assert torch.equal(layer.attend(q, *chunks, bucket=bucket), torch.cat([expected, torch.zeros_like(expected)]))


@pytest.mark.parametrize(("deterministic", "window"), [(False, 0), (False, 4), (True, 0)])
def test_so_do_those_of_a_step_with_prefills(short_prefills, deterministic, window):
    layer, chunks = Layer((2, 1, 16), BF16, [140, 9], deterministic, window=window), [(0, 139, 140), (1, 2, 9)]
    layer.prefill((0, 0, 139), (1, 0, 2))
    q, bucket = layer.prefill(*chunks), Bucket.mixed(160, Limits(160, 4, 160), deterministic)
    result = layer.attend(torch.cat([q, torch.ones(152, 32, dtype=BF16)]), *chunks, bucket=bucket)
    assert torch.equal(result[:8], layer.attend(q, *chunks))
    assert not result[8:].any()


@pytest.mark.parametrize("path", ["sdpa-flash", *on_gpu("sdpa-cudnn")])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 1, 16), BF16), *on_gpu((LLAMA, BF16), (LLAMA, F16))], ids=str)
def test_sdpa_takes_the_heads_of_long_uncached_prompts_and_our_kernel_the_rest(shape, dtype, path):
    layer = Layer(shape, dtype, [1030, 30, 1024, 9])
    layer.prefill((1, 0, 29), (3, 0, 2))
    layer.autotuner = Insisting(path)
    layer.check((1, 29, 30), (0, 0, 1030), (3, 2, 9), (2, 0, 1024))
    assert path in layer.autotuner.offered


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({"window": 1024}, True),
        ({"window": 1023}, False),
        ({"softcap": 50.0}, False),
        ({"sinks": torch.zeros(1)}, False),
        ({"deterministic": True}, False),
        ({"cache_dtype": F32}, False),
    ],
    ids=str,
)
def test_sdpa_is_not_offered_what_it_would_get_wrong(monkeypatch, options, offered):
    monkeypatch.setattr("shardline_kernels.cuda.kernels.attention.attend", lambda q, *_, **__: q)
    layer = Layer((1, 1, 16), BF16, [1024], **options)
    layer.autotuner = Insisting("paged")
    layer.attend(layer.prefill((0, 0, 1024)), (0, 0, 1024))
    assert bool(layer.autotuner.offered) == offered


def test_nor_a_step_in_which_an_images_rows_see_each_other():
    batch = Batch.alone([0] * 1024)
    assert long_prompts(batch._replace(horizons=batch.positions))
    assert not long_prompts(batch._replace(horizons=batch.positions | 1))


def test_keys_and_values_past_the_caches_range_saturate():
    layer = Layer((2, 1, 16), F32, [3], cache_dtype=F16)
    layer.qkv[0][:, 32:48], layer.qkv[0][:, 48:] = 1e6, -torch.inf
    layer.qkv[0][:, :32] *= 1e-4
    assert torch.allclose(layer.step((0, 0, 3)), torch.tensor(-65504.0))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("columns", [slice(None), 33, 50, 63], ids=["all", "key", "low value", "high value"])
def test_a_nan_reaches_only_its_own_and_later_tokens(short_prefills, deterministic, columns):
    layer, chunks = Layer((2, 1, 16), BF16, [7, 2], deterministic), [(0, 0, 6), (1, 0, 2)]
    clean = layer.step(*chunks)
    layer.qkv[0][3, columns] = torch.nan
    result = layer.step(*chunks)
    assert torch.equal(result[[0, 1, 2, 6, 7]], clean[[0, 1, 2, 6, 7]])
    assert result[3:6].isnan().all()
    assert layer.step((0, 6, 7)).isnan().all()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_window_takes_its_own_table_and_reads_no_block_behind_it(short_prefills, chunked, deterministic):
    layer = Layer((2, 1, 16), F32, [120, 110], deterministic, window=21, chunked=chunked)
    chunks = (0, 119, 120), (1, 106, 110)
    layer.prefill((0, 0, 119), (1, 0, 106))
    (batch, qkv), cache = layer.inputs(chunks), layer.reference_cache()
    reference = ReferenceOps(batch)
    expected = reference.attention(reference.store_kv(qkv, layer.rope, cache), cache, layer.scale, **layer.scoring)
    windows = batch.tables.copy()
    windows[:, : 6 if chunked else 5] = 0  # which holds only NaN
    batch = batch._replace(tables=0 * windows, window_tables=windows)
    padded = Bucket.mixed(8, Limits(8, 2, 128, window_tables=True), deterministic)
    ops = cuda_ops(F32, batch, deterministic, padded)
    q = ops.store_kv(torch.cat([qkv, qkv[:3]]).to(DEVICE), layer.rope, layer.cache, windowed=True)
    assert_near(ops.attention(q, layer.cache, layer.scale, **layer.scoring)[:5].cpu(), expected, F32, roundings=3)
