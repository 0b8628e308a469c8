"""Computes absorbed latent attention over the paged cache, for the jobs that batch.py cuts.

A program takes one job and a tile of (query, head) pairs. It reads each cached vector once, and uses it as the key and
the value of the whole tile. Softmax states, split keys and the deterministic order are as in attention.py.

With picks, a tile holds only one query's heads, and it walks that query's picks in place of positions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import kv8, softmax
from shardline_kernels.cuda.kernels.batch import FIXED_SPLIT, JOB_FIELDS, JOB_TOKENS, DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_wait, pdl_wait_if_first
from shardline_kernels.cuda.kernels.precision import dot, round_to
from shardline_kernels.cuda.kernels.softmax import LOG2_E, empty_state, merge_states, normalize
from shardline_kernels.cuda.kernels.tiles import Target, Tile
from shardline_kernels.kv8 import vector_width
from shardline_kernels.ops import BLOCK_TOKENS

LEAST_PICKS = tl.constexpr(64)  # that a job of a split decode takes


def attend(
    absorbed: Tensor, q: Tensor, heads: int, cache: Tensor, scale: float, picks: Tensor | None, batch: DeviceBatch,
    target: Target,
) -> Tensor:  # fmt: skip
    out, rank = torch.empty_like(absorbed), absorbed.shape[1] // heads
    rotary_dim, count = vector_width(cache, latent=True) - rank, 0 if picks is None else picks.shape[1]
    span, rotary_span = (max(triton.next_power_of_2(each), 16) for each in (rank, rotary_dim))
    partials = softmax.new_partials(q, heads, span, batch)
    for jobs, queries in ((batch.prefill_jobs, JOB_TOKENS), (batch.decode_jobs, 1)):
        if len(jobs):
            tile = _tile(target, heads if count else queries * heads, span, cache.dtype, bool(count))
            group = heads + -heads % tile.rows if count else heads
            _attend_latents[triton.cdiv(min(queries, len(q)) * group, tile.rows), len(jobs) // JOB_FIELDS](
                absorbed, q, kv8.pointer(cache), picks, jobs, batch.tables, out, partials, scale * LOG2_E.value, heads,
                group, q.shape[1] // heads, rank, span, rotary_dim, rotary_span, count, BLOCK_TOKENS, JOB_FIELDS,
                tile.rows, tile.columns, FIXED_SPLIT if target.deterministic else 0, kv8.codes_of(cache, target),
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, launch_pdl=target.use_pdl,
            )  # fmt: skip
    softmax.merge(partials, out, heads, rank, span, batch, target)
    return out


def _tile(target: Target, pairs: int, span: int, cache_dtype: torch.dtype, sparse: bool) -> Tile:
    """Picks the tile for so many pairs that see the same keys. At DeepSeek's sizes, 32 keys take 36 KiB."""
    if torch.float32 in (target.dtype, cache_dtype) or span > 512:
        return Tile(16, 16, 8, 1)
    roomy = target.capability[0] in (9, 10)
    stages = (3 if sparse else 2) * (2 if roomy else 1) + 1  # each level of indices takes as many as the vectors do
    if target.deterministic or pairs <= 16:
        return Tile(16, 32, 8, stages)
    return Tile(64 if target.hopper and pairs > 32 and cache_dtype.itemsize > 1 else 32, 32, 8, stages)


@Kernel
@triton.jit
def _attend_latents(
    absorbed: tl.tensor, q: tl.tensor, cache: tl.tensor, picks: tl.tensor | None, jobs: tl.tensor, tables: tl.tensor,
    out: tl.tensor, partials: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD: tl.constexpr, RANK: tl.constexpr, SPAN: tl.constexpr, ROTARY: tl.constexpr, ROTARY_SPAN: tl.constexpr,
    PICKS: tl.constexpr, BLOCK: tl.constexpr, FIELDS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPLIT: tl.constexpr, CODES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger()
    first_pair, job = tl.program_id(0) * ROWS, jobs + tl.program_id(1) * FIELDS  # the fields of batch.Jobs
    row, count, position, table = tl.load(job).to(tl.int64), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    start, stop, sharing = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    if first_pair >= count * GROUP:
        pdl_wait_if_first()
        return

    pdl_wait()
    pairs, columns, turned = first_pair + tl.arange(0, ROWS), tl.arange(0, SPAN), tl.arange(0, ROTARY_SPAN)
    query, head = pairs // GROUP, pairs % GROUP
    index, live = (query * HEADS + head)[:, None], (query < count) & (head < HEADS)
    places, wanted = index * RANK + columns[None, :], live[:, None] & (columns < RANK)[None, :]
    queries = tl.load(absorbed + row * (HEADS * RANK) + places, wanted, 0.0)
    q += row * (HEADS * HEAD) + (HEAD - ROTARY)
    rotated = tl.load(q + index * HEAD + turned[None, :], live[:, None] & (turned < ROTARY)[None, :], 0.0)

    length = position + (first_pair + ROWS - 1) // GROUP + 1  # of the sequence, up to the tile's last query
    if picks is not None:
        picks += (row + first_pair // GROUP) * PICKS
        if not SPLIT:
            start, stop = _share_of_picks(start, length, PICKS), _share_of_picks(stop, length, PICKS)
        stop = tl.minimum(stop, PICKS)
    stop = tl.minimum(stop, length)
    ends = tl.minimum(stop, position + query + 1)

    largest, weight, acc = empty_state(ROWS, SPAN)
    if SPLIT:
        for first in range(start, stop, SPLIT):
            next_largest, next_weight, next_acc = _attend_vectors(
                queries, rotated, cache, tables + table, picks, first, tl.minimum(first + SPLIT, stop), ends, scale,
                RANK, ROTARY, BLOCK, KEYS, CODES,
            )  # fmt: skip
            largest, weight, acc = merge_states(largest, weight, acc, next_largest, next_weight, next_acc)
    else:
        largest, weight, acc = _attend_vectors(
            queries, rotated, cache, tables + table, picks, start, stop, ends, scale, RANK, ROTARY, BLOCK, KEYS, CODES
        )

    if sharing != 0:
        state = partials + tl.program_id(1).to(tl.int64) * (HEADS * (SPAN + 4)) + head * (SPAN + 4)
        tl.store(state[:, None] + columns[None, :], acc, live[:, None])
        tl.store(state + SPAN, largest, live)
        tl.store(state + SPAN + 1, weight, live)
    else:
        tl.store(out + row * (HEADS * RANK) + places, normalize(weight, acc, out.dtype.element_ty), wanted)


@triton.jit
def _share_of_picks(key: tl.tensor, length: tl.tensor, PICKS: tl.constexpr) -> tl.tensor:
    """Scales a job's bound among a row's keys to one among its picks, so that a long row's jobs share those too."""
    scaled = (key.to(tl.int64) * tl.minimum(length, PICKS) // tl.maximum(length, 1)).to(tl.int32)
    return (tl.maximum(scaled, 0) + LEAST_PICKS - 1) // LEAST_PICKS * LEAST_PICKS


@triton.jit
def _attend_vectors(
    queries: tl.tensor, rotated: tl.tensor, cache: tl.tensor, table: tl.tensor, picks: tl.tensor | None,
    start: tl.tensor, stop: tl.tensor, ends: tl.tensor, scale: tl.tensor, RANK: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, CODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Gives the softmax state over positions or picks [start, stop), of which a row sees those before its end."""
    lanes = tl.arange(0, KEYS)
    columns, turned = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, rotated.shape[1])[None, :]
    largest, weight, acc = empty_state(queries.shape[0], queries.shape[1])
    for first in range(start, stop, KEYS):
        written = lanes < stop - first  # any later slot may hold another sequence's NaN
        positions = first + lanes if picks is None else tl.load(picks + first + lanes, written, 0)
        slots = tl.load(table + positions // BLOCK, written, 0).to(tl.int64) * BLOCK + positions % BLOCK
        rows = slots * (RANK + ROTARY + (kv8.LATENT_SCALE_BYTES if CODES else 0))
        places = cache + rows[:, None]
        vectors = tl.load(places + columns, written[:, None] & (columns < RANK), 0.0)
        keys = tl.load(places + RANK + turned, written[:, None] & (turned < ROTARY), 0.0)
        if CODES:
            scales = cache + rows + (RANK + ROTARY)
            vector_scales = kv8.load_scales(scales, written)
            key_scales = kv8.load_scales(scales + kv8.SCALE_BYTES, written)
            # Triton pipelines no load whose codes are widened in two layouts, so the keys' part has one of its own.
            compressed = tl.load(places + columns, written[:, None] & (columns < RANK), 0.0, cache_modifier=".cg")
            compressed = kv8.widen(compressed, queries.dtype, CODES)
            vectors, keys = kv8.widen(vectors, queries.dtype, CODES), kv8.widen(keys, queries.dtype, CODES)
        elif keys.dtype != queries.dtype:
            vectors = round_to(vectors.to(tl.float32), queries.dtype)
            keys = round_to(keys.to(tl.float32), queries.dtype)

        scores = dot(rotated, tl.trans(keys), tl.full((queries.shape[0], KEYS), 0.0, tl.float32))
        if CODES:
            products = dot(queries, tl.trans(compressed), tl.full(scores.shape, 0.0, tl.float32))
            scores = tl.fma(products, tl.broadcast_to(vector_scales, scores.shape), scores * key_scales)
        else:
            scores = dot(queries, tl.trans(vectors), scores)
        scores = tl.where(lanes[None, :] < (ends - first)[:, None], scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - raised[:, None]), tl.exp2(largest - raised)
        largest, weight = raised, weight * decay + tl.sum(weights, 1)
        if CODES:
            weights *= vector_scales * kv8.LIFT
        acc = dot(round_to(weights, queries.dtype), vectors, acc * decay[:, None])
    return largest, weight, acc * (1 / kv8.LIFT) if CODES else acc
