"""Turns the bit fields of layout.py's words into numbers. Every code is exact in every activation dtype.

A GPU converts integers to floats too slowly to keep up with its memory. So 16-bit values are made two at a time, by
masking each field into the mantissa of a power of two and subtracting that power. fp8 fields are moved into place
and scaled by the difference between the exponents' biases, which also serves sm_80. As in the quantizer, fp8's two
NaN codes are not used: a NaN is carried by its group's scale.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from shardline_kernels.cuda import layout
from shardline_kernels.cuda.kernels.precision import INTERPRETED, narrow

# A kernel can read only globals of this type.
PANEL, RUN, STRIP = tl.constexpr(layout.PANEL), tl.constexpr(layout.RUN), tl.constexpr(layout.STRIP)


@triton.constexpr_function
def assembly(format_: str, field: int, bfloat: bool) -> str:
    """PTX from two words in $1 to two values in $0. lop3's table 0xEA is a & b | c, and 0x6A is a & b ^ c."""

    # sm_80 has no other bfloat16 arithmetic than fma.
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    twice = 0x10001
    one, minus_one = (0x3F80, 0xBF80) if bfloat else (0x3C00, 0xBC00)
    if format_ == "int4":
        power, bias = (0x4300, 0xC308) if bfloat else (0x6400, 0xE408)  # 128 and -136, or 1024 and -1032
        steps = [f"shr.u32 a, $1, {4 * field}", f"lop3.b32 a, a, {0xF * twice}, {power * twice}, 0xEA"]
        steps += [f"mov.b32 b, {one * twice}", f"mov.b32 c, {bias * twice}"]
    elif format_ == "int8" and bfloat:  # seven bits fit: (128 + those) - (256 if the sign is set, else 128)
        steps = [f"shr.u32 a, $1, {8 * field}", f"lop3.b32 c, a, {0x7F * twice}, {0x4300 * twice}, 0xEA"]
        steps += [f"lop3.b32 a, a, {0x80 * twice}, {0x4300 * twice}, 0xEA", f"mov.b32 b, {minus_one * twice}"]
    elif format_ == "int8":  # (1024 + 128 + value) - 1152
        steps = [f"shr.u32 a, $1, {8 * field}", f"lop3.b32 a, a, {0xFF * twice}, {0x6480 * twice}, 0x6A"]
        steps += [f"mov.b32 b, {one * twice}", f"mov.b32 c, {0xE480 * twice}"]
    else:
        gap, factor = (4, 0x7B80) if bfloat else (1, 0x5C00)  # 2^120 or 2^8
        steps = [f"shl.b32 a, $1, {8 - 8 * field}", f"shr.u32 b, a, {gap}", f"and.b32 a, a, {0x8000 * twice}"]
        steps += [f"lop3.b32 a, b, {(0x7F00 >> gap) * twice}, a, 0xEA"]
        steps += [f"mov.b32 b, {factor * twice}", f"mov.b32 c, {0x8000 * twice}"]
    return "{ .reg .b32 a, b, c; " + "; ".join(steps) + f"; {fma} $0, a, b, c; }}"


@triton.jit
def to_float32(words: tl.tensor, field: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The plain way, in which each word may have its own `field`."""
    if FORMAT == "int4":
        values = ((words.to(tl.int32) >> 4 * field & 0xF) - 8).to(tl.float32)
    elif FORMAT == "int8":
        values = (words.to(tl.int32) >> 8 * field).to(tl.int8).to(tl.float32)
    else:
        code = words.to(tl.int32) >> 8 * field
        half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256.0
    return values


@triton.jit
def to_operand(words: tl.tensor, FIELD: tl.constexpr, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The fast way, where there is one. The interpreter runs no PTX."""
    if INTERPRETED or dtype == tl.float32:
        values = narrow(to_float32(words, FIELD, FORMAT), dtype)
    else:
        ptx: tl.constexpr = assembly(FORMAT, FIELD, dtype == tl.bfloat16)
        values = tl.inline_asm_elementwise(ptx, "=r,r", [words], dtype.value, is_pure=True, pack=2)
    return values


@triton.jit
def to_scale(pairs: tl.tensor, group: tl.tensor) -> tl.tensor:
    """A group's scale in float32, from the pair that holds it."""
    return (pairs >> (group & 1) * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def panel_sizes(strips: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many words, and how many pairs of scales, a panel has."""
    FIELDS: tl.constexpr = 4 if FORMAT == "int4" else 2
    return strips * (PANEL * STRIP // FIELDS), (strips * (STRIP // GROUP) + 1) // 2 * PANEL
