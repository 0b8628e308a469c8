import pytest
import torch
from torch.nn.functional import pad

from batches import product, random, run_rows
from shardline_kernels.backends import open_backend
from shardline_kernels.quantized import Quantized
from shardline_kernels.quantizer import Quantizer

FORMATS = ["float32", "float16", "bfloat16", "int8-32", "int4-32", "int4-64", "int4-128"]
SHAPES = [(1, 1), (17, 33), (64, 64), (130, 95), (67, 576), (0, 40), (40, 0)]


def stored(weight, format_):
    if format_.startswith("int"):
        return Quantizer()(weight, *map(int, format_[3:].split("-")))
    return weight.to(getattr(torch, format_))


def exactly_representable(x, lead=0):
    """Activations that rounding to bfloat16, or to int8 in groups of 32, leaves as they are."""
    rows, columns = x.shape
    padded = pad(x, (lead, -(lead + columns) % 32))
    groups = padded.view(rows, padded.shape[1] // 32, 32)
    whole = (groups / groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) * 127).round()
    scales = 2.0 ** -(5 + torch.arange(groups.shape[0] * groups.shape[1]) % 4).view(*groups.shape[:2], 1)
    return (whole * scales).flatten(1)[:, lead : lead + columns].contiguous()


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matmuls_match_the_reference(native, reference, format_, shape):
    weight, bias = stored(random(*shape), format_), random(shape[0])
    for rows in (1, 2, 3, 4, 5, 6, 7, 29):
        x = exactly_representable(random(rows, shape[1]))
        expected = product(reference, x, weight, bias)
        torch.testing.assert_close(product(native, x, weight, bias), expected, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("format_", FORMATS)
def test_rounding_the_activations_costs_under_one_percent(native, reference, format_):
    weight, x = stored(random(100, 300), format_), random(9, 300)
    expected = product(reference, x, weight)
    assert (product(native, x, weight) - expected).norm() < expected.norm() * (1e-6 if format_ == "float32" else 1e-2)


@pytest.mark.parametrize(("bits", "value"), [(8, 127), (8, -127), (4, 7), (4, -8)])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_integers_do_not_saturate(native, bits, value, sign):
    weight = Quantized(torch.full((16, 64), value, dtype=torch.int8), torch.ones(16, 2, dtype=torch.float16), bits, 32)
    assert product(native, torch.full((7, 64), 127.0 * sign), weight).unique().tolist() == [64 * 127 * value * sign]


@pytest.mark.parametrize("rows", [1, 5, 8, 13, 79])
@pytest.mark.parametrize("levels", [(), (-128, *range(-70, 70, 10), 127)], ids=["int8", "levels"])
def test_bytes_of_any_sign_and_size_are_summed_exactly(native, rows, levels):
    generator = torch.Generator().manual_seed(rows)

    def drawn(choices, *shape):
        return torch.tensor(choices)[torch.randint(len(choices), shape, generator=generator)]

    values = drawn([-8, -8, -1, 0, 7, 7] if levels else [-128, -127, -1, 0, 1, 127], 70, 96).to(torch.int8)
    weight = Quantized(values, torch.ones(70, 3, dtype=torch.float16), 4 if levels else 8, 32, levels=levels)
    x = drawn([-127.0, -127, -1, 0, 1, 127, 127], rows, 96)
    assert torch.equal(product(native, x, weight), x @ weight.dequantize().T)


@pytest.mark.parametrize("format_", ["int8-32", "int4-32", "int4-64", "int4-128"])
@pytest.mark.parametrize(("start", "stop"), [(0, 24), (24, 72), (48, 200), (96, 300), (150, 151), (250, 250)])
def test_a_cut_through_a_group_keeps_its_scale(native, format_, start, stop):
    whole = stored(random(20, 300), format_)
    x = exactly_representable(random(5, stop - start), lead=start % 32)
    expected = x @ whole.dequantize()[:, start:stop].T
    torch.testing.assert_close(product(native, x, whole.columns(start, stop)), expected, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("format_", FORMATS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(native, native_name, format_):
    weight, x = stored(random(200, 1100), format_), random(157, 1100)
    together = product(native, x, weight)
    alone = open_backend(native_name, threads=1, spin=False)
    for first, count in [(0, 1), (156, 1), (3, 2), (10, 3), (20, 5), (30, 11), (50, 64)]:
        assert torch.equal(product(alone, x[first : first + count], weight), together[first : first + count])


@pytest.mark.parametrize("format_", ["bfloat16", "int8-32", "int4-64"])
def test_drafts_of_any_length_keep_the_bits_of_single_rows(native, format_):
    weight, bias, x = stored(random(130, 100), format_), random(130), random(35, 100)
    alone = torch.cat([product(native, row[None], weight, bias) for row in x])
    for rows in (*range(2, 18), 35):
        assert torch.equal(product(native, x[:rows], weight, bias), alone[:rows])


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(native, format_, poison):
    weight, x = stored(random(20, 70), format_), random(3, 70)
    clean = product(native, x, weight)
    x[1, 40] = poison
    spoiled = product(native, x, weight)
    assert not spoiled[1].isfinite().any()
    assert torch.equal(spoiled[[0, 2]], clean[[0, 2]])


@pytest.mark.parametrize("format_", FORMATS)
def test_embedding_reads_packed_rows_and_zeros_other_shards(native, reference, format_):
    weight, tokens = stored(random(37, 75), format_), [100, 136, 0, 137, 117, 99]

    def embed(backend):
        table = backend.pack(weight)
        return run_rows(backend, lambda ops: ops.embed(table, 100), len(tokens), tokens=tokens)

    assert torch.equal(embed(native), embed(reference))
    assert embed(native).any(dim=1).tolist() == [True, True, False, False, True, False]
