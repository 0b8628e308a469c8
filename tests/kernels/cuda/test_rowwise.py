import numpy as np
import pytest
import torch

from batches import make_batch, random
from forms import FORMS
from shardline_kernels.ops import ABSENT, Batch, ClampedSwiglu, QkNorms
from shardline_kernels.reference import ACTIVATIONS, PlainMatrix, ReferenceOps
from tests.kernels.cuda.harness import (
    DEVICE,
    DTYPES,
    SCHEMES,
    assert_near,
    checked,
    cuda_ops,
    on_gpu,
    placed,
    random_weight,
)

pytestmark = checked
SHAPES = [(1, 1), (3, 75), (2, 1100), (0, 40), *on_gpu((2048, 4096), (5, 16384))]
reference = ReferenceOps(Batch.alone([0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_norm_adds_in_place_and_matches_the_reference(dtype, shape):
    x, residual, gains = random(*shape).to(dtype), random(*shape, seed=1).to(dtype), random(shape[1])
    ours = residual.to(DEVICE, copy=True)
    for added, total in [(None, residual), (x.to(DEVICE), residual + x)]:
        normed = cuda_ops(dtype).add_norm(added, ours, gains, 0.1)
        assert torch.equal(ours.cpu(), total)
        assert_near(normed, reference.add_norm(None, total.float(), gains, 0.1), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (2, 0)], ids=str)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, ClampedSwiglu(1.702, 0.8)], ids=str)
def test_each_activation_matches_the_reference(dtype, shape, activation):
    gate_up = random(shape[0], 2 * shape[1]).to(dtype)
    gate_up[:, 1:3] = torch.tensor([-200.0, 200.0])[: max(2 * shape[1] - 1, 0)]
    ours = cuda_ops(dtype).act_and_mul(gate_up.to(DEVICE), activation)
    assert_near(ours, reference.act_and_mul(gate_up.float(), activation), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "activation"), [(1100, "silu"), (7, "sigmoid"), (7, "identity"), (0, "silu")])
def test_a_gate_multiplies_by_some_activated_columns(dtype, width, activation):
    expected, gates = random(2, width).to(dtype).float(), (50 * random(2, width + 5)).to(dtype)
    ours = expected.to(DEVICE, dtype, copy=True)
    cuda_ops(dtype).gate(ours, gates.to(DEVICE), 3, activation)
    reference.gate(expected, gates, 3, activation)
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("groups", "size"), [(11, 100), (2, 1100), (3, 1), (0, 8), *on_gpu((48, 128), (1, 8192))])
def test_each_group_of_columns_gets_its_own_norm(dtype, groups, size):
    expected, weight = random(2, groups * size).to(dtype).float(), random(groups * size)
    ours = expected.to(DEVICE, dtype, copy=True)
    cuda_ops(dtype).group_norm(ours, weight, size, 0.1)
    reference.group_norm(expected, weight, size, 0.1)
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize("rows", [[], [1, 2, 4]], ids=str)
def test_images_replace_their_rows_and_later_levels_are_added(rows):
    embeddings, expected = random(len(rows), 3 * 7).numpy(), random(5, 7).bfloat16()
    batch = Batch.alone([0] * 5)._replace(image_rows=np.array(rows, np.int32), image_embeddings=embeddings)
    batch, ours = Batch.from_bytes(batch.to_bytes()), expected.to(DEVICE, copy=True)
    for level in (0, 2):
        cuda_ops(ours.dtype, batch).embed_images(ours, level)
        ReferenceOps(batch).embed_images(expected, level)
        assert torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "counted"), [(1100, 75, 75), (48, 24, 0), (0, 0, 0), (40, 0, 0), (0, 40, 40)]
)
def test_the_norm_of_all_queries_and_keys_matches_the_reference(dtype, queries, keys, counted):
    qkv, norms = random(3, queries + 2 * keys).to(dtype), QkNorms(random(queries), random(keys, seed=1), 0.1)
    ops, ours, expected = cuda_ops(dtype), qkv.to(DEVICE, copy=True), qkv.to(torch.float32, copy=True)
    squares = ops.qk_squares(ours, queries, counted)
    torch.testing.assert_close(squares.cpu(), reference.qk_squares(expected, queries, counted))
    ops.qk_norm(ours, squares, norms, (2000, 90))
    reference.qk_norm(expected, squares.cpu(), norms, (2000, 90))
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize("shape", [(2, 1100), (0, 40), *on_gpu((64, 262_144))], ids=str)
def test_a_softcap_matches_the_reference_and_keeps_absent_logits(shape):
    expected = 30 * random(*shape)
    expected[:, :5] = torch.tensor([ABSENT, 1e4, -1e4, 1e-3, torch.nan])
    ours = expected.to(DEVICE, copy=True)
    cuda_ops(torch.bfloat16).softcap(ours, 30.0)
    reference.softcap(expected, 30.0)
    torch.testing.assert_close(ours.cpu(), expected, equal_nan=True)


def test_rows_are_scaled_by_their_positions():
    batch, factors = make_batch([(7, 2, [0]), (3, 1, [1])]), random(9)
    expected = random(3, 40).bfloat16().float()
    ours = expected.to(DEVICE, torch.bfloat16)
    cuda_ops(ours.dtype, batch).scale_by_position(ours, factors)
    ReferenceOps(batch).scale_by_position(expected, factors)
    assert torch.equal(ours.cpu(), expected.bfloat16())


def test_one_rows_columns_are_a_copy():
    ops, x = cuda_ops(torch.float32), random(1, 9).to(DEVICE)
    swapped = ops.concat(ops.columns(x, 4, 9), left := ops.columns(x, 0, 4))
    ops.scale(left, 2.0)
    assert torch.equal(swapped, x.roll(5))


@pytest.mark.parametrize("rows", [[], [4], [0, 3, 4]], ids=str)
def test_select_keeps_the_logit_rows(rows):
    x, batch = random(5, 1100).bfloat16(), Batch.alone([0] * 5)._replace(logit_rows=np.array(rows, dtype=np.int32))
    assert torch.equal(cuda_ops(x.dtype, batch).select(x.to(DEVICE)).cpu(), x[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", ["plain", *SCHEMES, "q4_k", "q5_k", "q6_k", "q4_1", "gptq4"])
def test_embedding_reads_packed_rows_and_zeros_other_shards(dtype, scheme):
    batch, whole = Batch.alone([100, 236, 0, 237, 170, 99]), random_weight(137, 1100, scheme, dtype)
    cut = whole[:, 24:99] if scheme == "plain" else whole.columns(24, 99)
    for weight in (whole, cut, random_weight(0, 75, scheme, dtype)):
        expected = ReferenceOps(batch).embed(PlainMatrix(weight, None), 100)
        ours = cuda_ops(dtype, batch).embed(placed(weight, dtype), 100).cpu()
        if scheme in FORMS:  # a shift is added in another order
            assert_near(ours, expected, dtype)
        else:
            assert torch.equal(ours, expected.to(dtype))
