from dataclasses import replace

import pytest
import torch

from batches import random
from forms import FORMS
from shardline_kernels.cuda import linear
from shardline_kernels.cuda.kernels import matmul, tiles
from shardline_kernels.cuda.kernels.layout import QuantFormat
from shardline_kernels.cuda.kernels.tiles import FUSED_ROWS
from shardline_kernels.ops import Batch
from shardline_kernels.reference import PlainMatrix, ReferenceOps
from tests.kernels.cuda.harness import (
    COUNTERS,
    DEVICE,
    DTYPES,
    SCHEMES,
    Insisting,
    assert_near,
    checked,
    cuda_ops,
    on_gpu,
    placed,
    random_weight,
    target,
)

pytestmark = checked
BF16 = torch.bfloat16


def check(rows, weight, dtype, deterministic=False, biased=True, op="linear", path="dequantized"):
    plain = PlainMatrix(weight, None)
    outputs, inputs = plain.widen().shape
    x, bias = random(rows, inputs).to(dtype), random(outputs).to(dtype).float() if biased else None
    ops = cuda_ops(dtype, deterministic=deterministic, autotuner=Insisting(path))
    ours = getattr(ops, op)(x.to(DEVICE), placed(weight, dtype, bias))
    result = torch.float32 if op == "logits" else dtype
    assert ours.dtype == result
    assert ours.is_contiguous()
    assert not COUNTERS.any()
    if rows > FUSED_ROWS and not deterministic and path == "dequantized":  # cuBLAS is given rounded weights
        weight = plain.widen().to(dtype)
    # On a GPU, cuBLAS may also round the parts of a split sum.
    by_cublas = DEVICE == "cuda" and not deterministic and isinstance(weight, torch.Tensor)
    expected = ReferenceOps(Batch.alone([0])).linear(x.float(), PlainMatrix(weight, bias))
    assert_near(ours, expected, result, roundings=4 if by_cublas else 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ["plain", *SCHEMES])
@pytest.mark.parametrize("rows", [3, FUSED_ROWS + 1])
def test_matmuls_match_the_reference(dtype, scheme, rows):
    check(rows, random_weight(67, 300, scheme, dtype), dtype)


@pytest.mark.parametrize("form", [*FORMS, "stack"])
@pytest.mark.parametrize("dtype", [BF16, *on_gpu(torch.float16, torch.float32)], ids=str)
def test_every_checkpoints_form_matches_the_reference(form, dtype):
    whole = random_weight(20, 700, form, dtype)
    for weight in (
        [random_weight(0, 130, form, dtype)] if form == "stack" else [whole.columns(370, 650), *on_gpu(whole)]
    ):
        for rows in (3, FUSED_ROWS + 1, *on_gpu(*[16, 32, 70] * (dtype == BF16 and weight is whole))):
            check(rows, weight, dtype)


@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33, 65, FUSED_ROWS])
def test_every_tile_of_rows_matches_the_reference(rows):
    check(rows, random_weight(33, 100, "int4-128", BF16), BF16, biased=False)


def test_the_fused_kernel_can_take_a_prefill_too():
    check(FUSED_ROWS + 1, random_weight(33, 100, "gptq4", BF16), BF16, path="fused")


@pytest.mark.parametrize(("rows", "outputs", "inputs", "parts"), [(2, 70, 1030, 2), (17, 20, 1540, 3)])
def test_a_split_matmul_matches_the_reference(rows, outputs, inputs, parts):
    assert tiles.plan_matmul(target(BF16), QuantFormat(4), rows, outputs, inputs).parts == parts
    check(rows, random_weight(outputs, inputs, "int4-128", BF16), BF16)


@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("deterministic", [False, True])
def test_plans_keep_to_the_workspace_and_deterministic_ones_to_one_order(bits, deterministic):
    gpu = replace(target(BF16, deterministic), processors=200)
    for outputs, inputs in [(1, 1), (512, 4096), (4096, 14336), (28672, 4096), (128_256, 4096)]:
        plans = [
            tiles.plan_matmul(gpu, QuantFormat(bits), rows, outputs, inputs) for rows in (*range(1, 300), 2000, 8192)
        ]
        for plan in plans:
            assert plan.parts in (1, -(-inputs // (plan.step * plan.segment_steps)))
            if plan.parts > 1:
                assert plan.tiles <= len(COUNTERS)
                assert 4 * plan.tiles * plan.parts * plan.tile.rows * plan.tile.columns <= tiles.PARTIAL_BYTES
        assert not deterministic or len({(plan.tile, plan.segment_steps) for plan in plans}) == 1


if DEVICE == "cuda":

    @pytest.mark.parametrize("scheme", ["plain", "int4-32", "int4-128", "int8-32", "fp8-128", "gptq4", "q4_k", "q6_k"])
    @pytest.mark.parametrize("deterministic", [False, True])
    def test_a_real_layers_matmuls_match_the_reference(scheme, deterministic):
        weight = random_weight(4096, 4096, scheme, BF16)
        for rows in (1, 16, 32, 64, 200, 1100):
            check(rows, weight, BF16, deterministic, biased=False)

    def test_a_split_matmul_gives_the_same_bits_whichever_part_finishes_last():
        ops, matrix = cuda_ops(BF16), placed(random_weight(4096, 4096, "int4-128", BF16), BF16)
        inputs = [random(4, 4096, seed=seed).to(DEVICE, BF16) for seed in range(2)]
        results = [ops.logits(inputs[i % 2], matrix) for i in range(2000)]
        assert all(torch.equal(result, results[i % 2]) for i, result in enumerate(results))


@pytest.mark.parametrize("scheme", ["plain", "int4-32", "int8-32"])
@pytest.mark.parametrize("shape", [(1, 1), (0, 40), (40, 0)], ids=str)
@pytest.mark.parametrize("rows", [0, 2])
def test_tiny_and_empty_shards_match_the_reference(scheme, shape, rows):
    for deterministic in (False, True):
        check(rows, random_weight(*shape, scheme, BF16), BF16, deterministic, biased=deterministic)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("cut", [(24, 72), (99, 300), (150, 151)], ids=str)
def test_a_cut_through_a_group_keeps_its_scale(scheme, cut):
    for rows in (2, FUSED_ROWS + 1):
        check(rows, random_weight(20, 300, scheme, BF16).columns(*cut), BF16)


@pytest.mark.parametrize("scheme", ["plain", "int8-32"])
@pytest.mark.parametrize(("rows", "deterministic"), [(2, False), (2, True), (FUSED_ROWS + 1, False)])
def test_logits_keep_float32s_precision(scheme, rows, deterministic):
    check(rows, random_weight(70, 200, scheme, BF16), BF16, deterministic, op="logits")


@pytest.mark.parametrize("op", ["linear", "logits"])
@pytest.mark.parametrize("biased", [False, True])
def test_a_matrix_larger_than_the_slab_is_multiplied_in_pieces(monkeypatch, op, biased):
    monkeypatch.setattr(linear, "SLAB_BYTES", 2 * 64 * 96 * 2)
    check(FUSED_ROWS + 1, random_weight(300, 96, "int4-32", BF16), BF16, biased=biased, op=op)


def test_more_rows_than_one_band_of_tiles_are_all_written():
    check(17 * 64 + 1, random_weight(130, 16, "plain", BF16), BF16, deterministic=True)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("plain", BF16), ("plain", torch.float32), ("int4-32", BF16), ("fp8-128", torch.float16)],
    ids=str,
)
@pytest.mark.parametrize("shape", [(70, 40, 300), *on_gpu((3000, 1024, 4096))], ids=str)
def test_a_deterministic_row_does_not_depend_on_its_batch(monkeypatch, scheme, dtype, shape):
    rows, outputs, inputs = shape
    ops, matrix = cuda_ops(dtype, deterministic=True), placed(random_weight(outputs, inputs, scheme, dtype), dtype)
    x = random(rows, inputs).to(DEVICE, dtype)
    monkeypatch.setattr(tiles, "MIN_SEGMENT", 1)
    assert tiles.plan_matmul(target(dtype, True), matrix.parts[0].format, 1, outputs, inputs).parts > 2
    with monkeypatch.context() as patch:  # as in a large batch, one program adds up all of a tile's segments
        patch.setattr(matmul, "plan_matmul", lambda *args: tiles.plan_matmul(*args)._replace(parts=1))
        together = ops.logits(x, matrix)
    for first, count in [(rows - 1, 1), (3, 9), *on_gpu((5, 200), (0, rows))]:
        assert torch.equal(ops.logits(x[first : first + count].clone(), matrix), together[first : first + count])


@pytest.mark.parametrize("scheme", ["plain", "int4-64"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(scheme, poison):
    weight = random_weight(20, 100, scheme, BF16)
    matrix = placed(weight[:, 30:] if scheme == "plain" else weight.columns(30, 100), BF16)
    ops, x = cuda_ops(BF16, deterministic=scheme == "plain"), random(3, 70).to(DEVICE, BF16)
    clean = ops.linear(x, matrix)
    x[1] = poison  # which lies where the other rows' padding would be read from
    spoiled = ops.linear(x, matrix)
    assert not spoiled[1].isfinite().any()
    assert torch.equal(spoiled[[0, 2]], clean[[0, 2]])
