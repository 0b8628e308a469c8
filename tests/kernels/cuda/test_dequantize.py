"""The interpreter runs no PTX, so the few instructions that decode weights are evaluated here, on every word."""

import numpy as np
import pytest
import torch

from shardline_kernels.cuda.kernels.dequantize import assembly
from shardline_kernels.quantized import FP4_LEVELS

FIELDS = [(bits, False, field) for bits in (2, 3, 4, 5, 6) for field in range(4)]
FIELDS += [(4, True, field) for field in range(4)]
FIELDS += [(8, floating, field) for floating in (False, True) for field in range(2)]


def halves(register, dtype):
    return torch.from_numpy(register.view(np.int16).copy()).view(dtype)


def lop3(a, b, c, table):
    return table >> ((a << 2) | (b << 1) | c) & 1


def evaluate(ptx, words, rest):
    registers = {"$1": words, "$2": rest}
    for statement in ptx.strip("{ ;}").split("; ")[1:]:
        name, operands = statement.split(" ", 1)
        result, *sources = operands.split(", ")
        x = [registers[s] if s in registers else np.full_like(words, int(s, 0)) for s in sources]
        match name:
            case "mov.b32":
                value = x[0]
            case "shr.u32":
                value = x[0] >> x[1]
            case "shl.b32":
                value = x[0] << x[1]
            case "and.b32":
                value = x[0] & x[1]
            case "lop3.b32":
                value = sum(lop3(*(part >> bit & 1 for part in x[:3]), x[3]) << bit for bit in range(32))
            case _:
                dtype = {"fma.rn.bf16x2": torch.bfloat16, "fma.rn.f16x2": torch.float16}[name]
                a, b, c = (halves(part, dtype).double() for part in x)
                value = (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)
        registers[result] = value
    return registers["$0"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("bits", "floating", "field"), FIELDS)
def test_the_assembly_decodes_every_word_exactly(dtype, bits, floating, field):
    every = np.arange(1 << 16, dtype=np.uint16)
    words = np.stack([every, np.random.default_rng(0).permutation(every)], axis=1).ravel()
    rest = np.random.default_rng(1).permutation(words)
    if bits == 4 and floating:
        expected = torch.from_numpy(np.float64(FP4_LEVELS)[words >> 4 * field & 15])
    elif bits < 8:
        low = 4 if bits >= 4 else 2
        above = rest >> (bits - low) * field & (1 << bits - low) - 1
        expected = torch.from_numpy((words >> low * field & (1 << low) - 1 | above << low) - 2.0 ** (bits - 1))
    else:
        codes = torch.from_numpy((words >> 8 * field).astype(np.uint8))
        expected = codes.view(torch.float8_e4m3fn if floating else torch.int8).double()
    ptx = assembly(bits, floating, field, dtype == torch.bfloat16)
    decoded = halves(evaluate(ptx, words.view(np.uint32), rest.view(np.uint32)), dtype)
    used = ~expected.isnan()
    assert torch.equal(decoded.double()[used], expected[used])
