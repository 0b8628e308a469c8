"""The kernels that LoRA needs besides grouped_matmul.py. `slots` holds each row's adapter, or 0 for none."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.grouped_matmul import FIELDS, MatrixTable, Routing, group_pairs
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.rowwise import ABSENT_LOGIT, SPAN


def group_rows(routing: Routing) -> None:
    """Groups the rows by adapter. The routing's picks are the rows' slots."""
    owners, rows = routing.members.shape
    _group_rows[(triton.cdiv(rows, 128),)](
        routing.picks, routing.counts, routing.members, rows, owners, routing.tile_rows, 128
    )


def replace_rows(x: Tensor, tokens: Tensor, slots: Tensor, table: MatrixTable) -> None:
    """Replaces each embedding in x whose adapter has its own row for that token."""
    for part_set in table.part_sets:
        _replace_rows[len(x), triton.cdiv(x.shape[1], SPAN)](x, tokens, slots, part_set.entries, x.shape[1], SPAN)


def pad_logits(logits: Tensor, slots: Tensor, ends: Tensor, out: Tensor) -> None:
    """Copies each row up to its slot's end, and fills the rest of out with ABSENT."""
    _pad_logits[len(out), triton.cdiv(out.shape[1], SPAN)](
        logits, slots, ends, out, logits.shape[1], out.shape[1], SPAN
    )


@Kernel
@triton.jit(do_not_specialize=["rows", "owners", "tile_rows"])
def _group_rows(
    slots: tl.tensor, counts: tl.tensor, members: tl.tensor, rows: tl.tensor, owners: tl.tensor,
    tile_rows: tl.tensor, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    slot = tl.load(slots + row, row < rows, 0)
    group_pairs(row, slot, (slot > 0) & (slot < owners), counts, members, rows, owners, tile_rows)


@Kernel
@triton.jit
def _replace_rows(
    x: tl.tensor, tokens: tl.tensor, slots: tl.tensor, entries: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    entry = entries + tl.load(slots + row) * FIELDS
    index = tl.load(tokens + row) - tl.load(entry + 2)
    found = (columns < WIDTH) & (index >= 0) & (index < tl.load(entry + 3))
    data = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty))
    tl.store(x + row * WIDTH + columns, tl.load(data + index * WIDTH + columns, found), found)


@Kernel
@triton.jit
def _pad_logits(
    logits: tl.tensor, slots: tl.tensor, ends: tl.tensor, out: tl.tensor, width: tl.tensor, out_width: tl.tensor,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(logits + row * width + columns, columns < width, 0.0)
    values = tl.where(columns < tl.load(ends + tl.load(slots + row)), values, ABSENT_LOGIT)
    tl.store(out + row * out_width + columns, values, columns < out_width)
