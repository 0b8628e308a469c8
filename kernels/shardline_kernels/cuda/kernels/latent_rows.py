"""Holds the kernels of latent attention that take each row by itself: RoPE, the cache's write and per-head matmuls.

A cache is [blocks * BLOCK_TOKENS, width]. The part of a vector that attention mixes is always finite, because a later
token gets a weight of zero, and zero times NaN is NaN. A NaN there is stored in the rotated part instead, where it
spoils only the score.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import kv8
from shardline_kernels.cuda.kernels.batch import DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger_and_wait
from shardline_kernels.cuda.kernels.precision import dot, round_to, store_saturated
from shardline_kernels.cuda.kernels.tiles import ROW_STEPS, Target
from shardline_kernels.kv8 import scale_bytes, vector_width
from shardline_kernels.latent import LatentNorm, Rotation
from shardline_kernels.ops import BLOCK_TOKENS

HEADS_AT_ONCE = 16  # that one program rotates
COPIED = 1024  # the columns that one program copies


def new_cache(blocks: int, width: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Allocates a cache, of which no unwritten slot is ever read."""
    return torch.empty(blocks * BLOCK_TOKENS, width + scale_bytes(dtype, latent=True), dtype=dtype, device=device)


def rotate_heads(x: Tensor, heads: int, rotation: Rotation, batch: DeviceBatch, target: Target) -> None:
    length, rotary_dim = rotation.rope.shape[-2:]
    _rotate_heads[len(x), triton.cdiv(heads, HEADS_AT_ONCE)](
        x, rotation.rope, batch.rotations, batch.positions, length, heads, x.shape[1] // heads, rotation.first,
        rotary_dim, rotation.interleaved, HEADS_AT_ONCE, triton.next_power_of_2(rotary_dim),
        num_warps=4, launch_pdl=target.use_pdl,
    )  # fmt: skip


def store_latent(
    x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: Tensor, batch: DeviceBatch, target: Target
) -> None:
    (length, rotary_dim), width = rotation.rope.shape[-2:], vector_width(cache, latent=True)
    _store_latent[(len(x),)](
        x, kv8.pointer(cache), norm.weight, norm.bias, rotation.rope, batch.rotations, batch.positions, batch.slots,
        norm.eps, length, x.shape[1], first, width, len(norm.weight), rotation.first, rotary_dim, rotation.interleaved,
        kv8.largest_of(cache), triton.next_power_of_2(width), kv8.codes_of(cache, target),
        num_warps=4, launch_pdl=target.use_pdl,
    )  # fmt: skip


def store_rows(x: Tensor, first: int, cache: Tensor, slots: Tensor, ahead: bool) -> None:
    if len(x):
        _store_rows[len(x), triton.cdiv(cache.shape[1], COPIED)](
            x, cache, slots, x.shape[1], first, cache.shape[1], int(ahead), BLOCK_TOKENS,
            torch.finfo(cache.dtype).max, COPIED,
        )  # fmt: skip


def load_rows(cache: Tensor, first: int, width: int, slots: Tensor, dtype: torch.dtype) -> Tensor:
    out = slots.new_empty(len(slots), width, dtype=dtype)
    _load_rows[len(out), triton.cdiv(width, COPIED)](out, cache, slots, width, first, cache.shape[1], COPIED)
    return out


def head_linear(x: Tensor, weight: Tensor, heads: int, outputs: int, target: Target) -> Tensor:
    """A program sums its tile's inputs in order, so when deterministic a row's bits do not depend on the others."""
    out, wide = x.new_empty(len(x), heads * outputs), x.dtype == torch.float32
    rows = 16 if wide or (len(x) <= ROW_STEPS[1] and not target.deterministic) else 64
    columns = 32 if rows == 16 else 64
    _head_linear[triton.cdiv(len(x), rows) * triton.cdiv(outputs, columns), heads](
        x, weight, out, len(x), heads, x.shape[1] // heads, len(weight) // heads, outputs, weight.shape[1],
        rows, columns, 32 if wide else 64,
        num_warps=4, num_stages=4, maxnreg=128, launch_pdl=target.use_pdl,
    )  # fmt: skip
    return out


@Kernel
@triton.jit(do_not_specialize=["length"])
def _rotate_heads(
    x: tl.tensor, rope: tl.tensor, rotations: tl.tensor, positions: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, FIRST: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    AT_ONCE: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[None, :]
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    partners, cos, sin = _turns(rope, rotations + row, positions + row, length, columns, ROTARY, INTERLEAVED)
    x += (row * HEADS + heads) * HEAD + FIRST
    live = (heads < HEADS) & (columns < ROTARY)
    rotated = tl.load(x + columns, live).to(tl.float32) * cos + tl.load(x + partners, live).to(tl.float32) * sin
    tl.debug_barrier()  # another warp may have yet to load a column that this one stores
    tl.store(x + columns, round_to(rotated, x.dtype.element_ty), live)


@Kernel
@triton.jit(do_not_specialize=["length"])
def _store_latent(
    x: tl.tensor, cache: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, rope: tl.tensor, rotations: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, eps: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr,
    START: tl.constexpr, WIDTH: tl.constexpr, NORMED: tl.constexpr, FIRST: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, LARGEST: tl.constexpr, SPAN: tl.constexpr, CODES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    x += row * STRIDE + START
    own, mean = tl.load(x + columns, columns < NORMED, 0.0).to(tl.float32), 0.0
    if bias is not None:
        mean = tl.sum(own) / NORMED
        own = tl.where(columns < NORMED, own - mean, 0.0)
    factor = tl.rsqrt(tl.sum(own * own) / NORMED + eps)

    partners, cos, sin = _turns(rope, rotations + row, positions + row, length, columns - FIRST, ROTARY, INTERLEAVED)
    vector = _normalized(x, weight, bias, columns, mean, factor, WIDTH, NORMED)
    rotated = vector * cos + _normalized(x, weight, bias, partners + FIRST, mean, factor, WIDTH, NORMED) * sin
    vector = tl.where((columns >= FIRST) & (columns < FIRST + ROTARY), rotated, vector)
    if NORMED < WIDTH and not CODES:
        broken = tl.max((vector != vector).to(tl.int32)) > 0
        vector = tl.where(broken, tl.where(columns < NORMED, 0.0, float("nan")), vector)
    slot = tl.load(slots + row).to(tl.int64)  # any earlier, it would spill on sm_100
    if CODES:
        codes = cache + slot * (WIDTH + kv8.LATENT_SCALE_BYTES)
        place, scales, broken = codes + columns, codes + WIDTH, kv8.is_broken(vector)
        mixed, rest = columns < NORMED, (columns >= NORMED) & (columns < WIDTH)
        kv8.store_vector(place, scales, vector, mixed, slot >= 0, broken, 0.0, LARGEST, CODES)
        kv8.store_vector(place, scales + kv8.SCALE_BYTES, vector, rest, slot >= 0, broken, float("nan"), LARGEST, CODES)
    else:
        store_saturated(cache + slot * WIDTH + columns, vector, (columns < WIDTH) & (slot >= 0), LARGEST)


@triton.jit
def _turns(
    rope: tl.tensor, rotation: tl.tensor, position: tl.tensor, length: tl.tensor, columns: tl.tensor,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns each column's partner, and what multiplies the two. Columns count from the first that is rotated."""
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.where((columns >= 0) & (columns < ROTARY), columns, 0)
    rope += (tl.load(rotation).to(tl.int64) * length + tl.load(position)) * ROTARY
    angles = columns // 2 if INTERLEAVED else columns % HALF
    partners = columns ^ 1 if INTERLEAVED else (columns + HALF) % ROTARY
    sin = tl.load(rope + HALF + angles)
    return partners, tl.load(rope + angles), tl.where(columns < partners, -sin, sin)


@triton.jit
def _normalized(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, columns: tl.tensor, mean: tl.tensor, factor: tl.tensor,
    WIDTH: tl.constexpr, NORMED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    plain = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
    normed = (plain - mean) * factor * tl.load(weight + columns, columns < NORMED, 0.0)
    if bias is not None:
        normed += tl.load(bias + columns, columns < NORMED, 0.0)
    return tl.where(columns < NORMED, normed, plain)


@Kernel
@triton.jit(do_not_specialize=["count"])
def _head_linear(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr,
    HEIGHT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    head, lanes = tl.program_id(1), tl.arange(0, STEP)
    x += (rows * HEADS + head) * HEAD + lanes[None, :]
    weight += (head * HEIGHT + outputs) * INPUTS + lanes[:, None]
    acc = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, INPUTS, STEP):
        inputs = tl.load(x + first, (rows < count) & (lanes[None, :] < INPUTS - first), 0.0)
        acc = dot(inputs, tl.load(weight + first, (outputs < OUTPUTS) & (lanes[:, None] < INPUTS - first), 0.0), acc)
    places = out + (rows * HEADS + head) * OUTPUTS + outputs
    tl.store(places, round_to(acc, out.dtype.element_ty), (rows < count) & (outputs < OUTPUTS))


@Kernel
@triton.jit
def _store_rows(
    x: tl.tensor, cache: tl.tensor, slots: tl.tensor, STRIDE: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    AHEAD: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    slot = tl.load(slots + row).to(tl.int64)
    live = (columns < WIDTH) & (slot >= 0) & (slot % BLOCK + AHEAD < BLOCK)
    values = tl.load(x + row * STRIDE + FIRST + columns, live).to(tl.float32)
    store_saturated(cache + (slot + AHEAD) * WIDTH + columns, values, live, LARGEST)


@Kernel
@triton.jit
def _load_rows(
    out: tl.tensor, cache: tl.tensor, slots: tl.tensor, STRIDE: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    slot, own = tl.load(slots + row).to(tl.int64), columns - FIRST
    values = tl.load(cache + slot * WIDTH + own, (own >= 0) & (own < WIDTH) & (slot >= 0), 0.0).to(tl.float32)
    tl.store(out + row * STRIDE + columns, round_to(values, out.dtype.element_ty), columns < STRIDE)
