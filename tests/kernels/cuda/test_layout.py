from dataclasses import replace
from itertools import product

import pytest
import torch

from batches import random
from forms import FORMS, same
from shardline_kernels.cuda.kernels.layout import new_cache, pack, unpack
from tests.kernels.cuda.harness import DEVICE, SCHEMES, random_weight


@pytest.mark.parametrize("scheme", [*SCHEMES, *FORMS])
def test_unpacking_returns_what_was_packed(scheme):
    for outputs, cut in product([0, 1, 130], [(0, 300), (0, 256), (24, 72), (150, 151), (128, 128), (250, 250)]):
        check_unpacking(random_weight(outputs, 300, scheme, None).columns(*cut))


def test_so_does_unpacking_a_stack():
    check_unpacking(random_weight(0, 300, "stack", None))


def check_unpacking(weight):
    bias = random(weight.shape[0])
    matrix = pack(weight.to(DEVICE), bias.to(DEVICE), torch.bfloat16)
    assert {tensor.device.type for _, _, tensor in matrix._tensors()} == {"cpu"}
    matrix.replace_tensors(lambda tensor: tensor.to(DEVICE))
    back, back_bias = unpack(matrix)
    assert same(back, weight)
    assert torch.equal(back_bias, bias)


def test_a_plain_matrix_is_a_contiguous_copy_in_the_activations_dtype():
    weight = random(9, 5).half().T
    matrix, expected = pack(weight, None, torch.float16), weight.clone()
    weight.zero_()
    assert matrix.parts[0].data.is_contiguous()
    assert torch.equal(unpack(matrix)[0], expected)
    assert pack(expected.float(), None, torch.bfloat16).nbytes == 2 * 45


def test_int4_takes_half_a_byte_and_its_scales():
    assert pack(random_weight(256, 512, "int4-128", None), None, torch.bfloat16).nbytes == 256 * (256 + 4 * 2)


@pytest.mark.parametrize(("form", "block_bytes"), [("q4_k", 144), ("q5_k", 176), ("q6_k", 210), ("q8_0", 272)])
def test_a_gguf_form_stays_near_its_size_on_disk(form, block_bytes):
    assert pack(random_weight(128, 512, form, None), None, torch.bfloat16).nbytes < 1.03 * 128 * 2 * block_bytes


def test_what_the_kernels_cannot_read_is_refused():
    with pytest.raises(ValueError, match="in groups of 8"):
        pack(replace(random_weight(4, 32, "int4-32", None), group=8), None, torch.float16)
    with pytest.raises(ValueError, match="not 514"):
        new_cache(1, 1, 514, torch.float16, "cpu")
    with pytest.raises(ValueError, match=r"not torch\.int16"):
        new_cache(1, 1, 64, torch.int16, "cpu")
