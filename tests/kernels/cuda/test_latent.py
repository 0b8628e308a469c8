"""The kernels of latent attention and its indexer, against the reference."""

import pytest
import torch

from batches import make_batch, random
from shardline_kernels.cuda.kernels import batch as batch_layout
from shardline_kernels.cuda.kernels import latent_attention, latent_indexer
from shardline_kernels.cuda.kernels.batch import Bucket
from shardline_kernels.latent import LatentNorm, Rotation, stack_heads
from shardline_kernels.ops import BLOCK_TOKENS, Batch
from shardline_kernels.reference import PlainMatrix, ReferenceOps
from tests.kernels.cuda.harness import DEVICE, DTYPES, assert_near, checked, cuda_ops, on_gpu, placed

pytestmark = checked
BF16, F16, F32 = DTYPES
DEEPSEEK = (128, 512, 64)  # heads, rank and rotated columns
MIXED = [(0, 299, 300), (1, 20, 39), (2, 130, 133)]  # a decode, a prefill and a token with drafts


class Sequences:
    """A cache with some sequences' vectors in scattered blocks, and NaN everywhere else."""

    def __init__(self, width, dtype, lengths, whole=False):
        counts = [-(-length // BLOCK_TOKENS) for length in lengths]
        order = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        self.tables, self.whole = [part.tolist() for part in order.split(counts)], whole
        self.cache, self.dtype = torch.full(((1 + sum(counts)) * BLOCK_TOKENS, width), torch.nan, dtype=dtype), dtype
        for sequence, length in enumerate(lengths):
            self.cache[self.slots(sequence)[:length]] = self.rows(width, [(sequence, 0, length)])

    def slots(self, sequence):
        return (torch.tensor(self.tables[sequence])[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()

    def batch(self, chunks, **more):
        """Each chunk is (sequence, start, end)."""
        return make_batch([(start, end - start, self.tables[sequence]) for sequence, start, end in chunks], **more)

    def rows(self, width, chunks, seed=0):
        """A token has the same row in any chunk. Whole numbers make every score exact, and many of them tie."""
        parts = [random(len(self.slots(own)), width, seed=own + 10 * seed)[start:end] for own, start, end in chunks]
        return (torch.cat(parts).round() if self.whole else torch.cat(parts)).to(self.dtype)

    def run(self, op, chunks, *arguments, deterministic=False, bucket=None):
        ops = cuda_ops(self.dtype, self.batch(chunks), deterministic, bucket)
        rows = sum(end - start for _, start, end in chunks)

        def place(x):
            padding = 0 if x is self.cache or not bucket else bucket.tokens - rows
            return torch.cat([x, x.new_zeros(padding, x.shape[1])]).to(DEVICE)

        return getattr(ops, op)(*(place(x) if torch.is_tensor(x) else x for x in arguments)).cpu()[:rows]

    def attention(self, heads, rank, chunks, count=0):
        """Gives the arguments of `latent_attention`."""
        absorbed, q = self.rows(heads * rank, chunks, 1), self.rows(heads * (self.cache.shape[1] - rank + 8), chunks, 2)
        width = self.cache.shape[1]
        scored = self.rows(2 * width, chunks, 3).float(), self.rows(2, chunks, 4).float()
        picks = ReferenceOps(self.batch(chunks)).pick_positions(*scored, self.cache, count) if count else None
        return absorbed, q, heads, self.cache, width**-0.5, picks


def rotation(first, rotary_dim, interleaved):
    angles = torch.arange(300)[:, None] * random(2, 1, rotary_dim // 2)
    return Rotation(torch.cat([angles.cos(), angles.sin()], dim=2), first, interleaved)


@pytest.mark.parametrize(
    ("heads", "head_dim", "first", "rotary_dim", "interleaved", "dtype"),
    [(17, 18, 12, 6, True, BF16), (3, 26, 0, 24, False, F32), *on_gpu((128, 192, 128, 64, True, F16))],
)
def test_only_some_columns_of_each_head_are_rotated(heads, head_dim, first, rotary_dim, interleaved, dtype):
    batch, turn = (
        make_batch([(7, 2, [0]), (299, 1, [0] * 19)], rotations=[1, 0]),
        rotation(first, rotary_dim, interleaved),
    )
    x = random(3, heads * head_dim).to(dtype)
    ours, expected = x.to(DEVICE, copy=True), x.float()
    cuda_ops(dtype, batch).rotate_heads(ours, heads, turn)
    ReferenceOps(batch).rotate_heads(expected, heads, turn)
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize(
    ("width", "normed", "first", "rotary_dim", "dtype"),
    [(28, 22, 22, 6, BF16), (26, 26, 0, 24, F16), (576, 512, 512, 64, F32)],
)
def test_storing_normalizes_and_rotates_and_writes_only_its_own_slots(width, normed, first, rotary_dim, dtype):
    held, chunks = Sequences(width, dtype, [40, 18]), [(0, 30, 34), (1, 17, 18)]
    norm = LatentNorm(random(normed), None if first else random(normed, seed=1), 1e-6)
    arguments = 5, norm, rotation(first, rotary_dim, bool(first))
    x, batch = (held.rows(width + 9, chunks) + 1).float(), held.batch(chunks, rotations=[0, 1])
    ours, expected = held.cache.to(DEVICE, copy=True), held.cache.float().clone()
    padded = torch.cat([x, x[:3]]).to(DEVICE)
    cuda_ops(dtype, batch, bucket=Bucket.decode(8, 64, False)).store_latent(padded, *arguments, ours)
    ReferenceOps(batch).store_latent(x, *arguments, expected)
    assert torch.equal(ours.isnan().cpu(), expected.isnan())
    assert_near(ours.nan_to_num(), expected.nan_to_num(), dtype)


def test_a_tokens_nan_reaches_only_the_tokens_that_see_it():
    held, chunks = Sequences(28, F32, [20]), [(0, 0, 20)]
    x, held.cache = held.rows(28, chunks), held.cache.to(DEVICE)
    x[18, 3] = torch.nan
    norm = LatentNorm(torch.ones(22), None, 1e-6)
    cuda_ops(F32, held.batch(chunks)).store_latent(x.to(DEVICE), 0, norm, rotation(22, 6, True), held.cache)
    out = held.run("latent_attention", chunks, *held.attention(2, 22, chunks))
    assert out.isnan().any(1).tolist() == [False] * 18 + [True] * 2


@pytest.mark.parametrize(
    ("rows", "heads", "head_dim", "inputs", "outputs", "dtype"),
    [
        (1, 3, 36, 12, 22, BF16),
        (70, 2, 70, 70, 65, F16),
        (17, 1, 40, 33, 1, F32),
        *on_gpu((99, 16, 192, 128, 512, BF16)),
    ],
)
def test_each_head_is_multiplied_by_its_own_matrix(rows, heads, head_dim, inputs, outputs, dtype):
    x, weight = random(rows, heads * head_dim).to(dtype), stack_heads(random(heads, outputs, inputs)).to(dtype)
    expected = ReferenceOps(Batch.alone([0])).head_linear(x.float(), PlainMatrix(weight, None), heads, outputs)
    assert_near(cuda_ops(dtype).head_linear(x.to(DEVICE), placed(weight, dtype), heads, outputs), expected, dtype)


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((3, 22, 6), 0, BF16),
        ((5, 32, 16), 0, F32),
        ((3, 22, 6), 25, F16),
        ((34, 16, 2), 100, BF16),
        *on_gpu((DEEPSEEK, 0, BF16), (DEEPSEEK, 150, BF16), ((16, 512, 64), 0, F16), ((5, 1024, 64), 0, BF16)),
    ],
    ids=str,
)
def test_attention_matches_in_a_mixed_batch(shape, count, dtype):
    heads, rank, rotary_dim = shape
    held = Sequences(rank + rotary_dim, dtype, [300, 39, 133])
    absorbed, q, *rest = arguments = held.attention(heads, rank, MIXED, count)
    expected = ReferenceOps(held.batch(MIXED)).latent_attention(absorbed.float(), q.float(), *rest)
    assert_near(held.run("latent_attention", MIXED, *arguments), expected, dtype, roundings=3)


@pytest.mark.parametrize("count", [0, 73])
def test_when_deterministic_a_token_has_the_same_bits_in_a_prefill_and_a_padded_decode(monkeypatch, count):
    for module in (batch_layout, latent_attention):
        monkeypatch.setattr(module, "FIXED_SPLIT", 64)
    end = 140
    held = Sequences(20, BF16, [end, 5])

    def last(chunks, bucket=None):
        arguments = held.attention(1, 16, chunks, count)
        return held.run("latent_attention", chunks, *arguments, deterministic=True, bucket=bucket)[-1]

    decoded = last([(1, 4, 5), (0, end - 1, end)], Bucket.decode(4, end, True))
    assert decoded.isfinite().all()
    assert torch.equal(last([(0, end - 17, end)]), decoded)


@pytest.mark.parametrize(
    ("heads", "width", "count", "dtype", "bucket"),
    [
        (1, 6, 25, F32, None),
        (19, 26, 131, BF16, Bucket(25, 5, 2, 1, 32, False)),
        *on_gpu((64, 128, 25, BF16, None)),
    ],
    ids=["tied", "padded", *on_gpu("deepseek")],
)
def test_the_indexer_picks_the_best_positions_and_the_earlier_of_equals(
    monkeypatch, heads, width, count, dtype, bucket
):
    monkeypatch.setattr(latent_indexer, "MAX_SCORES", 6000)  # so that the rows take turns
    monkeypatch.setattr(latent_indexer, "PARTS", 2)
    monkeypatch.setattr(latent_indexer, "SCORES_AT_ONCE", 128)
    held = Sequences(width, dtype, [300, 39, 133], whole=True)
    held.cache[held.slots(0)[7], 1] = torch.nan
    q, weights = held.rows(heads * width, MIXED, 1), held.rows(heads, MIXED, 2).float()
    expected = ReferenceOps(held.batch(MIXED)).pick_positions(q.float(), weights, held.cache, count)
    assert torch.equal(held.run("pick_positions", MIXED, q, weights, held.cache, count, bucket=bucket), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_stored_and_loaded_and_padding_stores_none_ahead(dtype):
    batch, x = make_batch([(12, 4, [2]), (14, 4, [1, 0])], logit_rows=[3, 6]), random(11, 1100).to(dtype)
    results = []
    for ops, device, rows in (
        (cuda_ops(dtype, batch, bucket=Bucket.decode(11, 32, False)), DEVICE, 11),
        (ReferenceOps(batch), "cpu", 8),
    ):
        cache, own = torch.zeros(4 * BLOCK_TOKENS, 1037, dtype=dtype, device=device), x[:rows].to(device)
        ops.store_rows(own, 3, cache)
        ops.store_rows(ops.select(own), 9, cache, ahead=True)
        results.append((cache.cpu(), ops.load_rows(cache, 5, 1050)[:8].cpu().float()))
    assert all(map(torch.equal, *results))
