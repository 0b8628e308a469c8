"""Rounds and widens the codes of an 8-bit KV cache, which shardline_kernels/kv8.py defines.

A page of keys or of values is BLOCK_TOKENS rows of codes, and then their scales. A latent vector's two scales follow
its own codes. Every code is exact in 16 bits, so attention gives the codes themselves to the tensor cores. It then
multiplies each score by its key's scale, and each weight by its value's.

A token with a number that is not finite gets zeros for codes, and NaN for the scale of its key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels import kv8
from shardline_kernels.cuda.kernels.precision import INTERPRETED, round_to, to_fp8
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.quantized import FP8

SCALE_BYTES, LATENT_SCALE_BYTES = tl.constexpr(kv8.SCALE_BYTES), tl.constexpr(kv8.LATENT_SCALE_BYTES)
LIFT = tl.constexpr(64.0)  # multiplies the scaled weights, which would otherwise underflow float16
FP8_CAPABILITY = (8, 9)
# The kinds of code, where 0 is a cache of floats. The last is fp8 on a GPU that has no instructions for it.
INT8, NATIVE_FP8, SOFT_FP8 = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


def codes_of(cache: Tensor, target: Target) -> int:
    fp8 = NATIVE_FP8 if target.capability >= FP8_CAPABILITY and not INTERPRETED else SOFT_FP8
    return int({torch.int8: INT8.value, FP8: fp8.value}.get(cache.dtype, 0))


def pointer(cache: Tensor) -> Tensor:
    """Gives a cache as the kernels take it. Triton refuses a pointer to fp8 on sm_80."""
    return cache.view(torch.int8) if cache.dtype == FP8 else cache


def largest_of(cache: Tensor) -> float:
    return kv8.LARGEST_CODES.get(cache.dtype) or torch.finfo(cache.dtype).max


@triton.jit
def hadamard(x: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Transforms each row of x, whose columns from HEAD on are zeros, as `kv8.hadamard` does."""
    SIZE: tl.constexpr = HEAD & -HEAD
    RUNS: tl.constexpr = x.shape[0] * x.shape[1] // SIZE
    runs = x * SIZE**-0.5
    for stage in tl.static_range(9):  # a head has at most 512 columns
        if 1 << stage < SIZE:
            even, odd = tl.split(tl.reshape(runs, (RUNS, SIZE // 2, 2)))
            runs = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), x.shape)
    return runs


@triton.jit
def is_broken(x: tl.tensor) -> tl.tensor:
    return tl.min((tl.abs(x) < float("inf")).to(tl.int32)) == 0


@triton.jit
def store_vector(
    codes: tl.tensor, scale: tl.tensor, x: tl.tensor, columns: tl.tensor, wanted: tl.tensor, broken: tl.tensor,
    broken_scale: tl.tensor, LARGEST: tl.constexpr, CODES: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the codes and the scale of those of x's numbers that the mask `columns` picks."""
    x = tl.where(columns & ~broken, x, 0.0)
    step = tl.div_rn(tl.max(tl.abs(x)), LARGEST)
    x = tl.minimum(tl.maximum(tl.div_rn(x, tl.where(step == 0, 1.0, step)), -LARGEST), LARGEST)
    if CODES == INT8:
        rounded = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # the sum's last bit is worth 1
    else:
        rounded = to_fp8(x, CODES == NATIVE_FP8).to(tl.int8, bitcast=True)
    tl.store(codes, rounded, columns & wanted)
    tl.store(scale.to(tl.pointer_type(tl.float32)), tl.where(broken, broken_scale, step), wanted)


@triton.jit
def load_scales(places: tl.tensor, written: tl.tensor) -> tl.tensor:
    """Loads a scale for each key, as a row."""
    return tl.load(places.to(tl.pointer_type(tl.float32)), written, 0.0)[None, :]


@triton.jit
def widen(codes: tl.tensor, dtype: tl.constexpr, CODES: tl.constexpr) -> tl.tensor:
    """Converts codes exactly."""
    if CODES == NATIVE_FP8:
        wide = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    elif CODES == SOFT_FP8:
        halves = (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
        wide = halves if dtype == tl.float16 else round_to(halves.to(tl.float32), dtype)
    elif INTERPRETED or dtype == tl.float32:
        wide = round_to(codes.to(tl.float32), dtype)
    elif dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(_widening_ptx(True), "=r,=r,r", [codes], tl.bfloat16, True, 4)
    else:
        wide = tl.inline_asm_elementwise(_widening_ptx(False), "=r,=r,r", [codes], tl.float16, True, 4)
    return wide


@triton.constexpr_function
def _widening_ptx(bfloat: bool) -> str:
    """Turns four int8 codes into two pairs of 16-bit floats, as dequantize.py does for weights.

    The GPU's own conversion from integers is several times slower.
    """
    steps = ["mov.b32 x, $2"]  # an output may share the input's register
    for pair, selector in enumerate((0x4140, 0x4342)):
        steps += [f"prmt.b32 a, x, 0, {selector}"]
        if bfloat:  # (128 + the low seven bits) - (256 if the sign is set, else 128)
            steps += ["lop3.b32 c, a, 0x007F007F, 0x43004300, 0xEA", "lop3.b32 a, a, 0x00800080, 0x43004300, 0xEA"]
            steps += ["mov.b32 b, 0xBF80BF80", f"fma.rn.bf16x2 ${pair}, a, b, c"]
        else:  # (1024 + 128 + code) - 1152
            steps += ["xor.b32 a, a, 0x64806480", "mov.b32 b, 0x64806480", f"sub.f16x2 ${pair}, a, b"]
    return "{ .reg .b32 x, a, b, c; " + "; ".join(steps) + "; }"
