"""The forms of weight that quantized checkpoints bring."""

import pytest
import torch

from batches import product, random, run_rows
from forms import FORMS, random_quantized, random_stack, same
from shardline_kernels.act_order import ActOrder

CUTS = [(0, 600), (0, 24), (24, 72), (48, 300), (272, 600), (150, 151), (250, 250)]


def exact_activations(rows, columns):
    """Rounding to int8 leaves them as they are, however they are grouped."""
    return random(rows, columns).round().clamp(-1, 1) * 127 / 64


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_of_a_cut_has_the_same_weights(form):
    whole = random_quantized(form, 5, 600)
    for start, stop in CUTS:
        assert torch.equal(whole.columns(start, stop).dequantize(), whole.dequantize()[:, start:stop])
        assert same(
            whole.columns(start // 2, 600).columns(start - start // 2, stop - start // 2), whole.columns(start, stop)
        )


@pytest.mark.parametrize(("start", "stop"), CUTS)
def test_sorting_by_group_keeps_the_weights_and_can_be_undone(start, stop):
    weight = random_quantized("gptq4-act-order", 5, 600).columns(start, stop)
    act_order = ActOrder.of(weight)
    assert torch.equal(act_order.apply(weight).dequantize()[:, act_order.places], weight.dequantize())
    assert act_order.sources[act_order.places].tolist() == list(range(stop - start))
    assert same(act_order.undo(act_order.apply(weight)), weight)


def test_whole_groups_are_sorted_without_padding():
    act_order = ActOrder.of(random_quantized("gptq4-act-order", 1, 640))
    assert (len(act_order.sources), act_order.group) == (640, 64)


@pytest.mark.parametrize("form", FORMS)
def test_matmuls_of_any_cut_match_the_weights(native, form):
    whole = random_quantized(form, 70, 600)
    for (start, stop), rows in zip(CUTS, (29, 1, 2, 3, 4, 5, 6), strict=True):
        weight, bias = whole.columns(start, stop), random(70)
        x = exact_activations(rows, stop - start)
        expected = x.double() @ weight.dequantize().double().T + bias
        assert (product(native, x, weight, bias) - expected).abs().max() <= 1e-5 * expected.abs().max()
        assert same(native.unpack(native.pack(weight))[0], weight)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "fp8"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_lowest_value_does_not_saturate(native, form, sign):
    weight, x = random_quantized(form, 16, 64), torch.full((1, 64), 127.0 * sign)
    weight.values.fill_(weight.levels.index(min(weight.levels)) - 8 if weight.levels else -(2 ** (weight.bits - 1)))
    torch.testing.assert_close(product(native, x, weight), x @ weight.dequantize().T, rtol=1e-5, atol=0.01)


def test_a_stack_is_its_parts_side_by_side_whatever_the_batch(native, reference):
    stack, bias, x = random_stack(300), random(230), random(41, 300)
    together = product(native, x, stack, bias)
    biases = bias.split([part.shape[0] for part in stack.parts])
    parts = [product(native, x, part, own) for part, own in zip(stack.parts, biases, strict=True)]
    assert torch.equal(together, torch.cat(parts, 1))
    for first, count in [(0, 1), (3, 2), (10, 3), (20, 5), (27, 14)]:
        assert torch.equal(product(native, x[first : first + count], stack, bias), together[first : first + count])
    expected = product(reference, x, stack, bias)
    assert (together - expected).norm() < 1e-2 * expected.norm()
    assert all(map(same, native.unpack(native.pack(stack, bias)), (stack, bias)))


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_is_read_exactly(native, form):
    weight, tokens = random_quantized(form, 37, 330), [0, 36, 17]
    table = native.pack(weight)
    rows = run_rows(native, lambda ops: ops.embed(table, 0), len(tokens), tokens=tokens)
    assert torch.equal(rows, weight.dequantize()[tokens])


BITS_ON_DISK = {"q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "q5_1": 6, "iq4_nl": 4.5, "iq4_xs": 4.25}
BITS_ON_DISK |= {"mxfp4": 4.25, "nvfp4": 4.5}


@pytest.mark.parametrize(("form", "bits"), [("q2_k", 3.125), ("q3_k", 3.5625)])
def test_two_and_three_bits_are_not_widened(native, form, bits):
    assert native.pack(random_quantized(form, 64, 512)).nbytes * 8 / (64 * 512) == bits


@pytest.mark.parametrize(("form", "bits_on_disk"), BITS_ON_DISK.items())
def test_a_matrix_is_held_near_its_size_on_disk(native, form, bits_on_disk):
    assert native.pack(random_quantized(form, 64, 512)).nbytes * 8 / (64 * 512) <= bits_on_disk * 1.03
