import pytest
import torch

from batches import make_batch, random
from shardline_kernels.ops import LowRank, TokenRows
from shardline_kernels.reference import PlainMatrix, ReferenceOps
from tests.kernels.cuda.harness import (
    DEVICE,
    DTYPES,
    RoundingOps,
    assert_near,
    checked,
    cuda_ops,
    on_gpu,
    placed,
    random_weight,
)

pytestmark = checked
BF16, _, F32 = DTYPES


def twins(outputs, inputs, dtype):
    """One matrix for the GPU, and for the reference."""
    weight = random_weight(outputs, inputs, "plain", dtype)
    return placed(weight, dtype), PlainMatrix(weight, None)


def batch_of(slots, counts, **others):
    return make_batch([(0, count, [0] * (count // 16 + 1)) for count in counts], adapters=slots, **others)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("counts", "outputs", "inputs"),
    [((1, 2, 1, 1, 1), 70, 75), ((1, 1, 1, 1, 1), 5, 0), *on_gpu(*((n, 6144, 4096) for n in [(1,) * 5, (300,) * 5]))],
    ids=str,
)
def test_rows_take_their_own_adapters_change_and_the_others_keep_their_bits(dtype, counts, outputs, inputs):
    batch, changes = batch_of([3, 1, 0, 2, 1], counts), [[None] * 4, [None] * 4]
    for slot, rank in ((1, 3), (3, 72)):  # slot 2 leaves this matrix alone
        for each, *halves in zip(changes, twins(rank, inputs, dtype), twins(outputs, rank, dtype), strict=True):
            each[slot] = LowRank(*halves)
    x, before = random(sum(counts), inputs).to(dtype), random(sum(counts), outputs, seed=1).to(dtype)
    ours, expected = before.to(DEVICE, copy=True), before.to(F32, copy=True)
    cuda_ops(dtype, batch).adapt(x.to(DEVICE), ours, changes[0])
    RoundingOps(batch, dtype).adapt(x.float(), expected, changes[1])
    assert_near(ours, expected, dtype, roundings=3)
    plain = slice(sum(counts[:2]), sum(counts[:4]))
    assert torch.equal(ours[plain].cpu(), before[plain])


def test_an_adapters_tokens_are_embedded_for_its_own_rows_only():
    batch, x = batch_of([1, 0, 2], [4, 1, 2], tokens=[9, 10, 12, 13, 10, 10, 0]), random(7, 40).to(BF16)
    tables = zip(twins(3, 40, BF16), twins(2, 40, BF16), strict=True)
    ours, theirs = ([None, TokenRows(one, 10), TokenRows(other, 0)] for one, other in tables)
    result, expected = x.to(DEVICE, copy=True), x.float()
    cuda_ops(BF16, batch).adapt_embedding(result, ours)
    ReferenceOps(batch).adapt_embedding(expected, theirs)
    assert torch.equal(result.cpu().float(), expected)


@pytest.mark.parametrize("held", [True, False], ids=["heads", "only ends"])
def test_each_logit_row_has_its_own_adapters_vocabulary(held):
    batch = batch_of([1, 0, 2, 3], [3, 1, 1, 2], logit_rows=[2, 3, 4, 6])
    heads = zip(twins(7, 40, BF16), twins(70, 40, BF16), strict=True)
    ours, theirs = ([None, TokenRows(a, 68), TokenRows(b, 0), None] if held else [None] * 4 for a, b in heads)
    x, logits, ends = random(7, 40).to(BF16), random(4, 70), [70, 75 if held else 60, 70, 66]
    ops, reference = cuda_ops(BF16, batch), ReferenceOps(batch)
    result = ops.adapt_logits(ops.select(x.to(DEVICE)), logits.to(DEVICE), ours, ends)
    expected = reference.adapt_logits(reference.select(x.float()), logits, theirs, ends)
    torch.testing.assert_close(result.cpu(), expected)
