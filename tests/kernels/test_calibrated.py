"""Rounding a matrix to suit its inputs, judged on other inputs of the same kind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardline_kernels import calibrated
from shardline_kernels.calibrated import quantize_calibrated, second_moments
from shardline_kernels.quantizer import Quantizer

COLUMNS = 300  # which no group divides


@pytest.fixture(scope="module")
def layer():
    """A weight, and inputs that are correlated and unequally loud, as a model's are."""
    random = torch.Generator().manual_seed(0)
    mixing = torch.randn(COLUMNS, COLUMNS, generator=random) / torch.arange(1, COLUMNS + 1)[:, None] ** 0.7
    x = torch.randn(4000, COLUMNS, generator=random) @ mixing * torch.randn(COLUMNS, generator=random).mul(0.5).exp()
    return torch.randn(70, COLUMNS, generator=random) / 50, x[:3000], x[3000:]


def error(weight, quantized, x):
    return float((x @ (weight - quantized.dequantize()).T).square().sum())


@pytest.mark.parametrize("group", [32, 64, 128])
def test_it_at_least_halves_the_error_of_the_outputs(layer, group):
    weight, seen, unseen = layer
    quantized = quantize_calibrated(weight, second_moments(seen), len(seen), group)
    assert (quantized.bits, quantized.group, bool(quantized.levels)) == (4, group, group == 32)
    assert quantized.nbytes == Quantizer()(weight, 4, group).nbytes
    assert error(weight, quantized, unseen) < 0.5 * error(weight, Quantizer()(weight, 4, group), unseen)


@pytest.mark.parametrize("tokens", [1, 10, 100])
def test_a_few_tokens_do_no_harm_to_inputs_that_are_unlike_them(layer, tokens):
    weight, seen, _ = layer
    quantized, anything = quantize_calibrated(weight, second_moments(seen[:tokens]), tokens, 32), torch.eye(COLUMNS)
    assert error(weight, quantized, anything) < 1.25 * error(weight, Quantizer()(weight, 4, 32), anything)


def test_zeros_among_the_weights_or_the_inputs_stay_finite(layer):
    weight, seen = layer[0].clone(), layer[1].clone()
    weight[0], weight[1, :32], weight[2], seen[:, 5:50] = 0, 0, 1e-12, 0
    for x in (seen, 0 * seen):
        held = quantize_calibrated(weight, second_moments(x), len(x), 32).dequantize()
        assert not held[0].any() and not held[1, :32].any() and (held - weight).abs().max() < 0.03


def test_the_values_do_not_depend_on_the_threads(layer, monkeypatch):
    monkeypatch.setattr(calibrated, "PIECE_ROWS", 16)
    weight, seen, _ = layer
    with ThreadPoolExecutor(3) as pool:
        runs = [quantize_calibrated(weight, second_moments(seen, run), len(seen), 32, run) for run in (map, pool.map)]
    assert torch.equal(runs[0].dequantize(), runs[1].dequantize())
    assert torch.allclose(second_moments(seen), seen.T @ seen, rtol=1e-4, atol=0.1)
