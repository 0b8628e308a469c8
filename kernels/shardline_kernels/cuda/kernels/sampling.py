"""The sampling kernels. One program reads a row from left to right, so no row's result depends on another.

Nothing is sorted for top_p. The race's winner is kept if the tokens heavier than it hold less than top_p of the mass.
If they do not, it and all that is lighter are out, and the rest race again with the same random numbers. That finds
the winner among the kept tokens, and each round halves the mass on average.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.launching import Kernel

MAX_SPAN = 8192  # columns read at a time
REGISTERS = 128  # all that each thread of 16 warps can have; given no budget, ptxas spills


def softmax_stats(logits: Tensor) -> Tensor:
    """Returns [rows, 2]: each row's largest logit, and its sum of exp(logit - largest), or 0 if any is not finite."""
    out = logits.new_empty(len(logits), 2)
    if len(logits):
        span, warps = _tile(logits.shape[1])
        _softmax_stats[(len(logits),)](logits, out, logits.shape[1], span, num_warps=warps, maxnreg=REGISTERS)
    return out


def sample(logits: Tensor, integers: Tensor, floats: Tensor, tokens: Tensor) -> None:
    """Writes a token for each sample, as `SampleSpec` defines it, or -1.

    integers is int32 [samples, 3]: the row, and the key's low and high halves.
    floats is float32 [samples, 4]: temperature, top_p, min_p, and the least logit that top_k keeps.
    """
    span, warps = _tile(logits.shape[1])
    _sample[(len(integers),)](
        logits, integers, floats, tokens, logits.shape[1], span, num_warps=warps, maxnreg=REGISTERS
    )


def fill_placeholders(tokens: Tensor, sampled: Tensor) -> None:
    """Replaces each placeholder, -1 - i, with sampled[i]."""
    _fill_placeholders[(triton.cdiv(len(tokens), 256),)](tokens, sampled, len(tokens), 256)


def apply_bitmask(logits: Tensor, masks: Tensor) -> None:
    """Sets disallowed logits to -inf. masks is int32 [masks, 1 + words]: a row's index, and then its `Mask`."""
    _apply_bitmask[len(masks), triton.cdiv(logits.shape[1], 1024)](logits, masks, logits.shape[1], masks.shape[1], 1024)


def precompile(logits: Tensor) -> None:
    """Launches each kernel as a sampler would, on meta logits [1, vocabulary]."""
    integers = partial(logits.new_empty, dtype=torch.int32)
    fill_placeholders(integers(1), integers(1))
    softmax_stats(logits)
    apply_bitmask(logits, integers(1, 1 + triton.cdiv(logits.shape[1], 32)))
    sample(logits, integers(1, 3), logits.new_empty(1, 4), integers(1))


def _tile(width: int) -> tuple[int, int]:
    span = min(triton.next_power_of_2(width), MAX_SPAN)
    return span, max(span // 512, 1)


@Kernel
@triton.jit(do_not_specialize=["count"])
def _fill_placeholders(tokens: tl.tensor, sampled: tl.tensor, count: tl.tensor, SPAN: tl.constexpr) -> None:
    rows = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    token = tl.load(tokens + rows, rows < count, 0)
    tl.store(tokens + rows, tl.load(sampled + (-1 - token), token < 0, 0), token < 0)


@Kernel
@triton.jit
def _apply_bitmask(
    logits: tl.tensor, masks: tl.tensor, width: tl.tensor, stride: tl.tensor, SPAN: tl.constexpr
) -> None:
    mask, columns = masks + tl.program_id(0) * stride, tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    words = tl.load(mask + 1 + columns // 32, columns < width, -1)
    tl.store(logits + tl.load(mask).to(tl.int64) * width + columns, -float("inf"), words >> columns % 32 & 1 == 0)


@Kernel
@triton.jit
def _softmax_stats(logits: tl.tensor, out: tl.tensor, width: tl.tensor, SPAN: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    largest, total, broken = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32), tl.zeros((SPAN,), tl.int32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)
        x = tl.load(logits + index * width + columns, columns < width, 0.0)
        finite = tl.abs(x) < float("inf")
        broken |= tl.where(finite, 0, 1)
        x = tl.where(finite & (columns < width), x, float("-inf"))
        grown = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - grown) + tl.sum(tl.exp(x - grown))
        largest = grown
    tl.store(out + 2 * index, largest)
    tl.store(out + 2 * index + 1, tl.where(tl.max(broken) > 0, 0.0, total))


@Kernel
@triton.jit
def _sample(
    logits: tl.tensor, integers: tl.tensor, floats: tl.tensor, tokens: tl.tensor, width: tl.tensor, SPAN: tl.constexpr
) -> None:
    index = tl.program_id(0)
    row = logits + tl.load(integers + 3 * index).to(tl.int64) * width
    low, high = tl.load(integers + 3 * index + 1), tl.load(integers + 3 * index + 2)
    temperature, top_p = tl.load(floats + 4 * index), tl.load(floats + 4 * index + 1)
    min_p, least = tl.load(floats + 4 * index + 2), tl.load(floats + 4 * index + 3)

    largest, token = _largest(row, width, SPAN)
    if tl.abs(largest) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        floor = tl.full((), float("-inf"), tl.float32)
        token, mass = _race(row, width, floor, least, largest, temperature, min_p, low, high, SPAN)
        wanted, settled = top_p * mass, top_p >= 1
        while settled == 0:
            floor = tl.load(row + token)
            rival, mass = _race(row, width, floor, least, largest, temperature, min_p, low, high, SPAN)
            settled = (mass < wanted) | (mass == 0)
            token = tl.where(settled, token, rival)
    tl.store(tokens + index, token)


@triton.jit
def _largest(row: tl.tensor, width: tl.tensor, SPAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit and its first column. NaN counts as +inf."""
    largest, token = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)
        x = tl.load(row + columns, columns < width, float("-inf"))
        value, column = tl.max(tl.where(x == x, x, float("inf")), 0, return_indices=True)
        token = tl.where(value > largest, start + column, token)
        largest = tl.maximum(largest, value)
    return largest, token


@triton.jit
def _race(
    row: tl.tensor, width: tl.tensor, floor: tl.tensor, least: tl.tensor, largest: tl.tensor, temperature: tl.tensor,
    min_p: tl.tensor, low: tl.tensor, high: tl.tensor, SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Runs the exponential race among the logits above `floor` that top_k and min_p keep, and sums their mass."""
    best, token, mass = tl.zeros((), tl.float32), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)
        x = tl.load(row + columns, columns < width, float("-inf"))
        weight = tl.exp((x - largest) / temperature)
        weight = tl.where((x > floor) & (x >= least) & (weight >= min_p), weight, 0.0)
        bits = _murmur_mix(_murmur_mix(columns.to(tl.uint32) + low.to(tl.uint32)) ^ high.to(tl.uint32))
        score, column = tl.max(weight / _exponential(bits >> 1), 0, return_indices=True)
        token = tl.where(score > best, start + column, token)
        best = tl.maximum(best, score)
        mass += tl.sum(weight)
    return token, mass


@triton.jit
def _murmur_mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    """Computes -log(1 - u) for u = (bits + 0.5) / 2^31. The winners have a small u, which 1 - u would round away."""
    u, rest = (bits.to(tl.float32) + 0.5) / 2147483648.0, ((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) / 2147483648.0
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 0.0625, series, -tl.log(rest))
