from dataclasses import replace

import pytest
import torch

from batches import random
from shardline_kernels.cuda.layout import new_cache, pack, unpack
from tests.kernels.cuda.harness import DEVICE, SCHEMES, random_weight


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("outputs", [0, 1, 130])
@pytest.mark.parametrize("cut", [(0, 300), (0, 256), (24, 72), (150, 151), (128, 128), (250, 250)], ids=str)
def test_unpacking_returns_what_was_packed(scheme, outputs, cut):
    weight, bias = random_weight(outputs, 300, scheme, None).columns(*cut), random(outputs)
    matrix = pack(weight.to(DEVICE), bias.to(DEVICE), torch.bfloat16)
    assert {part.device.type for part in (matrix.data, matrix.scales, matrix.bias, matrix.narrow_bias)} == {"cpu"}
    matrix.move_to(DEVICE)
    back, back_bias = unpack(matrix)
    assert (back.bits, back.group, back.offset) == (weight.bits, weight.group, weight.offset)
    assert back.values.dtype == weight.values.dtype
    assert torch.equal(back.values.view(torch.int8), weight.values.view(torch.int8))
    assert torch.equal(back.scales, weight.scales)
    assert torch.equal(back_bias, bias)


def test_a_plain_matrix_is_a_contiguous_copy_in_the_activations_dtype():
    weight = random(9, 5).half().T
    matrix, expected = pack(weight, None, torch.float16), weight.clone()
    weight.zero_()
    assert matrix.data.is_contiguous()
    assert torch.equal(unpack(matrix)[0], expected)
    assert pack(expected.float(), None, torch.bfloat16).nbytes == 2 * 45


def test_int4_takes_half_a_byte_and_its_scales():
    assert pack(random_weight(256, 512, "int4-128", None), None, torch.bfloat16).nbytes == 256 * (256 + 4 * 2)


def test_what_the_kernels_cannot_read_is_refused():
    with pytest.raises(ValueError, match="in groups of 16"):
        pack(replace(random_weight(4, 32, "int4-32", None), group=16), None, torch.float16)
    with pytest.raises(ValueError, match="not 258"):
        new_cache(1, 1, 258, torch.float16, "cpu")
    with pytest.raises(ValueError, match=r"not torch\.int8"):
        new_cache(1, 1, 64, torch.int8, "cpu")
