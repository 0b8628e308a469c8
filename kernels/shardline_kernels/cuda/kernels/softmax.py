"""Holds the state of an online softmax, and merges the states of attention jobs that each took some of a row's keys.

A state is the largest score, the sum of weights and the weighted sum of values. Scores are in base 2. A partial job
leaves its states in `partials` [jobs, heads, width + 4]: the weighted values, the largest score, the sum of weights,
and padding to 16 bytes. When deterministic, a row's states are merged one by one, in key order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.batch import MERGE_FIELDS, DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_wait
from shardline_kernels.cuda.kernels.precision import round_to
from shardline_kernels.cuda.kernels.tiles import Target

LOWEST = tl.constexpr(-1e30)  # the largest of no scores; -inf would make NaN when subtracted from itself
LOG2_E = tl.constexpr(math.log2(math.e))


def new_partials(q: Tensor, heads: int, width: int, batch: DeviceBatch) -> Tensor:
    return q.new_empty(max(batch.partial_jobs, 1), heads, width + 4, dtype=torch.float32)


def merge(
    partials: Tensor, out: Tensor, heads: int, head_dim: int, width: int, batch: DeviceBatch, target: Target
) -> None:
    """Fills the rows of out [rows, heads * head_dim] whose keys were split. `width` is a power of two."""
    if len(batch.merges):
        at_once, warps = (1, 1) if target.deterministic else (32, 4)
        _merge[heads, len(batch.merges) // MERGE_FIELDS](
            partials, batch.merges, out, heads, head_dim, width, MERGE_FIELDS, at_once,
            num_warps=warps, maxnreg=255, launch_pdl=target.use_pdl,
        )  # fmt: skip


@Kernel
@triton.jit
def _merge(
    partials: tl.tensor, merges: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, FIELDS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger()
    head, merge = tl.program_id(0), merges + tl.program_id(1) * FIELDS
    row, first_job, count = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
    pdl_wait()
    if count == 0:
        return
    columns = tl.arange(0, WIDTH)[None, :]
    largest, weight, acc = empty_state(1, WIDTH)
    for done in range(0, count, AT_ONCE):
        jobs = done + tl.arange(0, AT_ONCE)
        states = partials + ((first_job + jobs) * HEADS + head) * (WIDTH + 4)
        next_largest = tl.load(states + WIDTH, jobs < count, LOWEST)
        next_weight = tl.load(states + WIDTH + 1, jobs < count, 0.0)
        next_acc = tl.load(states[:, None] + columns, (jobs < count)[:, None], 0.0)
        if AT_ONCE > 1:
            shared = tl.max(next_largest, 0, keep_dims=True)
            decay = tl.exp2(next_largest - shared)
            next_largest, next_weight = shared, tl.sum(next_weight * decay, 0, keep_dims=True)
            next_acc = tl.sum(next_acc * decay[:, None], 0, keep_dims=True)
        largest, weight, acc = merge_states(largest, weight, acc, next_largest, next_weight, next_acc)
    tl.store(out + (row * HEADS + head) * HEAD + columns, normalize(weight, acc, out.dtype.element_ty), columns < HEAD)


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    largest, weight = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    return largest, weight, tl.full((ROWS, WIDTH), 0.0, tl.float32)


@triton.jit
def merge_states(
    largest: tl.tensor, weight: tl.tensor, acc: tl.tensor,
    next_largest: tl.tensor, next_weight: tl.tensor, next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Merges two softmax states. The FMAs are explicit, so the compiler cannot fuse differently in the two kernels."""
    raised = tl.maximum(largest, next_largest)
    decay, next_decay = tl.exp2(largest - raised), tl.exp2(next_largest - raised)
    weight = tl.fma(weight, decay, next_weight * next_decay)
    return raised, weight, tl.fma(acc, tl.broadcast_to(decay[:, None], acc.shape), next_acc * next_decay[:, None])


@triton.jit
def normalize(weight: tl.tensor, acc: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Divides the weighted values by the sum of weights. A padded row has no keys, and gets zeros."""
    return round_to(acc * tl.div_rn(1.0, tl.where(weight == 0, 1.0, weight))[:, None], dtype)
