"""FP8 weights by FP8 activations. Without a GPU, torch's matmul is emulated and its arguments are checked."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import pad

from batches import random
from shardline_kernels.cuda.kernels import scaled_mm
from shardline_kernels.quantized import FP8
from shardline_kernels.quantizer import Quantizer
from tests.kernels.cuda.harness import (
    DEVICE,
    ON_GPU,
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
ROWS = 272 if ON_GPU else 4


@pytest.fixture(autouse=True)
def few_rows_count_as_many(monkeypatch):
    monkeypatch.setattr("shardline_kernels.cuda.kernels.tiles.FUSED_ROWS", ROWS - 1)


@pytest.fixture(params=["rowwise", "blockwise"])
def recipe(request):
    gpu = target(BF16)
    if gpu.capability < (8, 9) or (request.param == "blockwise" and not gpu.hopper):
        pytest.skip("this GPU lacks the recipe")
    return request.param


def quantized(outputs, inputs):
    """As `--quantize fp8` gives it. Its groups differ much in size."""
    sizes = 8 ** -torch.rand(outputs, -(-inputs // 128), generator=torch.Generator().manual_seed(0))
    return Quantizer()(random(outputs, inputs) * sizes.repeat_interleave(128, 1)[:, :inputs], 8, 128, floating=True)


def multiply(recipe, x, weight, bias=None):
    autotuner = Insisting(f"fp8-{recipe}")
    out = cuda_ops(x.dtype, autotuner=autotuner).linear(x.to(DEVICE), placed(weight, x.dtype, bias))
    assert autotuner.path in autotuner.offered
    return out


def rounded(x, recipe, offset):
    """To FP8 and back, by torch."""
    padded = pad(x.float(), (offset, -(offset + x.shape[1]) % 128))
    groups = padded.view(len(x), -1, 128 if recipe == "blockwise" else padded.shape[1])
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return ((groups * (1 / scales)).to(FP8).float() * scales).flatten(1)[:, offset : offset + x.shape[1]]


@pytest.mark.parametrize(
    ("outputs", "inputs", "cut"), [(80, 300, 0), (16, 4300, 70), *on_gpu((4096, 14336, 0))], ids=str
)
def test_only_the_activations_are_rounded(recipe, outputs, inputs, cut):
    weight = quantized(outputs, inputs).columns(cut, inputs)
    x, bias = random(ROWS, inputs - cut).to(BF16), random(outputs)
    x[1], x[2, 5] = 0, 300
    ours, expected = multiply(recipe, x, weight, bias), rounded(x, recipe, cut) @ weight.dequantize().T + bias
    if ON_GPU:  # FP8 tensor cores add with fewer bits than float32 has
        assert (ours.cpu() - expected).norm() < 0.01 * expected.norm()
    else:
        assert_near(ours, expected, BF16, roundings=3)
    exact = x.float() @ weight.dequantize().T + bias
    assert 0.005 < (ours.cpu() - exact)[3:].norm() / exact[3:].norm() < 0.04


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(recipe, poison):
    weight, x = quantized(16, 200), random(ROWS, 200).to(BF16)
    clean = multiply(recipe, x, weight)
    x[1, 150] = poison
    spoiled = multiply(recipe, x, weight)
    assert not spoiled[1].isfinite().any()
    assert torch.equal(spoiled[[0, 2, 3]], clean[[0, 2, 3]])


@pytest.mark.parametrize(
    ("capability", "scales", "rows", "expected"),
    [
        ((9, 0), "ours", 272, ["rowwise", "blockwise"]),
        ((9, 0), "ours", 257, ["rowwise"]),
        ((9, 0), "by block", 272, ["blockwise"]),
        ((8, 9), "by block", 272, []),  # a row's one scale would round its weights again
        ((8, 9), "by channel", 272, ["rowwise"]),
        ((8, 6), "ours", 272, []),
    ],
    ids=str,
)
def test_a_recipe_is_offered_only_where_it_runs_and_keeps_the_weights(capability, scales, rows, expected):
    weight = quantized(32, 256) if scales == "ours" else random_weight(32, 256, "fp8", BF16)
    if scales == "by channel":
        weight = replace(weight, scales=weight.scales[:, :1].repeat(1, 2))
    [part], gpu = placed(weight, BF16).parts, replace(target(BF16), capability=capability)
    assert scaled_mm.recipes(part, torch.empty(rows, 32, dtype=BF16), gpu) == expected
    assert scaled_mm.recipes(part, torch.empty(rows, 32), gpu) == []  # the logits keep their precision


def test_torch_takes_the_operands_shapes_and_strides(monkeypatch, recipe):
    calls = []
    monkeypatch.setattr(scaled_mm, "_scaled_mm", lambda *tensors, fast: calls.append((tensors, fast)))
    multiply(recipe, random(ROWS, 300).to(BF16), quantized(80, 300))
    [((*operands, out), fast)] = calls
    with FakeTensorMode():
        fakes = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda") for each in operands]
        assert torch._scaled_mm(*fakes, out_dtype=BF16, use_fast_accum=fast).shape == out.shape
    # Only its C++ checks these.
    strides = [(1, ROWS), (80, 1)] if recipe == "blockwise" else [(1, 1), (80, 1)]
    assert ([each.stride() for each in operands[2:]], fast) == (strides, recipe == "rowwise")
