import pytest
import torch

from batches import random
from shardline_kernels.quantizer import Quantizer

SCHEMES = [(8, 32), (4, 32), (4, 64), (4, 128)]


@pytest.mark.parametrize(("bits", "group"), SCHEMES)
def test_every_instruction_set_gives_the_same_values(native_name, bits, group):
    weight = random(9, 2500) * torch.logspace(-7, 3, 9)[:, None]  # down to subnormal scales
    ours = Quantizer(2, native_name.removeprefix("cpu-"))(weight, bits, group)
    portable = Quantizer(1, "portable")(weight, bits, group)
    assert torch.equal(ours.values, portable.values)
    assert torch.equal(ours.scales, portable.scales)


@pytest.mark.parametrize(("bits", "group"), SCHEMES)
def test_torch_gives_the_native_values(bits, group):
    weight = (random(40, 2500) * torch.logspace(-7, 3, 40)[:, None]).bfloat16()  # so that peaks tie
    weight[3] = 0
    ours, native = (Quantizer(1, name)(weight, bits, group) for name in ("torch", "portable"))
    assert torch.equal(ours.values, native.values)
    assert torch.equal(ours.scales, native.scales)


def test_fp8_keeps_three_bits_of_each_weight_and_puts_a_nan_in_the_scale():
    weight = random(6, 300) * 0.05
    quantized = Quantizer()(weight, 8, 128, floating=True)
    assert (quantized.values.dtype, quantized.scales.shape) == (torch.float8_e4m3fn, (6, 3))
    torch.testing.assert_close(quantized.dequantize(), weight, rtol=2**-4, atol=1e-6)
    assert (quantized.scales.float().frexp().mantissa == 0.5).all()  # powers of two
    weight[1, 3] = torch.nan
    broken = Quantizer()(weight, 8, 128, floating=True)
    assert broken.scales.isnan().nonzero().tolist() == [[1, 0]]
    assert not broken.values.float().isnan().any()


def test_int8_is_the_nearest_step_of_the_largest_weight_over_127():
    weight = random(5, 96)
    quantized = Quantizer()(weight, 8, 32)
    scales = (weight.view(5, 3, 32).abs().amax(-1) / 127).half()
    assert torch.equal(quantized.scales, scales)
    assert ((quantized.dequantize() - weight).abs() <= scales.float().repeat_interleave(32, 1) * 0.501).all()


@pytest.mark.parametrize("group", [32, 64, 128])
def test_searched_int4_scales_beat_the_extremes(group):
    weight = random(64, 1024)
    groups = weight.view(64, -1, group)
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    plain_error = ((groups / scales).round().clamp(-8, 7) * scales - groups).square().sum()
    quantized = Quantizer()(weight, 4, group)
    assert (quantized.values.min(), quantized.values.max()) == (-8, 7)
    assert (quantized.dequantize() - weight).square().sum() < 0.93 * plain_error


@pytest.mark.parametrize("instruction_set", [None, "torch"])
@pytest.mark.parametrize(("bits", "group"), SCHEMES)
def test_zeros_stay_zero_and_a_nan_is_not_hidden(bits, group, instruction_set):
    weight = torch.zeros(2, 200)
    weight[1, 3] = torch.nan
    restored = Quantizer(1, instruction_set)(weight, bits, group).dequantize()
    assert not restored[0].any()
    assert restored[1, 3].isnan()
