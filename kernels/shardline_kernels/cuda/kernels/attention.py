"""Computes causal attention over the paged KV cache, for the jobs that batch.py cuts.

A program takes one job and one KV head. Its tile's rows are (query, head of the group) pairs, so keys and values are
read once for all the heads that share them, at any GQA ratio. It walks tiles of keys in order with an online softmax.
A job with only some of its keys leaves that softmax's state for softmax.py to merge. Under a sliding window or in
chunks, a program skips the tiles that none of its rows can see. An attention sink is the state that the job with a
row's first key starts from. A sequence with a few rows in the step, such as drafts, has decode jobs for each row. One
program takes as many of those rows as its tile holds, and the others' programs do nothing.

When deterministic, prefills and decodes run the same compiled kernel. Tiles start at multiples of their size, the
state starts afresh every FIXED_SPLIT keys, and states are merged one by one by `merge_states`, in either kernel. A
tile that a row cannot see leaves its state exactly as it was, so the row's neighbours do not matter.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from shardline_kernels.cuda.kernels import kv8
from shardline_kernels.cuda.kernels.batch import FIXED_SPLIT, JOB_FIELDS, JOB_TOKENS, DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_wait, pdl_wait_if_first
from shardline_kernels.cuda.kernels.precision import dot, round_to, tanh
from shardline_kernels.cuda.kernels.softmax import LOG2_E, empty_state, merge, merge_states, new_partials, normalize
from shardline_kernels.cuda.kernels.tiles import Target, attention_tile
from shardline_kernels.kv8 import vector_width

MAX_SDPA_HEAD = 256
# torch's math back end is left out, because it would hold a score for every pair of tokens.
SDPA_BACKENDS = {"sdpa-flash": SDPBackend.FLASH_ATTENTION, "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION}


class Scoring(NamedTuple):
    """Says which keys a query sees and how it scores them, as `Ops.attention` defines it. `sinks` is on the device."""

    scale: float
    window: int
    chunked: bool
    softcap: float
    sinks: Tensor | None
    bidirectional: bool = False


def attend(q: Tensor, cache: Tensor, scoring: Scoring, batch: DeviceBatch, target: Target) -> Tensor:
    out = torch.empty_like(q)
    if not out.numel():
        return out
    (_, kv_heads, _, block_tokens, _), head_dim = cache.shape, vector_width(cache)
    heads, width = q.shape[1] // head_dim, max(triton.next_power_of_2(head_dim), 16)
    group, softcap = heads // kv_heads, scoring.softcap
    # A capped score is softcap * tanh(score * scale / softcap), so the cap takes the scale's place.
    scale, tanh_scale = (softcap, scoring.scale / softcap) if softcap else (scoring.scale, None)
    partials = new_partials(q, heads, width, batch)
    lookaheads = batch.lookaheads if scoring.bidirectional else None
    for jobs, queries in ((batch.prefill_jobs, JOB_TOKENS), (batch.decode_jobs, 1)):
        if len(jobs):
            tile = attention_tile(target, width, cache.dtype, decode=queries == 1)
            together = max(tile.rows // group, 1)
            _attend[kv_heads * triton.cdiv(queries * group, tile.rows), len(jobs) // JOB_FIELDS](
                q, kv8.pointer(cache), jobs, batch.tables, out, partials, scale * LOG2_E.value, tanh_scale,
                scoring.sinks, lookaheads, kv_heads, group, head_dim, width, block_tokens, JOB_FIELDS, together,
                tile.rows, tile.columns, FIXED_SPLIT if target.deterministic else 0, scoring.window, scoring.chunked,
                kv8.codes_of(cache, target),
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, launch_pdl=target.use_pdl,
            )  # fmt: skip
    merge(partials, out, heads, head_dim, width, batch, target)
    return out


def sdpa_paths(
    q: Tensor, cache: Tensor, scoring: Scoring, batch: DeviceBatch, target: Target
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Returns ways to run long prompts with no cached prefix through torch's SDPA, if the batch has any."""
    longest = max((prompt.tokens for prompt in batch.prompts), default=0)
    if target.deterministic or not (q.numel() and longest) or 0 < scoring.window < longest:
        return {}
    if scoring.softcap or scoring.sinks is not None:
        return {}
    if cache.shape[-1] > MAX_SDPA_HEAD or not cache.dtype == q.dtype != torch.float32:
        return {}
    return {
        name: partial(_attend_with_sdpa, backend, scoring, batch, target) for name, backend in SDPA_BACKENDS.items()
    }


def _attend_with_sdpa(
    backend: SDPBackend, scoring: Scoring, batch: DeviceBatch, target: Target, q: Tensor, cache: Tensor
) -> Tensor:
    """Gives each long prompt's leading tokens to SDPA, and the rest of the batch to the paged kernel."""
    _, kv_heads, _, block_tokens, head_dim = cache.shape
    taken = sum(prompt.tokens for prompt in batch.prompts) // JOB_TOKENS * JOB_FIELDS
    out = attend(q, cache, scoring, batch._replace(prefill_jobs=batch.prefill_jobs[:-taken]), target)
    for row, tokens, table, _ in batch.prompts:
        blocks = cache.index_select(0, batch.tables[table : table + tokens // block_tokens])
        keys, values = blocks.permute(2, 1, 0, 3, 4).reshape(2, 1, kv_heads, tokens, head_dim)
        queries, results = (x[row : row + tokens].view(1, tokens, -1, head_dim).transpose(1, 2) for x in (q, out))
        with sdpa_kernel(backend):
            mixed = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scoring.scale, enable_gqa=True
            )
        results.copy_(mixed)
    return out


@Kernel
@triton.jit
def _attend(
    q: tl.tensor, cache: tl.tensor, jobs: tl.tensor, tables: tl.tensor, out: tl.tensor, partials: tl.tensor,
    scale: tl.tensor, tanh_scale: tl.tensor | None, sinks: tl.tensor | None, lookaheads: tl.tensor | None,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    FIELDS: tl.constexpr, TOGETHER: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, CODES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger()
    kv_head, first_pair = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    job = jobs + tl.program_id(1) * FIELDS  # the fields of batch.Jobs
    row, count, position, table = tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    start, stop, sharing = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    before, after = tl.load(job + 7), tl.load(job + 8)
    count += tl.minimum(after, TOGETHER - 1)
    if (first_pair >= count * GROUP) | (before % TOGETHER != 0):
        pdl_wait_if_first()  # a graph's jobs may all be unused
        return

    pairs, columns = first_pair + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    query, head = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    origin = row.to(tl.int64) * (KV_HEADS * GROUP * HEAD)
    places = ((query * (KV_HEADS * GROUP) + head) * HEAD)[:, None] + columns
    live = (query < count)[:, None] & (columns < HEAD)
    pdl_wait()
    queries = tl.load(q + origin + places, live, 0.0)
    if lookaheads is None:
        ends = tl.minimum(stop, position + query + 1)
        stop = tl.minimum(stop, position + (first_pair + ROWS - 1) // GROUP + 1)
    else:
        ends = tl.minimum(stop, position + query + 1 + tl.load(lookaheads + row + query, query < count, 0))
        stop = tl.max(ends)
    begins = _first_seen(position + query, WINDOW, CHUNKED)
    earliest = 0
    if WINDOW:
        earliest = tl.maximum(_first_seen(position + first_pair // GROUP, WINDOW, CHUNKED), 0)
    cache += kv_head * (2 * BLOCK * (HEAD + (kv8.SCALE_BYTES if CODES else 0)))

    largest, weight, acc = empty_state(ROWS, WIDTH)
    if sinks is not None:
        largest = tl.where(start == 0, tl.load(sinks + head) * LOG2_E, largest)
        weight = tl.where(start == 0, 1.0, weight)
    if SPLIT:
        for first in range(start, stop, SPLIT):
            next_largest, next_weight, next_acc = _attend_keys(
                *empty_state(ROWS, WIDTH), queries, cache, tables + table, tl.maximum(first, earliest),
                tl.minimum(first + SPLIT, stop), begins, ends, scale, tanh_scale, KV_HEADS, HEAD, BLOCK, KEYS, WINDOW,
                CODES,
            )  # fmt: skip
            largest, weight, acc = merge_states(largest, weight, acc, next_largest, next_weight, next_acc)
    else:
        largest, weight, acc = _attend_keys(
            largest, weight, acc, queries, cache, tables + table, tl.maximum(start, earliest), stop, begins, ends,
            scale, tanh_scale, KV_HEADS, HEAD, BLOCK, KEYS, WINDOW, CODES,
        )  # fmt: skip

    if sharing != 0:
        state = partials + tl.program_id(1).to(tl.int64) * (KV_HEADS * GROUP * (WIDTH + 4))
        state += (query * sharing * (KV_HEADS * GROUP) + head) * (WIDTH + 4)
        tl.store(state[:, None] + columns, acc, (query < count)[:, None])
        tl.store(state + WIDTH, largest, query < count)
        tl.store(state + WIDTH + 1, weight, query < count)
    else:
        tl.store(out + origin + places, normalize(weight, acc, out.dtype.element_ty), live)


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """Returns where a query's window or chunk begins, which may be before the sequence does."""
    return position // WINDOW * WINDOW if CHUNKED else position + 1 - WINDOW


@triton.jit
def _attend_keys(
    largest: tl.tensor, weight: tl.tensor, acc: tl.tensor, queries: tl.tensor, cache: tl.tensor, table: tl.tensor,
    start: tl.tensor, stop: tl.tensor, begins: tl.tensor, ends: tl.tensor, scale: tl.tensor,
    tanh_scale: tl.tensor | None, KV_HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr, CODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Carries a softmax state over keys [start, stop), of which a row sees [begin, end). Scores are in base 2.

    The state's `acc` must be zeros.
    """
    PAGE: tl.constexpr = BLOCK * (HEAD + (kv8.SCALE_BYTES if CODES else 0))
    lanes, columns = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    within = (lanes % BLOCK * HEAD)[:, None] + columns
    for first in range(start // KEYS * KEYS if WINDOW else start, stop, KEYS):
        written = lanes < stop - first  # any later slot may hold another sequence's NaN
        if WINDOW:
            written &= lanes >= start - first  # and so may a block that was freed behind the window
        blocks = tl.load(table + first // BLOCK + lanes // BLOCK, written, 0).to(tl.int64)
        pages = blocks * (KV_HEADS * 2 * PAGE)
        places = cache + pages[:, None] + within
        keys = tl.load(places, written[:, None] & (columns < HEAD), 0.0)
        values = tl.load(places + PAGE, written[:, None] & (columns < HEAD), 0.0)
        if CODES:
            scales = cache + pages + BLOCK * HEAD + lanes % BLOCK * kv8.SCALE_BYTES
            key_scales, value_scales = kv8.load_scales(scales, written), kv8.load_scales(scales + PAGE, written)
            keys, values = kv8.widen(keys, queries.dtype, CODES), kv8.widen(values, queries.dtype, CODES)
        elif keys.dtype != queries.dtype:
            keys, values = round_to(keys.to(tl.float32), queries.dtype), round_to(values.to(tl.float32), queries.dtype)

        scores = dot(queries, tl.trans(keys), tl.full((queries.shape[0], KEYS), 0.0, tl.float32))
        if CODES:
            scores *= key_scales
        if tanh_scale is not None:
            scores = tanh(scores * tanh_scale)
        # Every tile is masked: a branch here makes Triton pass the weights through shared memory on sm_80.
        scores = tl.where(lanes[None, :] < (ends - first)[:, None], scores, -float("inf"))
        if WINDOW:
            scores = tl.where(lanes[None, :] >= (begins - first)[:, None], scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - raised[:, None]), tl.exp2(largest - raised)
        largest, weight = raised, weight * decay + tl.sum(weights, 1)
        if CODES:
            weights *= value_scales * kv8.LIFT
        acc = dot(round_to(weights, queries.dtype), values, acc * decay[:, None])
    return largest, weight, acc * (1 / kv8.LIFT) if CODES else acc
