"""Fuses QK-norm and RoPE with the write to the KV cache. A program takes one row's KV head and its query heads.

The cache is [blocks, kv_heads, 2, BLOCK_TOKENS, head_dim]. Values in it are always finite, because attention gives a
later token a weight of zero, and zero times NaN is NaN. A NaN among a head's values is stored in its key instead: it
then spoils the score, which the causal mask replaces for earlier tokens and keeps for the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import kv8
from shardline_kernels.cuda.kernels.batch import DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_wait
from shardline_kernels.cuda.kernels.precision import round_to, store_saturated
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.kv8 import vector_width
from shardline_kernels.ops import KvColumns, QkNorms

KV_PARTS = {"both": 2, "keys": 1, "none": 0}  # how many of K and V a projection holds


def store_kv(
    qkv: Tensor, rope: Tensor, cache: Tensor, norms: QkNorms | None, interleaved: bool, kv: KvColumns,
    axes: Tensor | None, batch: DeviceBatch, target: Target,
) -> Tensor:  # fmt: skip
    (_, kv_heads, _, block_tokens, _), head_dim = cache.shape, vector_width(cache)
    heads = qkv.shape[1] // head_dim - KV_PARTS[kv] * kv_heads
    q = qkv.new_empty(len(qkv), heads * head_dim)
    if q.numel():
        group, largest, (length, rotary_dim) = heads // kv_heads, kv8.largest_of(cache), rope.shape[-2:]
        tile = triton.next_power_of_2(group), triton.next_power_of_2(head_dim)
        _store_kv[len(q), kv_heads](
            qkv, rope, batch.rotations, batch.positions, batch.slots, q, kv8.pointer(cache),
            *(norms or (None, None, 0.0))[:3], length, axes, batch.rope_shifts, kv_heads, group, head_dim, rotary_dim,
            interleaved, KV_PARTS[kv], bool(norms and norms.values), block_tokens, largest, *tile,
            kv8.codes_of(cache, target),
            num_warps=min(max(tile[0] * tile[1] // 512, 1), 8), launch_pdl=target.use_pdl,
        )  # fmt: skip
    return q


@Kernel
@triton.jit(do_not_specialize=["length"])
def _store_kv(
    qkv: tl.tensor, rope: tl.tensor, rotations: tl.tensor, positions: tl.tensor, slots: tl.tensor, q: tl.tensor,
    cache: tl.tensor, query_norm: tl.tensor | None, key_norm: tl.tensor | None, eps: tl.tensor, length: tl.tensor,
    axes: tl.tensor | None, shifts: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, PARTS: tl.constexpr, VALUE_NORM: tl.constexpr, BLOCK: tl.constexpr,
    LARGEST: tl.constexpr, HEADS: tl.constexpr, SPAN: tl.constexpr, CODES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, rotation = tl.load(slots + row).to(tl.int64), tl.load(rotations + row).to(tl.int64)
    rope += (rotation * length + tl.load(positions + row)) * ROTARY
    columns, members = tl.arange(0, SPAN)[None, :], tl.arange(0, HEADS)[:, None]
    inside = columns < HEAD
    heads, live = (kv_head * GROUP + members) * HEAD, inside & (members < GROUP)
    # The factors are loaded once more in the queries' own shape, which spares them a trip through shared memory.
    every_head = tl.broadcast_to(columns, HEADS, SPAN)
    query_factors = _factors(rope, axes, shifts + 3 * row, query_norm, every_head, HEAD, ROTARY, INTERLEAVED)
    key_factors = _factors(rope, axes, shifts + 3 * row, key_norm, columns, HEAD, ROTARY, INTERLEAVED)
    pdl_wait()

    # Every load comes before the first store, so that they are all in flight together.
    NORMED: tl.constexpr = query_norm is not None
    source = qkv + row * (KV_HEADS * (GROUP + PARTS) * HEAD)
    key = source + (KV_HEADS * GROUP + kv_head) * HEAD
    queries = _rotated(source + heads, columns, live, *query_factors, eps, NORMED, HEAD, ROTARY, INTERLEAVED)
    if PARTS:
        keys = _rotated(key, columns, inside, *key_factors, eps, NORMED, HEAD, ROTARY, INTERLEAVED)
        values = tl.load(key + (PARTS - 1) * KV_HEADS * HEAD + columns, inside, 0.0).to(tl.float32)
        if VALUE_NORM:
            values *= _inverse_rms(values, eps, HEAD)

    if CODES:
        queries = kv8.hadamard(queries, HEAD)
    tl.store(q + row * (KV_HEADS * GROUP * HEAD) + heads + columns, round_to(queries, q.dtype.element_ty), live)
    if PARTS:
        PAGE: tl.constexpr = BLOCK * (HEAD + (kv8.SCALE_BYTES if CODES else 0))
        page = cache + (slot // BLOCK * KV_HEADS + kv_head) * (2 * PAGE)
        place = page + slot % BLOCK * HEAD + columns
        if CODES:
            keys, scales = kv8.hadamard(keys, HEAD), page + BLOCK * HEAD + slot % BLOCK * kv8.SCALE_BYTES
            broken = kv8.is_broken(keys) | kv8.is_broken(values)
            kv8.store_vector(place, scales, keys, inside, slot >= 0, broken, float("nan"), LARGEST, CODES)
            kv8.store_vector(place + PAGE, scales + PAGE, values, inside, slot >= 0, broken, 0.0, LARGEST, CODES)
        else:
            broken, wanted = values != values, inside & (slot >= 0)
            store_saturated(place, tl.where(broken, values, keys), wanted, LARGEST)
            store_saturated(place + PAGE, tl.where(broken, 0.0, values), wanted, LARGEST)


@triton.jit
def _partners(columns: tl.tensor, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Returns the column that each one is rotated with."""
    return columns ^ 1 if INTERLEAVED else (columns + ROTARY // 2) % ROTARY


@triton.jit
def _factors(
    rope: tl.tensor, axes: tl.tensor | None, shifts: tl.tensor, gamma: tl.tensor | None, columns: tl.tensor,
    HEAD: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns what multiplies a column, and what multiplies its partner."""
    HALF: tl.constexpr = ROTARY // 2
    angles = columns // 2 if INTERLEAVED else columns % HALF
    if axes is not None:  # under M-RoPE, each pair takes its angle from its own axis's row of the table
        angles += tl.load(shifts + tl.load(axes + angles, columns < ROTARY, 0)) * ROTARY
    cos = tl.load(rope + angles, columns < ROTARY, 1.0)
    sin = tl.load(rope + HALF + angles, columns < ROTARY, 0.0)
    if gamma is not None:
        cos *= tl.load(gamma + columns, columns < HEAD, 0.0)
        sin *= tl.load(gamma + _partners(columns, ROTARY, INTERLEAVED), columns < ROTARY, 0.0)
    return cos, tl.where(columns % 2 == 0 if INTERLEAVED else columns < HALF, -sin, sin)


@triton.jit
def _rotated(
    head: tl.tensor, columns: tl.tensor, live: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor,
    NORMED: tl.constexpr, HEAD: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(head + columns, live, 0.0).to(tl.float32)
    partners = tl.load(head + _partners(columns, ROTARY, INTERLEAVED), live & (columns < ROTARY), 0.0).to(tl.float32)
    rotated = x * cos + partners * sin
    if NORMED:
        rotated *= _inverse_rms(x, eps, HEAD)
    return rotated


@triton.jit
def _inverse_rms(heads: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / HEAD + eps)
