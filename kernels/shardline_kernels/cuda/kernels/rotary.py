"""RoPE, fused with the write to the KV cache. A program takes one row's KV head and that head's queries.

The cache is [blocks, kv_heads, 2, BLOCK_TOKENS, head_dim]. Values in it are always finite, because attention gives a
later token a weight of zero, and zero times NaN is NaN. A NaN among a head's values is stored in its key instead: it
then spoils the score, which the causal mask replaces for earlier tokens and keeps for the rest.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.precision import narrow


def store_kv(qkv: Tensor, rope: Tensor, cache: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
    _, kv_heads, _, block_tokens, head_dim = cache.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads * head_dim)
    if q.numel():
        group, largest = heads // kv_heads, torch.finfo(cache.dtype).max
        tile = triton.next_power_of_2(group), triton.next_power_of_2(head_dim // 2)
        _store_kv[len(q), kv_heads](
            qkv, rope, positions, slots, q, cache, kv_heads, group, head_dim // 2, block_tokens, largest, *tile,
            num_warps=min(max(tile[0] * tile[1] // 256, 1), 8),
        )  # fmt: skip
    return q


@triton.jit
def _store_kv(
    qkv: tl.tensor, rope: tl.tensor, positions: tl.tensor, slots: tl.tensor, q: tl.tensor, cache: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr,
    HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    HEAD: tl.constexpr = 2 * HALF
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, slot = tl.load(positions + row).to(tl.int64), tl.load(slots + row).to(tl.int64)
    columns, members = tl.arange(0, SPAN)[None, :], tl.arange(0, HEADS)[:, None]
    inside = columns < HALF
    queries, live = (kv_head * GROUP + members) * HEAD + columns, inside & (members < GROUP)

    # Every load comes before the first store, so that they are all in flight together.
    source = qkv + row * (KV_HEADS * (GROUP + 2) * HEAD)
    keys = source + (KV_HEADS * GROUP + kv_head) * HEAD + columns
    q_low, q_high = _halves(source + queries, live, HALF)
    k_low, k_high = _halves(keys, inside, HALF)
    v_low, v_high = _halves(keys + KV_HEADS * HEAD, inside, HALF)
    cos, sin = _halves(rope + position * HEAD + columns, inside, HALF)
    # A copy in the queries' own shape, which spares them a trip through shared memory.
    q_cos, q_sin = _halves(tl.broadcast_to(rope + position * HEAD + columns, HEADS, SPAN), live, HALF)

    rotated = q + row * (KV_HEADS * GROUP * HEAD) + queries
    tl.store(rotated, narrow(q_low * q_cos - q_high * q_sin, q.dtype.element_ty), live)
    tl.store(rotated + HALF, narrow(q_high * q_cos + q_low * q_sin, q.dtype.element_ty), live)

    broken = (v_low != v_low) | (v_high != v_high)
    place = cache + ((slot // BLOCK * KV_HEADS + kv_head) * 2 * BLOCK + slot % BLOCK) * HEAD + columns
    wanted = inside & (slot >= 0)
    _store_saturated(place, tl.where(broken, v_low + v_high, k_low * cos - k_high * sin), wanted, LARGEST)
    _store_saturated(place + HALF, k_high * cos + k_low * sin, wanted, LARGEST)
    _store_saturated(place + BLOCK * HEAD, tl.where(broken, 0.0, v_low), wanted, LARGEST)
    _store_saturated(place + BLOCK * HEAD + HALF, tl.where(broken, 0.0, v_high), wanted, LARGEST)


@triton.jit
def _halves(low: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(low, mask, 0.0).to(tl.float32), tl.load(low + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_saturated(place: tl.tensor, x: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # unlike a clamp, this keeps NaN
    tl.store(place, narrow(x, place.dtype.element_ty), mask)
