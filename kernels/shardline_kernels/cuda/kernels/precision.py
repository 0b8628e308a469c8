"""Rounding, tanh and `tl.dot`, written to give the same results on a GPU and in Triton's interpreter.

The interpreter holds bfloat16 as raw integers, so its arithmetic on them is wrong, and it truncates where a GPU rounds.
Its float32 matmuls come from a BLAS that, unlike a tensor core, sums differently in different places of a tile.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def store_saturated(place: tl.tensor, x: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # unlike a clamp, this keeps NaN
    tl.store(place, round_to(x, place.dtype.element_ty), mask)


@triton.jit
def to_fp8(x: tl.tensor, HARDWARE: tl.constexpr = True) -> tl.tensor:
    """Converts float32 to the bits of the nearest e4m3 value, ties to even. It saturates, and keeps NaN."""
    if INTERPRETED or not HARDWARE:
        size = tl.minimum(tl.abs(x), 448.0)
        power = tl.maximum((size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
        rounded = (size + power * 2.0**20) - power * 2.0**20  # the sum keeps three bits below the power
        bits = (rounded / 256).to(tl.float16).to(tl.int16, bitcast=True) >> 7
        codes = tl.where(x == x, bits | x.to(tl.int32, bitcast=True) >> 24 & 0x80, 0x7F).to(tl.uint8)
    else:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Is within 1e-6 of tanh. A softcap would magnify the error of the GPU's own instruction, which is 5e-4."""
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Returns acc + a @ b, in float32 and never through TF32."""
    if INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        acc += tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc
