"""Scores every position for sparse attention's indexer, and picks each row's best, in shapes that a graph can hold.

One kernel writes the scores of batch.py's jobs as int32s that sort as the floats do, into [rows, the longest context].
Another finds a row's lowest picked score, five bits at a time by histograms, and then lists the positions that reach
it. Rows take turns where their scores would pass MAX_SCORES. A score's bits depend on no other row or position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.batch import JOB_FIELDS, JOB_TOKENS, DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_trigger_and_wait, pdl_wait, pdl_wait_if_first
from shardline_kernels.cuda.kernels.precision import dot, round_to
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.latent import NO_POSITION
from shardline_kernels.ops import BLOCK_TOKENS

MAX_SCORES = 1 << 25
PARTS = 4  # programs that take turns at the tiles of one query's keys, unless a job's queries fill the GPU
SCORES_AT_ONCE = 4096  # that the picking kernel loads
DIGIT_BITS, DIGITS = tl.constexpr(5), tl.constexpr(32)


def pick_positions(
    q: Tensor, weights: Tensor, cache: Tensor, count: int, longest: int, batch: DeviceBatch, target: Target
) -> Tensor:
    """No sequence of the batch is longer than `longest`."""
    heads, width, stride = weights.shape[1], cache.shape[1], longest + -longest % BLOCK_TOKENS
    picks = q.new_empty(len(q), count, dtype=torch.int32)
    scores = picks.new_empty(min(len(q), max(MAX_SCORES // stride, 1)), stride)
    spans = [max(triton.next_power_of_2(each), 16) for each in (heads, width)]
    keys, stages = (16, 1) if torch.float32 in (q.dtype, cache.dtype) or spans[0] * spans[1] > 1 << 14 else (64, 5)
    for first in range(0, len(q), len(scores)):
        rows = min(len(scores), len(q) - first)
        for jobs, queries in ((batch.prefill_jobs, min(JOB_TOKENS, len(q))), (batch.decode_jobs, 1)):
            if len(jobs):
                parts = 1 if min(queries, rows) >= JOB_TOKENS else PARTS
                _score_positions[queries, len(jobs) // JOB_FIELDS, parts](
                    q, weights, cache, jobs, batch.tables, scores, first, rows, stride // BLOCK_TOKENS, heads, width,
                    *spans, BLOCK_TOKENS, JOB_FIELDS, keys,
                    num_warps=4, num_stages=stages, maxnreg=255, launch_pdl=target.use_pdl,
                )  # fmt: skip
        _pick_positions[(rows,)](
            scores, batch.positions, picks, first, stride // BLOCK_TOKENS, count, NO_POSITION, BLOCK_TOKENS,
            SCORES_AT_ONCE, num_warps=16, maxnreg=128, launch_pdl=target.use_pdl,
        )  # fmt: skip
    return picks


@Kernel
@triton.jit(do_not_specialize=["first_row", "rows", "blocks"])
def _score_positions(
    q: tl.tensor, weights: tl.tensor, cache: tl.tensor, jobs: tl.tensor, tables: tl.tensor, scores: tl.tensor,
    first_row: tl.tensor, rows: tl.tensor, blocks: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEADS_SPAN: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, FIELDS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger()
    query, job = tl.program_id(0), jobs + tl.program_id(1) * FIELDS  # the fields of batch.Jobs
    if query >= tl.load(job + 1):
        pdl_wait_if_first()
        return
    row, table = tl.load(job).to(tl.int64) + query, tables + tl.load(job + 3)
    start, stop = tl.load(job + 4), tl.minimum(tl.load(job + 5), tl.load(job + 2) + query + 1)
    start += tl.program_id(2) * KEYS
    if (row < first_row) | (row >= first_row + rows) | (start >= stop):
        pdl_wait_if_first()
        return

    pdl_wait()
    heads, columns, lanes = tl.arange(0, HEADS_SPAN)[None, :], tl.arange(0, SPAN), tl.arange(0, KEYS)
    places = q + (row * HEADS + heads) * WIDTH + columns[:, None]
    queries = tl.load(places, (heads < HEADS) & (columns < WIDTH)[:, None], 0.0)
    factors = tl.load(weights + row * HEADS + heads, heads < HEADS, 0.0)
    scores += (row - first_row) * blocks * BLOCK
    for first in range(start, stop, KEYS * tl.num_programs(2)):
        positions, written = first + lanes, lanes < stop - first
        slots = tl.load(table + positions // BLOCK, written, 0).to(tl.int64) * BLOCK + positions % BLOCK
        keys = tl.load(cache + slots[:, None] * WIDTH + columns[None, :], written[:, None] & (columns < WIDTH), 0.0)
        if keys.dtype != queries.dtype:
            keys = round_to(keys.to(tl.float32), queries.dtype)
        products = dot(keys, queries, tl.full((KEYS, HEADS_SPAN), 0.0, tl.float32))
        sums = tl.sum(tl.where(products < 0, 0.0, products) * factors, 1)
        bits = tl.where(sums == sums, sums, -float("inf")).to(tl.int32, bitcast=True)
        tl.store(scores + positions, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), written)  # -0.0 equals 0.0


@Kernel
@triton.jit(do_not_specialize=["first_row", "blocks"])
def _pick_positions(
    scores: tl.tensor, positions: tl.tensor, picks: tl.tensor, first_row: tl.tensor, blocks: tl.tensor,
    COUNT: tl.constexpr, NONE: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row, lanes, digits = tl.program_id(0).to(tl.int64), tl.arange(0, AT_ONCE), tl.arange(0, DIGITS)
    scores += row * blocks * BLOCK
    picks += (first_row + row) * COUNT
    length = tl.load(positions + first_row + row) + 1

    # Every score above `high` is picked, and `needed` of the `tied` ones from `low` to `high`.
    low, high = tl.full((), -(2**31), tl.int32), tl.full((), 2**31 - 1, tl.int32)
    needed, tied, shift = tl.minimum(length, COUNT), length, tl.full((), 32, tl.int32)
    while (tied > needed) & (shift > 0):
        shift = tl.maximum(shift - DIGIT_BITS, 0)
        counts = tl.full((DIGITS,), 0, tl.int32)
        for first in range(0, length, AT_ONCE):
            own = tl.load(scores + first + lanes, lanes < length - first)
            inside = (lanes < length - first) & (own >= low) & (own <= high)
            counts += tl.histogram(tl.where(inside, (own >> shift) - (low >> shift), 0), DIGITS, inside)
        digit = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= needed, digits, 0))
        needed -= tl.sum(tl.where(digits > digit, counts, 0))
        tied = tl.sum(tl.where(digits == digit, counts, 0))
        low = ((low >> shift) + digit) << shift
        high = low | ~(tl.full((), -1, tl.int32) << shift)

    picked = tl.full((), 0, tl.int32)
    for first in range(0, length, AT_ONCE):
        live = lanes < length - first
        own = tl.load(scores + first + lanes, live)
        ties = (live & (own >= low) & (own <= high)).to(tl.int32)
        chosen = (live & (own > high)) | ((ties > 0) & (tl.cumsum(ties) <= needed))
        tl.store(picks + picked + tl.cumsum(chosen.to(tl.int32)) - 1, first + lanes, chosen)
        picked, needed = picked + tl.sum(chosen.to(tl.int32)), needed - tl.sum(ties)
    for first in range(picked, COUNT, AT_ONCE):
        tl.store(picks + first + lanes, NONE, lanes < COUNT - first)
