"""The grouped matmul multiplies each row by matrices of its own: its MoE experts, or its LoRA adapter.

An owner is an expert or an adapter, and a pair is a row and one of its owners. `group_pairs` groups the pairs by owner,
and opens a job for every tile of them. A program takes one job and one tile of outputs, and finds its matrix in a table
of addresses. The grid is sized for the most jobs that there could be, so the host never needs to see the routing.

    counts   int32 [1 + owners + jobs]   from zero: the number of jobs, each owner's pairs, and each job, plus one
    members  int32 [owners, rows]        each owner's pairs, in the order of their arrival

That order varies, but a row's sum does not depend on its place in a tile. The summation order is matmul.py's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import rowwise
from shardline_kernels.cuda.kernels.dequantize import bits_of, format_string
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.layout import DeviceMatrix, QuantFormat
from shardline_kernels.cuda.kernels.matmul import locate, multiply_tile, sum_groups
from shardline_kernels.cuda.kernels.pdl import pdl_wait
from shardline_kernels.cuda.kernels.precision import round_to
from shardline_kernels.cuda.kernels.tiles import Target, plan_grouped

FIELDS = tl.constexpr(5)  # of an entry: the addresses of data and scales, first output, outputs, and inputs


class PartSet(NamedTuple):
    """The parts of a table's matrices that share a format, and so one launch. Usually a table has one such set."""

    format: QuantFormat
    offset: int
    entries: Tensor  # int64 [owners, FIELDS]; zeros for an owner with no such part
    sources: Tensor | None  # with act-order, int64 [owners, 2]: their address and their number
    biases: Tensor | None  # if any part has a bias, int64 [owners]: its address, or 0
    outputs: int  # the most that any part has
    inputs: int  # likewise
    output_unit: int  # the power of two that divides every first output and every number of outputs
    input_unit: int  # the one that divides every number of inputs


class MatrixTable:
    """The addresses of each owner's matrix, which must not move while in use. `spans` are the outputs they fill."""

    def __init__(self, matrices: Sequence[DeviceMatrix | None], spans: Sequence[range], place: torch.device) -> None:
        biased = any(matrix and matrix.bias is not None for matrix in matrices)
        self.outputs, self.stacked = max(span.stop for span in spans), None if biased else _as_one_tensor(matrices)
        found: dict[tuple[int, QuantFormat, int, bool], Tensor] = {}
        for owner, (matrix, span) in enumerate(zip(matrices, spans, strict=True)):
            for index, (first, part) in enumerate(zip(matrix.firsts, matrix.parts, strict=True) if matrix else ()):
                if (outputs := min(part.outputs, len(span) - first)) <= 0:
                    continue
                own_bias = None if not matrix or matrix.bias is None else matrix.bias[first:]
                data, scales, sources, bias = (
                    0 if x is None else x.data_ptr() for x in (part.data, part.scales, part.sources, own_bias)
                )
                key = index, part.format, part.offset, part.sources is not None
                if key not in found:
                    found[key] = torch.zeros(len(spans), 7, dtype=torch.int64)
                found[key][owner] = torch.tensor(
                    [data, scales, span.start + first, outputs, part.inputs, sources, bias]
                )
        self.part_sets = [
            PartSet(
                format,
                offset,
                rows[:, :5].contiguous().to(place),
                rows[:, [5, 4]].contiguous().to(place) if sorted_ else None,
                rows[:, 6].clone().to(place) if biased else None,
                *rows[:, 3:5].amax(0).tolist(),
                *(math.gcd(16, *rows[:, fields].flatten().tolist()) for fields in ([2, 3], [4])),
            )
            for (_, format, offset, sorted_), rows in found.items()
        ]


def _as_one_tensor(matrices: Sequence[DeviceMatrix | None]) -> Tensor | None:
    """Views the matrices as [owners, outputs, inputs], if they are plain and evenly spaced in one allocation."""
    parts = [part for matrix in matrices if matrix for part in matrix.parts]
    if len(parts) < 2 or not all(matrices) or len(parts) > len(matrices) or any(part.format.bits for part in parts):
        return None
    first = parts[0].data
    step = int(parts[1].data.storage_offset() - first.storage_offset())
    for index, data in enumerate(part.data for part in parts):
        in_place = data.storage_offset() == first.storage_offset() + index * step
        if not (
            in_place and step > 0 and data.shape == first.shape and data.untyped_storage() is first.untyped_storage()
        ):
            return None
    return first.as_strided((len(parts), *first.shape), (step, *first.stride()))


class Routing(NamedTuple):
    """A batch's pairs, grouped by owner."""

    picks: Tensor  # int32 [pairs]: each one's owner. A row's pairs are consecutive
    counts: Tensor
    members: Tensor
    tile_rows: int

    @staticmethod
    def max_jobs(pairs: int, owners: int, tile_rows: int) -> int:
        return (pairs + min(owners, pairs) * (tile_rows - 1)) // tile_rows


def multiply(
    x: Tensor, table: MatrixTable, routing: Routing, out: Tensor, add: bool, target: Target, counters: Tensor
) -> None:
    """Stores or adds each pair's result in its row of out. x has a row for each row of the batch, or for each pair."""
    (owners, rows), pairs = routing.members.shape, len(routing.picks)
    jobs = len(routing.counts) - 1 - owners
    for parts in table.part_sets:
        taken = x if parts.sources is None else rowwise.rearrange(x, parts.sources, target, routing.picks, parts.inputs)
        plan = plan_grouped(target, parts.format, routing.tile_rows, jobs, parts.outputs, parts.offset + parts.inputs)
        tile, partials = plan.tile, x.new_empty(plan.partials, dtype=torch.float32)
        registers = tile.registers if out.dtype == x.dtype else 255  # storing float32 takes a few more
        sums = sum_groups(taken, parts.format, parts.offset, target)
        _grouped_matmul[plan.tiles, plan.parts](
            taken, sums, parts.entries, parts.biases, routing.counts, routing.members, out, partials, counters, rows,
            owners, jobs, pairs // len(taken), parts.offset, taken.stride(0), 0 if sums is None else sums.stride(0),
            out.stride(0), plan.segment_steps, add, parts.output_unit, parts.input_unit, format_string(parts.format),
            plan.step, tile.rows, tile.columns, tile.stages, plan.at_once,
            num_warps=tile.warps, maxnreg=registers, launch_pdl=target.use_pdl,
        )  # fmt: skip


@triton.jit
def group_pairs(
    pair: tl.tensor, owner: tl.tensor, wanted: tl.tensor, counts: tl.tensor, members: tl.tensor, rows: tl.tensor,
    owners: tl.tensor, tile_rows: tl.tensor,
) -> None:  # fmt: skip
    """Appends each wanted pair to its owner's members, and opens a job for the first pair of every tile."""
    place = tl.atomic_add(counts + 1 + owner, 1, wanted, sem="relaxed")
    tl.store(members + owner * rows + place, pair, wanted)
    opens = wanted & (place % tile_rows == 0)
    job = tl.atomic_add(counts + owner * 0, 1, opens, sem="relaxed")
    tl.store(counts + 1 + owners + job, 1 + owner + place // tile_rows * owners, opens)


@Kernel
@triton.jit(do_not_specialize=["rows", "owners", "jobs", "sharing", "segment_steps"])
def _grouped_matmul(
    x: tl.tensor, sums: tl.tensor | None, entries: tl.tensor, biases: tl.tensor | None, counts: tl.tensor,
    members: tl.tensor, out: tl.tensor, partials: tl.tensor, counters: tl.tensor, rows: tl.tensor, owners: tl.tensor,
    jobs: tl.tensor, sharing: tl.tensor, offset: tl.tensor, x_stride: tl.tensor, sums_stride: tl.tensor,
    out_stride: tl.tensor, segment_steps: tl.tensor,
    ADD: tl.constexpr, OUTPUT_UNIT: tl.constexpr, INPUT_UNIT: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STAGES: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    first_output, index = locate(tl.num_programs(0) // jobs, jobs, 8)
    first_output *= OUTPUTS
    pdl_wait()
    job = tl.load(counts + 1 + owners + index) - 1
    if job < 0:
        return
    owner, places = job % owners, job // owners * ROWS + tl.arange(0, ROWS)
    live = places < tl.load(counts + 1 + owner)
    pairs = tl.where(live, tl.load(members + owner * rows + places, places < rows, 0), 0)
    entry = entries + owner * FIELDS
    data = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int16 if bits_of(FORMAT) else x.dtype.element_ty)), 16)
    scales = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.int32)), 16)
    first, outputs = _load_multiple(entry + 2, OUTPUT_UNIT), _load_multiple(entry + 3, OUTPUT_UNIT)
    inputs = _load_multiple(entry + 4, INPUT_UNIT)
    if first_output >= outputs:
        return

    output = first_output + tl.arange(0, OUTPUTS)
    held, x_rows = output < outputs, (pairs // sharing).to(tl.int64)
    if sums is not None:
        sums += x_rows
    acc, last = multiply_tile(
        x + (x_rows * x_stride)[:, None], sums, sums_stride, live, data, scales, first_output, held, inputs,
        offset, segment_steps, partials, counters, FORMAT, STEP, STAGES, AT_ONCE,
    )  # fmt: skip
    if last:
        if biases is not None:
            bias = tl.load(biases + owner)
            acc += tl.load(bias.to(tl.pointer_type(tl.float32)) + output, held & (bias != 0), 0.0)[:, None]
        results = out + (pairs.to(tl.int64) * out_stride)[None, :] + (first + output)[:, None]
        wanted = live[None, :] & held[:, None]
        if ADD:
            acc += tl.load(results, wanted, 0.0).to(tl.float32)
        tl.store(results, round_to(acc, out.dtype.element_ty), wanted)


@triton.jit
def _load_multiple(place: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Loads a multiple of UNIT in a way that shows the compiler its alignment."""
    return tl.load(place).to(tl.int32) // UNIT * UNIT
